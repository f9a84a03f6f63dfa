"""Write arrays as a safetensors file, piece by piece. The safetensors library would join them in memory."""

import json
from collections.abc import Callable, Iterator, Mapping

from tune_resume.checkpoint.manifest import FileEntry
from tune_resume.checkpoint.writer import measure
from tune_resume.state.arrays.base import Array, ArrayLibrary
from tune_resume.state.format.document import SINGLE_ARRAY_KEY

_DTYPE_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}


def safetensors_chunks(
    arrays: Mapping[str, Array], library_of: Callable[[Array], ArrayLibrary]
) -> Iterator[bytes | memoryview]:
    # Writing the widest elements first keeps every array aligned.
    ordered = sorted(arrays.items(), key=lambda item: -item[1].itemsize)
    header, offset = {}, 0
    for name, array in ordered:
        dtype, shape = _DTYPE_CODES.get(library_of(array).dtype_name(array)), list(array.shape)
        if dtype is None:  # safetensors lacks this type, so each element becomes a row of bytes
            dtype, shape = "U8", [*shape, array.itemsize]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + array.nbytes]}
        offset += array.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # pad to a multiple of 8 bytes
    yield len(text).to_bytes(8, "little") + text
    for _, array in ordered:
        yield library_of(array).to_bytes(array).data


def fingerprint(array: Array, library: ArrayLibrary) -> FileEntry:
    """The size and hash of a file that holds only this array."""
    return measure(lambda: safetensors_chunks({SINGLE_ARRAY_KEY: array}, lambda _: library))
