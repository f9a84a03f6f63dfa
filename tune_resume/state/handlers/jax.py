"""JAX's arrays, random keys, transformed functions and devices."""

from typing import Any

from tune_resume.state import names, values
from tune_resume.state.arrays import jax_arrays
from tune_resume.state.arrays.base import MAX_STACKED_BYTES, Array
from tune_resume.state.arrays.jax_arrays import JAX
from tune_resume.state.arrays.safetensors import fingerprint
from tune_resume.state.format.document import Node
from tune_resume.state.handlers.base import (
    BuildContext,
    CannotSave,
    Handler,
    Parts,
    PrepareContext,
    Registration,
    SaveContext,
)
from tune_resume.state.handlers.objects import PICKLE
from tune_resume.state.handlers.process import LEFT_OUT, NAMED, NamedHandler
from tune_resume.state.names import ABSENT


def _check_readable(array: Array) -> None:
    if array.is_deleted():
        raise CannotSave(
            "is a JAX array that was deleted or donated to a jitted function. Keep the function's result "
            "in its place; with Loop, in loop.state"
        )
    if not array.is_fully_addressable:
        raise CannotSave("is a JAX array that other processes hold parts of. Save it with Orbax")


def _usable_live(context: BuildContext) -> Any:
    live = context.live
    return None if live is ABSENT or live.is_deleted() else live


def _sharding(context: BuildContext) -> Any:
    live = _usable_live(context)
    if live is not None and context.mode.keeps_live_arrays:
        return live.sharding if live.committed else None
    return jax_arrays.find_sharding(context.node.get("placement"))


def _warn_if_devices_are_missing(context: PrepareContext) -> None:
    placement = context.node.get("placement")
    if context.mode.is_partial or not placement or len(placement["devices"]) == 1:
        return
    if jax_arrays.find_sharding(placement) is None:
        context.add_warning(
            f"{context.node['path']} was sharded over {len(placement['devices'])} {placement['platform']} "
            "devices, and is restored on one, so sums may round differently. Resume on the same devices, "
            "and shard with a NamedSharding."
        )


class JaxArrayHandler(Handler):
    array_library = JAX
    holds_weights = True
    restores_in_place = False
    releasable = True
    converts_dtype = True

    def refine(self, obj: Any, from_setup: bool, context: SaveContext) -> Handler:
        _check_readable(obj)
        return PICKLE if obj.weak_type and jax_arrays.weak_zero(obj.dtype) is None else self

    def describe(self, obj: Any, node: Node, context: SaveContext) -> tuple[Parts, list[Array]]:
        node.update(dtype=JAX.dtype_name(obj), shape=list(obj.shape), **jax_arrays.type_and_placement(obj))
        if not obj.shape:
            node["scalar"] = values.encode(obj.item())
        return {}, [obj]

    def column_key(self, obj: Any, context: SaveContext) -> tuple[Any, ...] | None:
        if obj.is_deleted() or obj.nbytes > MAX_STACKED_BYTES or len(obj.sharding.device_set) > 1:
            return None
        if self.refine(obj, False, context) is not self:
            return None
        return JAX.column_form, obj.dtype, obj.shape, obj.weak_type, obj.committed, obj.sharding

    def is_weight(self, node: Node) -> bool:
        return "in_model" in node

    def prepare(self, context: PrepareContext) -> None:
        node = context.node
        is_converted = context.mode.keeps_live_arrays and context.live is not ABSENT
        if not is_converted and not jax_arrays.is_enabled(node["dtype"]):
            context.add_problem(
                f"replaced: {node['path']} is {node['dtype']} in the checkpoint, which needs "
                'jax.config.update("jax_enable_x64", True)'
            )
        _warn_if_devices_are_missing(context)

    def create(self, context: BuildContext) -> Any:
        import jax.numpy as jnp

        node, live = context.node, _usable_live(context)
        if live is not None and "hashes" in node and node["hashes"] == [fingerprint(live, JAX).hash]:
            return live  # a closure may hold it too, and later checkpoints go on sharing its file
        saved = context.read().view(jax_arrays.numpy_dtype(node["dtype"])).reshape(node["shape"])
        if "new_scalar" in node:
            saved = saved.copy()
            saved[...] = values.decode(node["new_scalar"])
        is_weak = "weak_type" in node
        if live is not None and context.mode.keeps_live_arrays and jnp.issubdtype(live.dtype, jnp.floating):
            saved, is_weak = saved.astype(live.dtype, copy=False), live.weak_type
        return jax_arrays.to_jax(saved, is_weak, _sharding(context))


class KeyHandler(Handler):
    """A typed key, from `jax.random.key`. One from `PRNGKey` is an ordinary array of uint32."""

    array_library = JAX
    holds_weights = True
    restores_in_place = False
    releasable = True

    def refine(self, obj: Any, from_setup: bool, context: SaveContext) -> Handler:
        import jax

        _check_readable(obj)
        is_built_in = isinstance(jax.random.key_impl(obj), str)
        return self if is_built_in else PICKLE

    def describe(self, obj: Any, node: Node, context: SaveContext) -> tuple[Parts, list[Array]]:
        import jax

        data = jax.random.key_data(obj)
        node.update(dtype=str(obj.dtype), shape=list(obj.shape), **jax_arrays.type_and_placement(data))
        node.update(algorithm=jax.random.key_impl(obj), words=data.shape[-1])
        return {}, [data]

    def prepare(self, context: PrepareContext) -> None:
        _warn_if_devices_are_missing(context)

    def create(self, context: BuildContext) -> Any:
        import jax

        node = context.node
        data = context.read().view("uint32").reshape(*node["shape"], node["words"])
        return jax.random.wrap_key_data(jax.device_put(data, _sharding(context)), impl=node["algorithm"])


class TransformedFunctionHandler(NamedHandler):
    """What `jit` and the like return. It is code, as the function inside it is."""

    is_stored = False

    def refine(self, obj: Any, from_setup: bool, context: SaveContext) -> Handler:
        if from_setup:
            return LEFT_OUT
        return NAMED if names.name_of(obj) else PICKLE

    def children(self, obj: Any) -> list[Any]:
        return [obj.__wrapped__] if hasattr(obj, "__wrapped__") else []

    def pickle_by_reference(self, obj: Any, context: SaveContext) -> bool:
        return context.is_from_setup(obj)


class DevicesHandler(Handler):
    is_stored = False

    def refine(self, obj: Any, from_setup: bool, context: SaveContext) -> Handler:
        if not from_setup:
            raise CannotSave(
                f"is a {type(obj).__name__}, which names this process's devices. Make it in setup"
            )
        return LEFT_OUT


REGISTRATIONS = [
    Registration(JaxArrayHandler("jax_array"), class_names=["jaxlib.ArrayImpl"]),
    Registration(KeyHandler("jax_key"), class_names=["jax.PRNGKeyArray"]),
    Registration(
        TransformedFunctionHandler("jax_function"),
        class_names=[
            "jaxlib.PjitFunction",
            "jaxlib.PmapFunction",
            "jax.custom_jvp",
            "jax.custom_vjp",
            "jax.ufunc",
            "jax.Compiled",
            "flax.JitWrapped",
        ],
    ),
    Registration(DevicesHandler("jax_devices"), class_names=["jaxlib.Device", "jaxlib.Sharding", "jax.Mesh"]),
]
