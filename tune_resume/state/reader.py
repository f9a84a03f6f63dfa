"""Read stored arrays straight into the memory where they will live."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tune_resume.checkpoint.verify import THREADS
from tune_resume.state.format.document import StateFiles

PIECE = 4 << 20
SMALLEST_PUT_OFF = 256 << 10


class Reader:
    """`rebuilt` has the bytes for damaged files, by name."""

    def __init__(self, files: StateFiles, rebuilt: dict[str, np.ndarray]) -> None:
        self._files, self._rebuilt = files, rebuilt
        self._pieces: list[tuple[str, np.ndarray, int]] = []

    def read(self, number: int, into: np.ndarray | None = None, index: int = 0) -> np.ndarray:
        name = self._files.nodes[number]["data"][index]
        if (rebuilt := self._rebuilt.get(self._files.file_of[name])) is not None:
            if into is not None:
                into[:] = rebuilt
            return rebuilt
        into = np.empty(self._files.span(name)[1], np.uint8) if into is None else into
        self._files.read_into(name, into)
        return into

    def read_soon(self, number: int, into: Any) -> None:
        """The memory is filled by `finish`, with several threads."""
        name = self._files.nodes[number]["data"][0]
        if len(into) < SMALLEST_PUT_OFF or self._files.file_of[name] in self._rebuilt:
            self.read(number, into)
        else:
            self._pieces += [(name, into[at : at + PIECE], at) for at in range(0, len(into), PIECE)]

    def finish(self) -> None:
        pieces, self._pieces = self._pieces, []
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(lambda piece: self._files.read_into(*piece), pieces))
