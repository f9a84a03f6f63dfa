"""Tells the searcher each result once, across restarts of trials and of the driver."""

from collections.abc import Callable
from typing import Any

from tune_resume.search.commands import (
    Command,
    CompleteInSearcher,
    ReopenInSearcher,
    SaveSearcher,
    TellSearcher,
)
from tune_resume.search.saved_state import OpenTrial
from tune_resume.search.trials import Result


class SearcherSync:
    """The searcher is saved when it has made a trial. What it is told later, a resume tells it again."""

    def __init__(self, emit: Callable[[Command], None], settings: dict[str, Any]) -> None:
        self._emit, self._settings = emit, settings
        self.open_trials: dict[str, OpenTrial] = {}
        self._new_trials: dict[str, object] = {}
        self.needs_save = False

    def add(self, trial_id: str, stored_form: object) -> None:
        self.open_trials[trial_id] = OpenTrial(trial_id)
        self._new_trials[trial_id] = stored_form
        self.needs_save = True

    def reopen(self, trial_id: str, old_id: str, last_reported: int, can_reopen: bool) -> None:
        """A failed trial runs again, perhaps under a new id."""
        if old_id in self.open_trials:
            self.open_trials[trial_id] = self.open_trials.pop(old_id)
        elif trial_id not in self.open_trials and can_reopen:
            self._emit(ReopenInSearcher(trial_id))
            self.open_trials[trial_id] = OpenTrial(trial_id, last_reported)

    def report_result(self, trial_id: str, iteration: int, results: list[Result]) -> None:
        """`results` are forms of one result: one for each rung that it reached."""
        trial = self.open_trials.get(trial_id)
        if trial and iteration > trial.last_reported:
            self.open_trials[trial_id] = OpenTrial(trial.searcher_id, iteration)
            for result in results:
                self._emit(TellSearcher(trial.searcher_id, result))

    def complete(self, trial_id: str, result: Result | None) -> None:
        """`result` is None for a trial that failed."""
        if trial := self.open_trials.pop(trial_id, None):
            self._emit(CompleteInSearcher(trial.searcher_id, result))

    def on_snapshot(self) -> None:
        self._new_trials.clear()

    def save_if_needed(self) -> None:
        """One file holds the searcher and its newest trials, so that they cannot be out of step."""
        if self.needs_save:
            self._emit(SaveSearcher(dict(self.open_trials), dict(self._new_trials), dict(self._settings)))
            self.needs_save = False
