"""HyperBand's jobs laid out on imaginary workers whose steps all take the same time.

Real results arrive in an order that depends on timing. This order depends only on the brackets' shapes.
"""

import heapq
from collections import Counter, deque
from dataclasses import dataclass

from tune_resume.search.hyperband.shapes import BracketSpec


@dataclass(frozen=True, order=True)
class Job:
    """Training one trial up to one rung."""

    bracket: int
    rung: int
    position: int  # among the trials that train towards this rung, in order of admission
    ends_rung: bool = False  # set once it has finished, if it was the rung's last


class VirtualSchedule:
    """Synchronous halving: promoted trials start first, and a free worker otherwise takes a new trial."""

    def __init__(self, workers: int) -> None:
        self._workers, self._now = workers, 0
        self._running: list[tuple[int, Job]] = []  # a heap, by the time at which each finishes
        self._promoted: deque[Job] = deque()
        self._specs: list[BracketSpec] = []
        self._admitted: Counter[int] = Counter()  # by bracket
        self._finished: Counter[tuple[int, int]] = Counter()  # by bracket and rung

    def admit(self, bracket: int, spec: BracketSpec) -> list[Job]:
        """Start a new trial. Returns the jobs that finish before a worker is free for the next one."""
        if bracket == len(self._specs):
            self._specs.append(spec)
            self._close(bracket - 1)
        self._start(Job(bracket, 0, self._admitted[bracket]))
        self._admitted[bracket] += 1
        finished = []
        while self._promoted or len(self._running) == self._workers:
            if len(self._running) == self._workers:
                finished.append(self._finish_next())
            else:
                self._start(self._promoted.popleft())
        return finished

    def _close(self, bracket: int) -> None:
        """A search that grew has a bracket that never filled."""
        if bracket < 0 or (count := self._admitted[bracket]) == self._specs[bracket].sizes[0]:
            return
        spec = self._specs[bracket]
        self._specs[bracket] = BracketSpec(tuple(min(size, count) for size in spec.sizes), spec.times)
        if self._finished[bracket, 0] == count:
            self._promote(bracket, 1)

    def _start(self, job: Job) -> None:
        times = self._specs[job.bracket].times
        steps = times[job.rung] - (times[job.rung - 1] if job.rung else 0)
        heapq.heappush(self._running, (self._now + steps, job))

    def _finish_next(self) -> Job:
        self._now, job = heapq.heappop(self._running)
        self._finished[job.bracket, job.rung] += 1
        ends_rung = self._finished[job.bracket, job.rung] == self._specs[job.bracket].sizes[job.rung]
        if ends_rung:
            self._promote(job.bracket, job.rung + 1)
        return Job(job.bracket, job.rung, job.position, ends_rung)

    def _promote(self, bracket: int, rung: int) -> None:
        sizes = self._specs[bracket].sizes
        if rung < len(sizes):
            self._promoted.extend(Job(bracket, rung, position) for position in range(sizes[rung]))
