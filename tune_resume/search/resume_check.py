"""When the search's resume check starts, how long it may take, and what is recorded of it."""

import math

from tune_resume.check.verdict import Verdict
from tune_resume.log import logger
from tune_resume.search.commands import PollCheck, StartCheck, StopCheck, WaitForCheck
from tune_resume.search.context import SearchContext
from tune_resume.search.journal_events import Checked
from tune_resume.search.numbers import as_number
from tune_resume.search.trials import Result, Status

# Each of the check's processes has `check_limit_s`, plus this many times the slowest step of a real trial.
SLOWEST_STEPS_ALLOWED = 10


class ResumeCheck:
    """It runs once for a search. Only a verdict is stored, so one that was cut short runs again."""

    def __init__(self, search: SearchContext) -> None:
        self._search = search
        self.is_running = False
        self._has_started = False
        self._slowest_step_s: float | None = None

    @property
    def is_due(self) -> bool:
        """Whether a verdict is still to come."""
        return self._search.options.verify_resume and self._search.state.verdict is None

    @property
    def leaves_room(self) -> bool:
        """Whether the cap on concurrent trials allows one more beside the check."""
        return not self.is_running or self._search.active_trials + 1 < self._search.options.max_concurrent

    def start_if_due(self) -> None:
        """Before any trial has a worker: an idle worker that Ray keeps could hold the only CPU for good."""
        search = self._search
        if self._has_started or not self.is_due or search.is_preempted:
            return
        candidates = [t for t in search.trials if search.state.trials[t].outcome != "failed"]
        if not candidates:
            return
        self._has_started = self.is_running = True
        search.emit(StartCheck(candidates[0]))
        pending = [trial for trial in search.trials.values() if trial.status is Status.PENDING]
        for trial in pending[search.options.max_concurrent - 1 :]:
            search.set_status(trial, Status.PAUSED)
            search.changed[trial.trial_id] = None

    def on_result(self, result: Result) -> None:
        if self.is_running:
            seconds = as_number(result.get("time_this_iter_s")) or 0.0
            self._slowest_step_s = max(seconds, self._slowest_step_s or 0.0)

    def poll(self) -> None:
        """Its answer is handled at once, so it must be the last command of its event."""
        if not self.is_running:
            return
        if self._slowest_step_s is None and self._search.status_counts[Status.RUNNING]:
            limit_s = math.inf  # the real trials' first step is taking as long
        else:
            limit_s = self._search.options.check_limit_s + SLOWEST_STEPS_ALLOWED * (self._slowest_step_s or 0)
        self._search.emit(PollCheck(limit_s))

    def on_search_ending(self, is_complete: bool) -> None:
        if self.is_running and is_complete and not self._search.is_preempted:
            self._search.emit(WaitForCheck(self._search.options.check_limit_s))
        elif self.is_running:
            self.on_ended(None)

    def on_ended(self, verdict: Verdict | None) -> None:
        self.is_running = False
        self._search.emit(StopCheck())
        # A preemption signals the check's process too, and that says nothing about the trainable.
        if verdict is None or (verdict.outcome == "unverified" and self._search.is_preempted):
            logger.info("Resume not verified: the search was interrupted. The check runs when it is resumed.")
        else:
            self._search.state.record(Checked(verdict.outcome, verdict.message, verdict.noise))
