"""Read stored arrays straight into the memory where they will be used."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tune_resume.checkpoint.verify import THREADS
from tune_resume.state.format.document import StateFiles

CHUNK_BYTES = 4 << 20
MIN_DEFERRED_BYTES = 256 << 10


class Reader:
    """`rebuilt` has the array bytes to use in place of damaged files, by file name."""

    def __init__(self, files: StateFiles, rebuilt: dict[str, np.ndarray]) -> None:
        self._files, self._rebuilt = files, rebuilt
        self._deferred: list[tuple[str, np.ndarray, int]] = []  # the arguments for `read_into`

    def read(self, number: int, index: int, into: np.ndarray | None = None) -> np.ndarray:
        """The bytes of the array at `index` of node `number`."""
        name = self._files.nodes[number]["data"][index]
        rebuilt = self._rebuilt.get(self._files.file_of[name])
        if rebuilt is not None:
            if into is not None:
                into[:] = rebuilt
            return rebuilt
        if into is None:
            _, size = self._files.span(name)
            into = np.empty(size, np.uint8)
        self._files.read_into(name, into)
        return into

    def read_later(self, number: int, into: np.ndarray) -> None:
        """A large array is read by `finish`, with several threads."""
        name = self._files.nodes[number]["data"][0]
        if len(into) < MIN_DEFERRED_BYTES or self._files.file_of[name] in self._rebuilt:
            self.read(number, 0, into)
            return
        for start in range(0, len(into), CHUNK_BYTES):
            self._deferred.append((name, into[start : start + CHUNK_BYTES], start))

    def finish(self) -> None:
        if not self._deferred:
            return
        deferred, self._deferred = self._deferred, []
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(lambda arguments: self._files.read_into(*arguments), deferred))
