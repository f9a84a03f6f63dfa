"""The adapter for JAX arrays, and how one is made again from its bytes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tune_resume.state.arrays.base import Array, StackableArrayLibrary
from tune_resume.state.arrays.numpy_arrays import NUMPY

Placement = dict[str, Any]  # the devices that an array is committed to, as JSON


class JaxArrays(StackableArrayLibrary):
    column_form = "jax_arrays"

    def dtype_name(self, array: Array) -> str:
        return NUMPY.dtype_name(array)

    def to_bytes(self, array: Array) -> np.ndarray:
        return NUMPY.to_bytes(np.asarray(array))

    def snapshot(self, array: Array, buffer: Array | None) -> Array:
        # A real copy, since the next step may donate the array's memory to its own result.
        return NUMPY.snapshot(np.asarray(array), buffer)

    def stack(self, arrays: list[Array]) -> tuple[Array, str, dict[str, Any]]:
        stacked = np.stack([np.asarray(array) for array in arrays])
        return stacked, self.dtype_name(stacked), type_and_placement(arrays[0])

    def unstack(self, column: dict[str, Any], read_into: Callable[[np.ndarray], object]) -> list[Array]:
        if not is_enabled(column["dtype"]):
            raise ValueError(f"it holds {column['dtype']} arrays, which need jax_enable_x64")
        stacked = np.empty(column["shape"], numpy_dtype(column["dtype"]))
        read_into(NUMPY.to_bytes(stacked))
        sharding = find_sharding(column.get("placement"))
        return [to_jax(row.copy(), "weak_type" in column, sharding) for row in stacked]


def numpy_dtype(name: str) -> np.dtype:
    import jax.numpy as jnp  # NumPy knows bfloat16 and the like only once JAX is imported

    dtype = jnp.dtype(name)
    if dtype.hasobject:
        raise ValueError(f"Stored bytes cannot be read as {dtype}, which holds pointers.")
    return dtype


def is_enabled(dtype_name: str) -> bool:
    """False for a 64-bit type that JAX would cut to 32 bits without a word."""
    import jax

    dtype = numpy_dtype(dtype_name)
    return jax.dtypes.canonicalize_dtype(dtype) == dtype


def weak_zero(dtype: np.dtype) -> Any:
    """The Python number that JAX turns into a weakly typed array of this type. None if there is none."""
    import jax

    zeros = (0, 0.0, 0j)
    return next((zero for zero in zeros if jax.dtypes.canonicalize_dtype(type(zero)) == dtype), None)


def to_jax(values: np.ndarray, is_weak: bool, sharding: Any) -> Array:
    """Without a sharding, the array is not committed to a device."""
    import jax
    import jax.numpy as jnp

    if is_weak and (zero := weak_zero(values.dtype)) is not None:
        # No public function makes an array weakly typed, but `set` keeps the type of its target.
        array = jnp.full(values.shape, zero).at[...].set(values)
        return array if sharding is None else jax.device_put(array, sharding)
    return jax.device_put(values, sharding)


def type_and_placement(array: Array) -> dict[str, Any]:
    """The fields of a node or a column, besides dtype and shape, that decide what JAX computes from it."""
    fields: dict[str, Any] = {}
    if array.weak_type:  # times a bfloat16, a weak float32 gives bfloat16 and any other gives float32
        fields["weak_type"] = True
    if array.committed:
        fields["placement"] = _placement(array.sharding)
    return fields


def _placement(sharding: Any) -> Placement:
    import jax

    devices = list(sharding.device_set)
    placement = {"platform": devices[0].platform, "memory": sharding.memory_kind}
    if not isinstance(sharding, jax.sharding.NamedSharding):
        return placement | {"devices": sorted(device.id for device in devices)}
    mesh = sharding.mesh
    return placement | {
        "devices": [device.id for device in mesh.devices.flat],
        "mesh": [[name, size] for name, size in mesh.shape.items()],
        "axis_types": [axis_type.name for axis_type in mesh.axis_types],
        "spec": list(sharding.spec),
    }


def find_sharding(placement: Placement | None) -> Any:
    """None if there is no placement, or this process cannot reproduce it."""
    import jax

    if placement is None:
        return None
    available = {(device.platform, device.id): device for device in jax.devices() + jax.devices("cpu")}
    wanted = [(placement["platform"], number) for number in placement["devices"]]
    if any(key not in available for key in wanted):
        return None
    devices, memory = [available[key] for key in wanted], placement["memory"]
    if "mesh" not in placement:
        return (
            jax.sharding.SingleDeviceSharding(devices[0], memory_kind=memory) if len(devices) == 1 else None
        )
    mesh = jax.sharding.Mesh(
        np.array(devices).reshape([size for _, size in placement["mesh"]]),
        tuple(name for name, _ in placement["mesh"]),
        axis_types=tuple(jax.sharding.AxisType[name] for name in placement["axis_types"]),
    )
    spec = [tuple(axes) if isinstance(axes, list) else axes for axes in placement["spec"]]
    return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*spec), memory_kind=memory)


JAX = JaxArrays()
