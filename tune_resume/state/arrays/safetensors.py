"""Write arrays as a safetensors file, piece by piece. The safetensors library would join them in memory."""

import json
from collections.abc import Callable, Iterator, Mapping

from tune_resume.checkpoint.manifest import FileEntry
from tune_resume.checkpoint.writer import measure
from tune_resume.state.arrays.base import Array, ArrayLibrary
from tune_resume.state.arrays.pieces import PIECE_BYTES, row_major_pieces
from tune_resume.state.format.document import SINGLE_ARRAY_KEY
from tune_resume.state.format.sparse import SparseBytes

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
    arrays: Mapping[str, Array],
    library_of: Callable[[Array], ArrayLibrary],
    sparse: Mapping[str, SparseBytes] | None = None,
) -> Iterator[bytes | memoryview]:
    """Of an array that is named in `sparse`, only the stored runs are written, as one axis."""
    sparse = sparse or {}
    # Writing the widest elements first keeps every array aligned.
    ordered = sorted(arrays.items(), key=lambda item: -item[1].itemsize)
    header, offset = {}, 0
    for name, array in ordered:
        dtype, shape = _DTYPE_CODES.get(library_of(array).dtype_name(array)), list(array.shape)
        size = array.nbytes
        if name in sparse:
            size = sparse[name].stored_size
            dtype, shape = (dtype, [size // array.itemsize]) if dtype else ("U8", [size])
        elif dtype is None:  # safetensors lacks this type, so each element becomes a row of bytes
            dtype, shape = "U8", [*shape, array.itemsize]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + size]}
        offset += size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # pad to a multiple of 8 bytes
    yield len(text).to_bytes(8, "little") + text
    for name, array in ordered:
        library = library_of(array)
        if name in sparse:
            yield from sparse[name].stored_chunks(library.to_bytes(array))
        elif (
            array.nbytes > PIECE_BYTES and (layout := library.memory_layout(array)) and not layout.contiguous
        ):
            for index in row_major_pieces(array.shape, array.itemsize):
                yield library.to_bytes(array[index]).data
        else:
            yield library.to_bytes(array).data


def fingerprint(array: Array, library: ArrayLibrary) -> FileEntry:
    """The size and hash of a file that holds only this array."""
    return measure(lambda: safetensors_chunks({SINGLE_ARRAY_KEY: array}, lambda _: library))
