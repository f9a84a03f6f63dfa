"""The adapter for NumPy arrays."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from tune_resume.state.arrays.base import HOST_MEMORY, Array, MemoryLayout, StackableArrayLibrary
from tune_resume.state.values import dtype_from_text, dtype_to_text


@lru_cache(256)  # NumPy builds the name in Python, which is slow
def _dtype_name(dtype: np.dtype) -> str:
    return str(dtype)


class NumpyArrays(StackableArrayLibrary):
    column_form = "arrays"

    def dtype_name(self, array: Array) -> str:
        return _dtype_name(array.dtype)

    def to_bytes(self, array: Array) -> np.ndarray:
        """For a contiguous array this is its own memory, so writing to the result changes the array."""
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8)

    def snapshot(self, array: Array, buffer: Array | None) -> Array:
        if buffer is None:
            buffer = np.empty(array.shape, array.dtype)
        np.copyto(buffer, array)
        return buffer

    def memory_layout(self, array: Array) -> MemoryLayout:
        address = array.__array_interface__["data"][0]
        return MemoryLayout(HOST_MEMORY, address, list(array.strides), array.flags.c_contiguous)

    def stack(self, arrays: list[Array]) -> tuple[Array, str, dict[str, Any]]:
        stacked = np.array(arrays, arrays[0].dtype)
        return stacked, dtype_to_text(stacked.dtype), {}

    def unstack(self, column: dict[str, Any], read_into: Callable[[np.ndarray], object]) -> list[Array]:
        stacked = np.empty(column["shape"], dtype_from_text(column["dtype"]))
        read_into(self.to_bytes(stacked))
        # With the ellipsis, a 0-dimensional item comes back as an array and not as a scalar.
        return [stacked[index, ...].copy() for index in range(len(stacked))]

    def copy_into(self, live: Array, saved: Array) -> bool:
        if (live.shape, live.dtype) != (saved.shape, saved.dtype):
            return False
        if not live.flags.writeable:
            return live.tobytes() == saved.tobytes()
        live[...] = saved
        return True


NUMPY = NumpyArrays()
