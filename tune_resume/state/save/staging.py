"""Copy a capture's arrays, so that training can continue while they are written."""

from collections import defaultdict
from collections.abc import Hashable

from tune_resume.state.arrays.base import Array, ArrayLibrary
from tune_resume.state.registry import library_of


class Staging:
    """Reuses its buffers, since allocating them, and above all pinning them, costs more than the copy.

    So one capture must be written before the next is copied.
    """

    def __init__(self) -> None:
        self._buffers: dict[Hashable, list[Array]] = {}

    def replace_with_copies(self, arrays: dict[int, list[Array]]) -> None:
        spare = self._buffers
        self._buffers = defaultdict(list)
        originals: dict[ArrayLibrary, list[Array]] = defaultdict(list)
        for held in arrays.values():
            for index, array in enumerate(held):
                library = library_of(array)
                key = (library, library.buffer_key(array))
                buffer = spare[key].pop() if spare.get(key) else None
                held[index] = library.snapshot(array, buffer)
                self._buffers[key].append(held[index])
                originals[library].append(array)
        for library, copied in originals.items():
            library.wait_for_snapshots(copied)
