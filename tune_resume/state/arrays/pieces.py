"""Cut an array into small pieces, so that one that is not in row-major order is never copied whole."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

PIECE_BYTES = 1 << 20


def row_major_pieces(shape: Sequence[int], itemsize: int) -> Iterator[tuple[slice, ...]]:
    """Indices that cover the array in row-major order. Each selects `PIECE_BYTES` at most, or one element."""
    axis = 0  # the first axis along which one step is small enough
    while axis < len(shape) - 1 and math.prod(shape[axis + 1 :]) * itemsize > PIECE_BYTES:
        axis += 1
    step = max(1, PIECE_BYTES // (math.prod(shape[axis + 1 :]) * itemsize))
    for outer in np.ndindex(*shape[:axis]):
        for start in range(0, shape[axis], step):
            yield *(slice(index, index + 1) for index in outer), slice(start, start + step)
