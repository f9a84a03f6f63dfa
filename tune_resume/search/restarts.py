"""Notices a trial that has gone back to an earlier iteration, so that no result counts twice."""

import math
from dataclasses import dataclass
from enum import Enum

from tune_resume.search.journal_events import Exploited, Restarted
from tune_resume.search.state import SearchState

ON_RESTART_MODES = ("restore", "quarantine", "raise")
MAX_FAILED_RESTARTS = 5  # in a row, with no progress between them


class ResultKind(Enum):
    NEW = "new"
    RESTART = "restart"  # the first result after going back
    REPLAY = "replay"  # it is catching up


@dataclass
class TrialProgress:
    """The field names are stored in `scheduler.memory`."""

    highest: float = -math.inf
    highest_time: float = -math.inf
    last: float = -math.inf
    last_time: float = -math.inf
    restarted_at: float | None = None  # set while it catches up
    setbacks: int = 0  # restarts in a row without progress

    def advance(self, iteration: int, time: float | None, redelivered: bool = False) -> ResultKind:
        # Ray's iteration comes from its own records, so only the user's time attribute may show a restart.
        went_back = iteration <= self.last or (time is not None and time < self.last_time)
        caught_up = time is None or self.restarted_at is None or time > self.highest_time
        self.last = iteration
        if time is not None:
            self.last_time = time
        if went_back and not redelivered:
            if self.restarted_at is not None and iteration > self.restarted_at:
                self.setbacks = 0  # it restarted from a later checkpoint than last time
            self.restarted_at = iteration
            return ResultKind.RESTART
        if went_back or iteration <= self.highest or not caught_up:
            return ResultKind.REPLAY
        self.highest, self.highest_time = iteration, self.last_time
        self.restarted_at, self.setbacks = None, 0
        return ResultKind.NEW


class RestartDetector:
    def __init__(self, state: SearchState, on_restart: str) -> None:
        self._state, self._on_restart = state, on_restart
        self.progress: dict[str, TrialProgress] = {}

    def progress_of(self, trial: str) -> TrialProgress:
        if trial not in self.progress:
            self.progress[trial] = TrialProgress()
        return self.progress[trial]

    def mark_seen(self, trial: str, iteration: int, time: float | None) -> None:
        """An earlier driver saw this result."""
        progress = self.progress_of(trial)
        if iteration > progress.highest:
            progress.highest = progress.last = iteration
            if time is not None:
                progress.last_time = time
            progress.highest_time = progress.last_time
        progress.restarted_at = None

    def on_exploit(self, trial: str, iteration: int, source: str) -> None:
        """The trial continues from another's checkpoint, which may be at a lower iteration."""
        self.progress[trial] = TrialProgress(highest=iteration, last=iteration)
        self._state.record(Exploited(trial, iteration, source))

    def observe(
        self, trial: str, iteration: int, time: float | None, redelivered: bool = False
    ) -> ResultKind:
        """Records a restart, and the quarantine that it may lead to."""
        progress = self.progress_of(trial)
        before = progress.last_time
        kind = progress.advance(iteration, time, redelivered)
        if kind is ResultKind.RESTART:
            if iteration <= progress.highest:
                message = f"went back to iteration {iteration} after reaching {progress.highest}"
            else:
                message = f"went back to time {time:g} after reaching {before:g}, at iteration {iteration}"
            self._state.record(Restarted(trial, iteration, progress.highest, message))
            if self._on_restart == "quarantine":
                self._state.end(trial, "quarantined", f'it {message}, and on_restart is "quarantine"')
            else:
                self.count_failed_restart(trial, f"it {message}")
        return kind

    def count_failed_restart(self, trial: str, cause: str) -> None:
        progress = self.progress_of(trial)
        progress.setbacks += 1
        if progress.setbacks >= MAX_FAILED_RESTARTS:
            reason = f"it restarted {MAX_FAILED_RESTARTS} times without progress; the last time, {cause}"
            self._state.end(trial, "quarantined", reason)
