"""Read stored arrays straight into the memory where they will be used."""

import ctypes
import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tune_resume.checkpoint.verify import THREADS
from tune_resume.state.arrays.pieces import row_major_pieces
from tune_resume.state.format.document import StateFiles

CHUNK_BYTES = 4 << 20
MIN_DEFERRED_BYTES = 256 << 10
MIN_HUGE_PAGE_BYTES = 4 << 20


class Reader:
    """`rebuilt` has the array bytes to use in place of damaged files, by file name."""

    def __init__(self, files: StateFiles, rebuilt: dict[str, np.ndarray]) -> None:
        self._files, self._rebuilt = files, rebuilt
        self._deferred: list[tuple[str, np.ndarray, int]] = []  # the arguments for `read_into`

    def read(self, number: int, index: int, into: np.ndarray | None = None) -> np.ndarray:
        """Fill `into` from the array at `index` of node `number`. By default, return its bytes.

        `into` is either flat bytes, or has the array's shape and element size, with any strides.
        """
        name = self._files.nodes[number]["data"][index]
        if into is None:
            rebuilt = self._rebuilt.get(self._files.file_of[name])
            into = np.empty(self._files.size(name) if rebuilt is None else len(rebuilt), np.uint8)
        if into.flags.c_contiguous:
            self._read_bytes(name, into.reshape(-1).view(np.uint8), 0)
            return into
        skip = 0
        for piece in row_major_pieces(into.shape, into.itemsize):
            target = into[piece]
            data = np.empty(target.nbytes, np.uint8)
            self._read_bytes(name, data, skip)
            target[...] = data.view(into.dtype).reshape(target.shape)
            skip += len(data)
        return into

    def _read_bytes(self, name: str, into: np.ndarray, skip: int) -> None:
        rebuilt = self._rebuilt.get(self._files.file_of[name])
        if rebuilt is None:
            self._files.read_into(name, into, skip)
        else:
            into[:] = rebuilt[skip : skip + len(into)]

    def read_later(self, number: int, into: np.ndarray) -> None:
        """A large array is read by `finish`, with several threads."""
        name = self._files.nodes[number]["data"][0]
        if len(into) < MIN_DEFERRED_BYTES or self._files.file_of[name] in self._rebuilt:
            self.read(number, 0, into)
            return
        if len(into) >= MIN_HUGE_PAGE_BYTES and not self._files.is_sparse(name):
            _ask_for_huge_pages(into)
        for start in range(0, len(into), CHUNK_BYTES):
            self._deferred.append((name, into[start : start + CHUNK_BYTES], start))

    def finish(self) -> None:
        if not self._deferred:
            return
        deferred, self._deferred = self._deferred, []
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(lambda arguments: self._files.read_into(*arguments), deferred))


def _ask_for_huge_pages(memory: np.ndarray) -> None:
    """Faulting in a new tensor 4 KiB at a time costs several times more than reading it.

    NumPy gives Linux this advice for its own large arrays, and torch does not. Linux may ignore it.
    """
    if hasattr(mmap, "MADV_HUGEPAGE"):
        lead = -memory.ctypes.data % mmap.PAGESIZE
        length = (len(memory) - lead) // mmap.PAGESIZE * mmap.PAGESIZE
        address = ctypes.c_void_p(memory.ctypes.data + lead)
        ctypes.CDLL(None).madvise(address, ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
