"""Keras 3 layers, models, metrics and optimizers. They create their own variables, which are then filled."""

import json
from typing import Any

import numpy as np

from tune_resume.state.arrays.base import Array
from tune_resume.state.format.document import Node, node_ref
from tune_resume.state.handlers.base import (
    BuildContext,
    CannotSave,
    Handler,
    Parts,
    PrepareContext,
    Registration,
    SaveContext,
)
from tune_resume.state.handlers.learning_rates import KERAS_RATE
from tune_resume.state.names import ABSENT, class_name
from tune_resume.state.rng import get_rng_state, set_rng_state
from tune_resume.storage.json_data import to_json

_INTERNAL_ATTRIBUTES = {
    *("name", "built", "training", "compiled", "loss", "history", "ddp_model", "output_names"),
    *("stop_training", "stop_evaluating", "stop_predicting"),
    *("train_function", "test_function", "predict_function"),
}


def _layers(obj: Any) -> list[Any]:
    """The object and its layers, without input layers: a `Sequential` gains one only when it is built."""
    import keras

    layers = obj._flatten_layers() if isinstance(obj, keras.Layer) else [obj]
    return [layer for layer in layers if layer is obj or not isinstance(layer, keras.layers.InputLayer)]


def _label_prefix(index: int) -> str:
    """For the attributes of the item at `index` of `_layers`."""
    return "." if index == 0 else f".layers[{index - 1}]."


def _unlisted_variables(obj: Any) -> Parts:
    """What Keras leaves out of `variables`, such as a recurrent layer's states and Nadam's product."""
    import keras

    listed = {id(v) for name in ("variables", "_trainable_variables") for v in getattr(obj, name, ())}
    held = []
    for layer in _layers(obj):
        held += [value for value in vars(layer).values() if isinstance(value, (list, keras.Variable))]
    found = [v for v in keras.tree.flatten(held) if isinstance(v, keras.Variable) and id(v) not in listed]
    return {f":unlisted[{index}]": variable for index, variable in enumerate(found)}


def _attributes_to_save(layer: Any) -> dict[str, Any]:
    """A layer's numbers, its optimizer, and whatever a user's subclass keeps on it."""
    import keras

    tracked_by_keras = (keras.Layer, keras.Variable, keras.random.SeedGenerator, keras.KerasTensor)
    is_custom = not type(layer).__module__.startswith("keras.")
    found = {"trainable": layer.trainable} if isinstance(layer, keras.Layer) else {}
    for name, value in vars(layer).items():
        if name.startswith("_"):  # mostly Keras's own, so only numbers are taken
            if is_custom and isinstance(value, (int, float, np.number, np.ndarray)):
                found[name] = value
        elif name not in _INTERNAL_ATTRIBUTES and not callable(getattr(type(layer), name, None)):
            is_user_data = is_custom and not any(
                isinstance(item, tracked_by_keras) for item in keras.tree.flatten(value)
            )
            if is_user_data or isinstance(value, (int, float, keras.optimizers.Optimizer)):
                found[name] = value
    return found


def _new_variable(node: Node) -> Any:
    import keras

    return keras.Variable("zeros", tuple(node["sides"]), node["element"], name=node["name"])


def _backend_is_torch() -> bool:
    import keras

    return keras.backend.backend() == "torch"


class VariableHandler(Handler):
    stores_class = False
    is_model = True
    builds_lazily = True
    matched_by_owner = True

    def parts(self, obj: Any) -> Parts:
        value = obj.value if _backend_is_torch() else np.asarray(obj.numpy())
        return {".value": value, ".trainable": obj.trainable}

    def describe(self, obj: Any, node: Node, context: SaveContext) -> tuple[Parts, list[Array]]:
        # "shape" and "dtype" are reserved for nodes that have bytes.
        node.update(name=obj.name, sides=list(obj.shape), element=obj.dtype)
        return self.parts(obj), []

    def create(self, context: BuildContext) -> Any:
        return _new_variable(context.node) if context.live is ABSENT else context.live

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        if parts[".value"] is not obj.value:
            obj.assign(parts[".value"])
        if parts[".trainable"] != obj.trainable:
            obj.trainable = parts[".trainable"]


class VariableOwnerHandler(Handler):
    """The base for Keras objects that have variables."""

    builds_lazily = True

    def variables(self, obj: Any) -> list[Any]:
        import keras

        return [obj.state] if isinstance(obj, keras.random.SeedGenerator) else obj.variables

    def parts(self, obj: Any) -> Parts:
        parts = {f".variables[{index}]": variable for index, variable in enumerate(self.variables(obj))}
        for index, layer in enumerate(_layers(obj)):
            for name, value in _attributes_to_save(layer).items():
                parts[_label_prefix(index) + name] = value
        return parts | _unlisted_variables(obj)

    def describe(self, obj: Any, node: Node, context: SaveContext) -> tuple[Parts, list[Array]]:
        import keras

        parts, layers = self.parts(obj), _layers(obj)
        if isinstance(obj, keras.Layer):
            node["builds"] = [to_json(layer.get_build_config()) if layer.built else None for layer in layers]
        if context.at_setup:
            return parts, []
        if getattr(obj, "compiled", False):
            # The second is true of a restored model that has not been fitted since.
            if not _has_unbuilt_loss_or_metrics(obj) or "_symbolic_build" in vars(obj):
                node["has_seen_data"] = True
            if not context.is_from_setup(obj.optimizer):
                parts[":compile"] = {**obj._compile_config.config, "optimizer": obj.optimizer}
        if "origin" not in node:
            if isinstance(obj, keras.Layer) and any(map(context.is_from_setup, obj.variables)):
                raise CannotSave("was made or picked out after setup, from setup's layers. Do that in setup")
            node["config"] = _config_of(obj)
            classes = {class_name(type(layer)) for layer in layers}
            node["custom"] = sorted(name for name in classes if not name.startswith("keras."))
        return parts, []

    def prepare(self, context: PrepareContext) -> None:
        if context.live is ABSENT:
            _create_from_config(context)
        if context.live is not ABSENT:
            self.build(context.live, context)
            self._match_variables(context)

    def build(self, obj: Any, context: PrepareContext) -> None:
        for index, config in enumerate(context.node.get("builds", ())):
            layers = _layers(obj)  # a layer may create others when it is built
            if config and index < len(layers) and not layers[index].built:
                layers[index].build_from_config(_shapes_to_tuples(config))

    def _match_variables(self, context: PrepareContext) -> None:
        """Restore into the variables and metrics that the object has created for itself."""
        import keras

        saved_parts, live_parts = context.node["parts"], self.parts(context.live)
        for label in saved_parts | live_parts:
            path = context.node["path"] + label
            number, live = node_ref(saved_parts.get(label)), live_parts.get(label)
            if isinstance(live, keras.Metric) and number is not None:
                context.other(number).restore_into(live)
            elif not label.startswith(".variables["):
                continue
            elif number is None or live is None:
                context.add_unmatched(path, "missing" if number is None else "unexpected", "a Keras variable")
            else:
                _match_variable(context.other(number), live, path)

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        # Outermost first, since setting `trainable` also sets it on the layers inside.
        for index, layer in enumerate(_layers(obj)):
            prefix = _label_prefix(index)
            for label, value in parts.items():
                name = label.removeprefix(prefix)
                if not name.isidentifier():  # a variable, or another layer's attribute
                    continue
                live = getattr(layer, name, ABSENT)
                is_equal = live is value or (isinstance(value, (int, float)) and live == value)
                if not is_equal:
                    setattr(layer, name, value)
        for label, variable in _unlisted_variables(obj).items():
            if label in parts and parts[label] is not variable:
                variable.assign(parts[label])
        if ":compile" in parts:
            obj.compile(**parts[":compile"])
        if "has_seen_data" in node and getattr(obj, "compiled", False) and _has_unbuilt_loss_or_metrics(obj):
            _keep_rng_during_first_build(obj)


class LayerHandler(VariableOwnerHandler):
    """A layer, model, metric or seed generator."""

    is_model = True
    never_pickled = True
    has_settings = True
    match_priority = 1  # on the torch backend, a layer is also a torch module

    def load_skips(self, label: str) -> bool:
        return label == ".optimizer" or label.startswith(":")  # such as how it was compiled


class OptimizerHandler(VariableOwnerHandler):
    restore_order = 1  # it is built from its model's variables

    def variables(self, obj: Any) -> list[Any]:
        return [variable for variable in obj.variables if variable is not _learning_rate(obj)]

    def parts(self, obj: Any) -> Parts:
        import keras

        parts, rate = super().parts(obj), _learning_rate(obj)
        if isinstance(rate, keras.Variable):  # and not a schedule
            parts[KERAS_RATE] = float(rate.numpy())  # as a number, so that a new config can change it
        return parts

    def describe(self, obj: Any, node: Node, context: SaveContext) -> tuple[Parts, list[Array]]:
        parts, _ = super().describe(obj, node, context)
        for index, variable in enumerate(obj._trainable_variables):
            parts[f":trains[{index}]"] = variable
        return parts, []

    def build(self, obj: Any, context: PrepareContext) -> None:
        parts = context.node["parts"]
        trained = [context.other(parts[label][0]) for label in parts if label.startswith(":trains[")]
        if obj.built or not trained:
            return
        unmatched = [variable for variable in trained if variable.live is ABSENT]
        if unmatched and context.mode.is_partial:
            context.add_problem(f"unbuilt: {context.node['path']} can be loaded only together with its model")
            return
        for variable in unmatched:
            variable.restore_into(_new_variable(variable.node))
        obj.build([variable.live for variable in trained])

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        super().fill(obj, parts, node)
        if KERAS_RATE in parts:
            obj.learning_rate = parts[KERAS_RATE]


def _config_of(obj: Any) -> dict[str, Any]:
    import keras

    try:
        config = keras.saving.serialize_keras_object(obj)
        return json.loads(json.dumps({**config, "compile_config": None}))
    except (NotImplementedError, TypeError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise CannotSave(
            f"was made after setup, and has no config to make it from ({reason}). Give it get_config"
        ) from None


def _create_from_config(context: PrepareContext) -> None:
    import keras

    node = context.node
    trusted = context.require_trust("is a Keras object that was not given")
    classes = [context.require_name(name) for name in node.get("custom", ())]
    if "config" not in node:
        context.add_problem(f"unexpected: {node['path']}: only the checkpoint has it")
    elif trusted and ABSENT not in classes:
        custom = {cls.__name__: cls for cls in classes}
        context.restore_into(keras.saving.deserialize_keras_object(node["config"], custom, safe_mode=False))


def _match_variable(saved: PrepareContext, live: Any, path: str) -> None:
    saved_shape, live_shape = saved.node["sides"], list(live.shape)
    if saved_shape != live_shape:
        if saved.live is ABSENT:  # otherwise the pairing has reported it
            saved.add_problem(f"reshaped: {path} is {saved_shape} in the checkpoint, {live_shape} now")
        return
    saved.restore_into(live)
    if saved.live is not live:
        saved.add_problem(f"unshared: {path} was also another model's. Make both models in setup")
    elif _backend_is_torch():
        saved.other(saved.node["parts"][".value"][0]).restore_into(live.value)


def _has_unbuilt_loss_or_metrics(model: Any) -> bool:
    return any(part is not None and not part.built for part in (model._compile_loss, model._compile_metrics))


def _keep_rng_during_first_build(model: Any) -> None:
    """A model's first `fit` runs an extra batch to build its loss. The saved run had already done that."""

    def build_once(*args: Any, **kwargs: Any) -> None:
        del vars(model)["_symbolic_build"]
        rng_state = get_rng_state()
        model._symbolic_build(*args, **kwargs)
        set_rng_state(rng_state)

    vars(model)["_symbolic_build"] = build_once


def _learning_rate(optimizer: Any) -> Any:
    """A `LossScaleOptimizer`'s own is 0, and setting its `learning_rate` sets the inner optimizer's."""
    return getattr(optimizer, "inner_optimizer", optimizer)._learning_rate


def _shapes_to_tuples(config: Any) -> Any:
    """JSON has turned them into lists."""
    if isinstance(config, dict):
        return {key: _shapes_to_tuples(value) for key, value in config.items()}
    if isinstance(config, list):
        is_shape = all(length is None or isinstance(length, int) for length in config)
        return tuple(config) if is_shape else [_shapes_to_tuples(item) for item in config]
    return config


REGISTRATIONS = [
    Registration(LayerHandler("keras"), class_names=["keras.Layer", "keras.Metric", "keras.SeedGenerator"]),
    Registration(OptimizerHandler("keras_optimizer"), class_names=["keras.BaseOptimizer"]),
    Registration(VariableHandler("keras_variable"), class_names=["keras.Variable"]),
]
