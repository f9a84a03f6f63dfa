"""Keras 3 layers, models, metrics and optimizers. They make their own variables, which are then filled."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from tune_resume.state.arrays import Array
from tune_resume.state.format.document import Node, target
from tune_resume.state.kinds.base import ABSENT, Kind, Parts, Refusal, class_name
from tune_resume.state.rng import get_rng_state, set_rng_state
from tune_resume.storage.records import to_json

if TYPE_CHECKING:
    from tune_resume.state.build import Builder
    from tune_resume.state.plan import Plan
    from tune_resume.state.walk import Walk

_TRACKED = (keras.Layer, keras.Variable, keras.random.SeedGenerator, keras.KerasTensor)
_KERAS_OWN = {
    *("name", "built", "training", "compiled", "loss", "history", "ddp_model", "output_names"),
    *("stop_training", "stop_evaluating", "stop_predicting"),
    *("train_function", "test_function", "predict_function"),
}


def _layers(obj: Any) -> list[Any]:
    """The object and its layers. A `Sequential` gains its input layer only when it is built."""
    layers = obj._flatten_layers() if isinstance(obj, keras.Layer) else [obj]
    return [layer for layer in layers if layer is obj or not isinstance(layer, keras.layers.InputLayer)]


def _unlisted(obj: Any) -> Parts:
    """What Keras leaves out of `variables`, such as a recurrent layer's states and Nadam's product."""
    listed = {id(v) for name in ("variables", "_trainable_variables") for v in getattr(obj, name, ())}
    held = [
        v for layer in _layers(obj) for v in vars(layer).values() if isinstance(v, (list, keras.Variable))
    ]
    found = [v for v in keras.tree.flatten(held) if isinstance(v, keras.Variable) and id(v) not in listed]
    return {f":unlisted[{index}]": variable for index, variable in enumerate(found)}


def _settings(layer: Any) -> dict[str, Any]:
    """A layer's numbers, its optimizer, and whatever a class of the user's keeps on it."""
    custom = not type(layer).__module__.startswith("keras.")
    found = {"trainable": layer.trainable} if isinstance(layer, keras.Layer) else {}
    for name, value in vars(layer).items():
        if name[0] == "_":  # Keras's own machinery lies among these
            if custom and isinstance(value, (int, float, np.number, np.ndarray)):
                found[name] = value
        elif name not in _KERAS_OWN and not callable(getattr(type(layer), name, None)):
            own = custom and not any(isinstance(item, _TRACKED) for item in keras.tree.flatten(value))
            if own or isinstance(value, (int, float, keras.optimizers.Optimizer)):
                found[name] = value
    return found


def _blank(node: Node) -> Any:
    return keras.Variable("zeros", tuple(node["sides"]), node["element"], name=node["name"])


class Variable(Kind):
    has_class = False

    def parts(self, obj: Any) -> Parts:
        in_torch = keras.backend.backend() == "torch"
        return {".value": obj.value if in_torch else np.asarray(obj.numpy()), ".trainable": obj.trainable}

    def describe(self, obj: Any, node: Node, walk: Walk) -> tuple[Parts, list[Array]]:
        node.update(name=obj.name, sides=list(obj.shape), element=obj.dtype)
        return self.parts(obj), []

    def create(self, live: Any, number: int, builder: Builder) -> Any:
        return _blank(builder.nodes[number]) if live is ABSENT else live

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        if parts[".value"] is not obj.value:
            obj.assign(parts[".value"])
        if parts[".trainable"] != obj.trainable:
            obj.trainable = parts[".trainable"]


class Holder(Kind):
    def variables(self, obj: Any) -> list[Any]:
        return [obj.state] if isinstance(obj, keras.random.SeedGenerator) else obj.variables

    def parts(self, obj: Any) -> Parts:
        parts = {f".variables[{index}]": variable for index, variable in enumerate(self.variables(obj))}
        for index, layer in enumerate(_layers(obj)):
            prefix = f".layers[{index - 1}]." if index else "."
            parts.update({prefix + name: value for name, value in _settings(layer).items()})
        return parts | _unlisted(obj)

    def describe(self, obj: Any, node: Node, walk: Walk) -> tuple[Parts, list[Array]]:
        parts, layers = self.parts(obj), _layers(obj)
        if isinstance(obj, keras.Layer):
            node["builds"] = [to_json(layer.get_build_config()) if layer.built else None for layer in layers]
        if walk.at_setup:
            return parts, []
        if getattr(obj, "compiled", False) and (not _is_new_to_data(obj) or "_symbolic_build" in vars(obj)):
            node["has_seen_data"] = True
        if getattr(obj, "compiled", False) and id(obj.optimizer) not in walk.origins:
            parts[":compile"] = {**obj._compile_config.config, "optimizer": obj.optimizer}
        if "origin" not in node:
            if isinstance(obj, keras.Layer) and any(id(v) in walk.origins for v in obj.variables):
                raise Refusal("was made or picked out after setup, from setup's layers. Do that in setup")
            try:
                config = keras.saving.serialize_keras_object(obj)
                node["config"] = json.loads(json.dumps({**config, "compile_config": None}))
            except (NotImplementedError, TypeError, ValueError) as error:
                why = str(error).strip().splitlines()[0]
                raise Refusal(
                    f"was made after setup, and has no config to make it from ({why}). Give it get_config"
                ) from None
            classes = {class_name(type(layer)) for layer in layers}
            node["custom"] = sorted(name for name in classes if not name.startswith("keras."))
        return parts, []

    def prepare(self, number: int, plan: Plan) -> None:
        node = plan.nodes[number]
        if number in plan.live or self._make(number, plan):
            self.build(plan.live[number], node, plan)
            self._adopt(number, plan)

    def _make(self, number: int, plan: Plan) -> bool:
        node, before = plan.nodes[number], len(plan.problems)
        plan.needs_trust(number, "is a Keras object that was not given")
        for name in node.get("custom", ()):
            plan.find(number, name)
        if "config" not in node:
            plan.problems.append(f"unexpected: {node['path']}: only the checkpoint has it")
        if len(plan.problems) == before:
            custom = {plan.found[name].__name__: plan.found[name] for name in node["custom"]}
            plan.live[number] = keras.saving.deserialize_keras_object(node["config"], custom, False)
        return number in plan.live

    def build(self, obj: Any, node: Node, plan: Plan) -> None:
        for index, config in enumerate(node.get("builds", ())):
            layers = _layers(obj)  # a layer may make others when it is built
            if config and index < len(layers) and not layers[index].built:
                layers[index].build_from_config(_with_tuples(config))

    def _adopt(self, number: int, plan: Plan) -> None:
        """Restore into the variables and metrics that the object has made for itself."""
        node, now = plan.nodes[number], self.parts(plan.live[number])
        for label in {**node["parts"], **now}:
            path, inner, live = node["path"] + label, target(node["parts"].get(label)), now.get(label)
            if isinstance(live, keras.Metric) and inner is not None:
                plan.live.setdefault(inner, live)
            elif not label.startswith(".variables["):
                continue
            elif inner is None or live is None:
                plan.pairing.differs(path, "missing" if inner is None else "unexpected", "a Keras variable")
            elif (saved := plan.nodes[inner]["sides"]) != list(live.shape):
                if inner not in plan.live:  # or the pairing has told of it
                    plan.problems.append(
                        f"reshaped: {path} is {saved} in the checkpoint, {list(live.shape)} now"
                    )
            elif plan.live.setdefault(inner, live) is not live:
                plan.problems.append(f"unshared: {path} was also another model's. Make both models in setup")
            elif keras.backend.backend() == "torch":
                plan.live.setdefault(plan.nodes[inner]["parts"][".value"][0], live.value)

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        # Outermost first, since setting `trainable` also sets it on the layers inside.
        for index, layer in enumerate(_layers(obj)):
            prefix = f".layers[{index - 1}]." if index else "."
            for label, value in parts.items():
                name = label.removeprefix(prefix)
                now = getattr(layer, name, ABSENT) if name.isidentifier() else value
                if not (now is value or (isinstance(value, (int, float)) and now == value)):
                    setattr(layer, name, value)
        for label, variable in _unlisted(obj).items():
            if parts.get(label, variable) is not variable:
                variable.assign(parts[label])
        if ":compile" in parts:
            obj.compile(**parts[":compile"])
        if "has_seen_data" in node and getattr(obj, "compiled", False) and _is_new_to_data(obj):
            _hide_first_look(obj)


def _is_new_to_data(model: Any) -> bool:
    return any(part is not None and not part.built for part in (model._compile_loss, model._compile_metrics))


def _hide_first_look(model: Any) -> None:
    """A model's first `fit` draws one more batch, to build its loss. The saved run was past that."""

    def once(*args: Any, **kwargs: Any) -> None:
        del vars(model)["_symbolic_build"]
        generators = get_rng_state()
        model._symbolic_build(*args, **kwargs)
        set_rng_state(generators)

    vars(model)["_symbolic_build"] = once


def _rate(optimizer: Any) -> Any:
    """A `LossScaleOptimizer`'s own is 0, and setting its `learning_rate` sets the inner one's."""
    return getattr(optimizer, "inner_optimizer", optimizer)._learning_rate


class Optimizer(Holder):
    def variables(self, obj: Any) -> list[Any]:
        return [variable for variable in obj.variables if variable is not _rate(obj)]

    def parts(self, obj: Any) -> Parts:
        # As a number, so that a new config can change it.
        settable = isinstance(_rate(obj), keras.Variable)
        return super().parts(obj) | ({":lr": float(_rate(obj).numpy())} if settable else {})

    def describe(self, obj: Any, node: Node, walk: Walk) -> tuple[Parts, list[Array]]:
        parts, _ = super().describe(obj, node, walk)
        return parts | {f":trains[{i}]": v for i, v in enumerate(obj._trainable_variables)}, []

    def build(self, obj: Any, node: Node, plan: Plan) -> None:
        trained = [value[0] for label, value in node["parts"].items() if label.startswith(":trains[")]
        if plan.request.filling and not obj.built and any(number not in plan.live for number in trained):
            plan.problems.append(f"unbuilt: {node['path']} can be filled only together with its model")
        elif trained and not obj.built:
            for number in trained:
                if number not in plan.live:
                    plan.live[number] = _blank(plan.nodes[number])
            obj.build([plan.live[number] for number in trained])

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        super().fill(obj, parts, node)
        if ":lr" in parts:
            obj.learning_rate = parts[":lr"]


def _with_tuples(config: Any) -> Any:
    """Shapes, which JSON has turned into lists."""
    if isinstance(config, dict):
        return {key: _with_tuples(value) for key, value in config.items()}
    if isinstance(config, list):
        is_shape = all(side is None or isinstance(side, int) for side in config)
        return tuple(config) if is_shape else [_with_tuples(item) for item in config]
    return config


VARIABLE, HOLDER, OPTIMIZER = Variable("keras_variable"), Holder("keras"), Optimizer("keras_optimizer")
