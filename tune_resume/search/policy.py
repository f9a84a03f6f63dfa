"""What differs between HyperBand and a wrapped scheduler."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

from tune_resume.search.context import SearchContext
from tune_resume.search.journal_events import Outcome
from tune_resume.search.saved_state import Exploit
from tune_resume.search.trials import Decision, Result
from tune_resume.search.tune_events import DriverResumed, LogsRead, SchedulerDecided, Tick


class Policy(ABC):
    """Decides which trials go on. `is_new` is false for a result that an earlier one has covered."""

    search: SearchContext
    needs_save = False

    @abstractmethod
    def decide(self, trial_id: str, result: Result, is_new: bool) -> Decision | None:
        """None if it has asked another scheduler, whose answer comes to `on_scheduler_decided`."""

    @abstractmethod
    def on_final_result(self, trial_id: str, result: Result, is_new: bool) -> None:
        """Ray stops the trial on this result."""

    @abstractmethod
    def outcome(self, trial_id: str) -> tuple[Outcome, str]:
        """How a trial that did not fail has ended, and why."""

    @abstractmethod
    def on_trial_ended(self, trial_id: str, result: Result | None) -> None:
        """Tell the searcher. `result` is the trial's last, or None if it failed."""

    @abstractmethod
    def replay_logs(self, event: LogsRead) -> None:
        """Catch up with earlier drivers. Each log holds only the first result of each iteration."""

    @abstractmethod
    def ask_searcher(self) -> None:
        """Ask for a new trial, if there is room for one."""

    @abstractmethod
    def choose_trial(self, ready: Collection[str]) -> str | None:
        """Which of the paused trials that should run to start now. They come oldest first."""

    # Optional

    def on_scheduler_decided(self, event: SchedulerDecided) -> Decision:
        raise NotImplementedError

    def on_exploits(self, exploits: dict[str, Exploit]) -> None:
        """That scheduler has pointed these trials, if any, at other trials' checkpoints."""
        raise NotImplementedError

    def is_ready(self, trial_id: str) -> bool:
        """For a paused trial that has not ended."""
        return True

    def on_trial_added(self, trial_id: str) -> None:
        return

    def on_tick(self, tick: Tick) -> None:
        """Record what has become certain. Not called once the search is halted."""
        return

    def on_no_suggestion(self, now: float, searcher_finished: bool) -> None:
        return

    def on_search_complete(self) -> None:
        return

    def adopt_settings(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Take from the journal what a resume leaves to it. Returns what today's settings must equal."""
        return stored

    def on_resumed(self, event: DriverResumed) -> None:
        """The journal has been replayed. Raising `CannotResume` here still changes nothing."""
        return

    def may_go_on_after_ending(self, trial_id: str) -> bool:
        """Whether Ray's snapshot may show the trial as ended, though it has more to do."""
        return False

    def save(self) -> None:
        """Save what the journal cannot rebuild. Called while `needs_save` is set."""
        raise NotImplementedError

    def wants_metric_check(self) -> bool:
        """Whether Ray should end the search at a result that lacks the metric."""
        return True
