"""What saving and restoring need from an array library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

Array = Any  # of any library; it must have `shape`, `itemsize` and `nbytes`
MAX_STACKED_BYTES = 16 << 10  # a larger item of a long container is written from where it is, without a copy
HOST_MEMORY = 0


class MemoryLayout(NamedTuple):
    memory: int  # addresses compare only within one: `HOST_MEMORY`, or the id of a storage on a device
    address: int  # of the first element
    strides: list[int]  # in bytes
    contiguous: bool


class ArrayLibrary(ABC):
    """An adapter. The handler of the library's array type names it as its `array_library`."""

    @abstractmethod
    def dtype_name(self, array: Array) -> str:
        """The element type as NumPy spells it, such as "float32"."""

    @abstractmethod
    def to_bytes(self, array: Array) -> np.ndarray:
        """The elements in row-major order, as a flat uint8 array. Copies only if it has to."""

    @abstractmethod
    def snapshot(self, array: Array, buffer: Array | None) -> Array:
        """A copy that further training cannot change or free, as JAX's buffer donation does.

        The copy is written through `library_of(copy)`, so it may belong to any registered library.
        `buffer` is an earlier snapshot with the same `buffer_key`, which may be overwritten.
        """

    def buffer_key(self, array: Array) -> Hashable:
        return array.dtype, tuple(array.shape)

    def wait_for_snapshots(self, originals: list[Array]) -> None:  # noqa: B027
        """Override this if `snapshot` returns before the copy is complete."""

    def memory_layout(self, array: Array) -> MemoryLayout | None:
        """Override this if arrays can be views of each other, so that they stay views after a restore.

        The handler's `create` must then expect `node["view"]` in place of bytes, and call `view_base`.
        """
        return None

    def storage_id(self, array: Array) -> int | None:
        """Equal for arrays that share an allocation. None if the library does not tell."""
        return None


class StackableArrayLibrary(ArrayLibrary):
    """A library whose many small arrays in one long container are stored as a single stacked array.

    Only arrays for which the handler's `column_key` starts with `column_form` are stacked.
    """

    column_form: str  # the stored name of such a column

    @abstractmethod
    def stack(self, arrays: list[Array]) -> tuple[Array, str, dict[str, Any]]:
        """Returns the stacked array, its dtype as stored, and any further fields for the column."""

    @abstractmethod
    def unstack(self, column: dict[str, Any], read_into: Callable[[np.ndarray], object]) -> list[Array]:
        """The separate arrays again. `read_into` fills a flat uint8 array with the stacked one's bytes.

        If `stack` gave the column a "device", it has been changed to the one that the arrays should get.
        """

    def copy_into(self, live: Array, saved: Array) -> bool:
        """Give `live` the values of `saved`, in place. False, with nothing changed, if it cannot."""
        return False


def extent(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """The offsets of the lowest and the highest element in memory, from the first element."""
    offsets = [stride * (length - 1) for stride, length in zip(strides, shape, strict=True)]
    return sum(offset for offset in offsets if offset < 0), sum(offset for offset in offsets if offset > 0)
