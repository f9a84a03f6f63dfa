"""NumPy arrays and torch tensors as bytes, and those bytes as safetensors files."""

import json
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from tune_resume.checkpoint.manifest import FileEntry
from tune_resume.checkpoint.writer import measure
from tune_resume.state.format.document import SHARED_KEY

Array = Any  # a NumPy array or a torch tensor

_SAFETENSORS_TYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}


def memory_of(array: Array) -> np.ndarray | None:
    """The array's own memory as flat bytes, if it lies in order in main memory."""
    if isinstance(array, np.ndarray):
        return np.asarray(array).reshape(-1).view(np.uint8) if array.flags.c_contiguous else None
    if not (array.is_cpu and array.is_contiguous()) or array.is_conj() or array.is_neg():
        return None
    if not array.nbytes:
        return np.empty(0, np.uint8)
    # Not `Tensor.numpy()`, after which the tensor can never be resized.
    interface = {"data": (array.data_ptr(), False), "shape": (array.nbytes,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface, kept_alive=array.untyped_storage()))


def bytes_of(array: Array) -> np.ndarray:
    """The elements in row-major order. Copies only where it must."""
    memory = memory_of(array)
    if memory is None:
        if isinstance(array, np.ndarray):
            return bytes_of(np.ascontiguousarray(array))
        return bytes_of(array.detach().resolve_conj().resolve_neg().contiguous().cpu())
    return memory


def reach(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """Where the lowest and the highest element lie, counted from the first."""
    steps = [stride * (side - 1) for stride, side in zip(strides, shape, strict=True)]
    return sum(step for step in steps if step < 0), sum(step for step in steps if step > 0)


def safetensors_chunks(arrays: Mapping[str, Array]) -> Iterator[bytes | memoryview]:
    """One file, without joining it in memory, which the safetensors library would do."""
    names = sorted(arrays, key=lambda name: -arrays[name].itemsize)  # widest first keeps each one aligned
    header, offset = {}, 0
    for name in names:
        array = arrays[name]
        dtype, shape = _SAFETENSORS_TYPES.get(str(array.dtype).removeprefix("torch.")), list(array.shape)
        if dtype is None:
            dtype, shape = "U8", [*shape, array.itemsize]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + array.nbytes]}
        offset += array.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in names:
        yield bytes_of(arrays[name]).data


def entry_alone(array: Array) -> FileEntry:
    """The size and hash of a file of just this array. It also serves as the array's fingerprint."""
    return measure(lambda: safetensors_chunks({SHARED_KEY: array}))
