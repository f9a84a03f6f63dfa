"""Notices a trial that has gone back, so that nothing is ranked or learned twice."""

import math
from dataclasses import dataclass
from enum import Enum

from tune_resume.search.state import SearchState

MODES = ("restore", "quarantine", "raise")
MAX_SETBACKS = 5  # in a row, with no progress between them


class Sighting(Enum):
    FRESH = "fresh"
    RESTART = "restart"  # the first result after going back
    REPLAY = "replay"  # it is catching up


@dataclass
class Track:
    highest: float = -math.inf
    highest_time: float = -math.inf
    last: float = -math.inf
    last_time: float = -math.inf
    restarted_at: float | None = None  # set while it catches up
    setbacks: int = 0

    def advance(self, iteration: int, time: float | None, redelivered: bool = False) -> Sighting:
        # Ray's iteration comes from its own records, so only the user's time attribute may show a restart.
        went_back = iteration <= self.last or (time is not None and time < self.last_time)
        caught_up = time is None or self.restarted_at is None or time > self.highest_time
        self.last, self.last_time = iteration, self.last_time if time is None else time
        if went_back and not redelivered:
            if self.restarted_at is not None and iteration > self.restarted_at:
                self.setbacks = 0  # its checkpoints are gaining ground
            self.restarted_at = iteration
            return Sighting.RESTART
        if went_back or iteration <= self.highest or not caught_up:
            return Sighting.REPLAY
        self.highest, self.highest_time = iteration, self.last_time
        self.restarted_at, self.setbacks = None, 0
        return Sighting.FRESH


class Guard:
    def __init__(self, ledger: SearchState, on_restart: str) -> None:
        self._ledger, self._on_restart = ledger, on_restart
        self.tracks: dict[str, Track] = {}

    def track(self, trial: str) -> Track:
        return self.tracks.setdefault(trial, Track())

    def recall(self, trial: str, iteration: int, time: float | None) -> None:
        """An earlier driver saw this result."""
        track = self.track(trial)
        if iteration > track.highest:
            track.highest = track.last = iteration
            track.highest_time = track.last_time = track.last_time if time is None else time
        track.restarted_at = None

    def rebase(self, trial: str, iteration: int, source: str) -> None:
        """The trial takes over another's checkpoint, which may be at a lower iteration."""
        self.tracks[trial] = Track(highest=iteration, last=iteration)
        self._ledger.record("lineage", trial=trial, iteration=iteration, source=source)

    def observe(self, trial: str, iteration: int, time: float | None, redelivered: bool = False) -> Sighting:
        """Records a restart, and the quarantine that it may lead to."""
        track = self.track(trial)
        before = track.last_time
        sighting = track.advance(iteration, time, redelivered)
        if sighting is Sighting.RESTART:
            if iteration <= track.highest:
                message = f"went back to iteration {iteration} after reaching {track.highest}"
            else:
                message = f"went back to time {time:g} after reaching {before:g}, at iteration {iteration}"
            self._ledger.record(
                "restart", trial=trial, iteration=iteration, highest=track.highest, message=message
            )
            if self._on_restart == "quarantine":
                self._ledger.end(trial, "quarantined", f'it {message}, and on_restart is "quarantine"')
            else:
                self.setback(trial, f"it {message}")
        return sighting

    def setback(self, trial: str, what: str) -> None:
        track = self.track(trial)
        track.setbacks += 1
        if track.setbacks >= MAX_SETBACKS:
            reason = f"it restarted {MAX_SETBACKS} times without progress; the last time, {what}"
            self._ledger.end(trial, "quarantined", reason)
