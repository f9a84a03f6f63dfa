"""Store only the written part of a preallocated array, such as a replay buffer that is mostly zeros."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

MIN_BYTES = 256 << 10  # a smaller array is always stored whole
BLOCK_BYTES = 4 << 10  # what is stored or left out as a whole
BATCH_BYTES = 1 << 20  # compared at a time, so that the comparison needs little memory
WORD_BYTES = 8


@dataclass(frozen=True)
class SparseBytes:
    """Which of an array's bytes are stored. The names of the fields are stored too."""

    size: int  # of the whole array
    fill: int  # the 8 bytes, as a little-endian number, that repeat wherever nothing is stored
    runs: list[list[int]]  # the [start, end] of each range that is stored, in order

    @classmethod
    def find(cls, data: np.ndarray) -> SparseBytes | None:
        """For flat bytes. None unless more than half of them can be left out."""
        if len(data) < MIN_BYTES:
            return None
        tail = len(data) % BLOCK_BYTES
        blocks = data[: len(data) - tail].view("<u8").reshape(-1, BLOCK_BYTES // WORD_BYTES)
        # A sample rules out most arrays without reading them. A word that is in the majority is the median.
        sample = np.sort(blocks[:: max(1, len(blocks) // 128), 0])
        fill = sample[len(sample) // 2]
        if 2 * np.count_nonzero(sample == fill) <= len(sample):
            return None
        step = BATCH_BYTES // BLOCK_BYTES
        batches = [
            (blocks[start : start + step] != fill).any(axis=1) for start in range(0, len(blocks), step)
        ]
        is_stored = np.concatenate([*batches, [tail > 0]])
        if 2 * np.count_nonzero(is_stored) >= len(blocks):
            return None
        edges = np.flatnonzero(np.diff(is_stored, prepend=False, append=False)) * BLOCK_BYTES
        return cls(len(data), int(fill), np.minimum(edges, len(data)).reshape(-1, 2).tolist())

    @cached_property
    def _stored_before(self) -> list[int]:
        """For each run, how many stored bytes come before it. The last item is their total."""
        return [0, *accumulate(end - start for start, end in self.runs)]

    @property
    def stored_size(self) -> int:
        return self._stored_before[-1]

    def stored_chunks(self, data: np.ndarray) -> Iterator[memoryview]:
        return (data[start:end].data for start, end in self.runs)

    def expand_into(self, memory: np.ndarray, skip: int, read: Callable[[np.ndarray, int], None]) -> None:
        """Fill flat bytes, from `skip` bytes into the array. `read(memory, skip)` reads the stored bytes."""
        position, stop = skip, skip + len(memory)
        for index in range(bisect_right(self.runs, skip, key=lambda run: run[1]), len(self.runs)):
            run_start, run_end = self.runs[index]
            if run_start >= stop:
                break
            start, end = max(run_start, skip), min(run_end, stop)
            self._fill(memory[position - skip : start - skip], position)
            read(memory[start - skip : end - skip], self._stored_before[index] + start - run_start)
            position = end
        self._fill(memory[position - skip :], position)

    def _fill(self, memory: np.ndarray, position: int) -> None:
        words = np.full(min(len(memory), BATCH_BYTES) // WORD_BYTES + 2, self.fill, "<u8")
        pattern = words.view(np.uint8)[position % WORD_BYTES :]
        for start in range(0, len(memory), BATCH_BYTES):
            batch = memory[start : start + BATCH_BYTES]
            # Pages of zeros take no memory until they are written to.
            if not np.array_equal(batch, pattern[: len(batch)]):
                batch[:] = pattern[: len(batch)]
