"""The policy of `SafeScheduler`: another scheduler decides, and is told each result once."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from tune_resume.log import logger
from tune_resume.search.commands import (
    AddToScheduler,
    AskScheduler,
    AskSchedulerForTrial,
    AskSearcher,
    CompleteInScheduler,
    RedoExploit,
    SaveScheduler,
)
from tune_resume.search.context import DriverOptions, SearchContext
from tune_resume.search.journal_events import Outcome
from tune_resume.search.policy import Policy
from tune_resume.search.saved_state import Exploit, SavedScheduler
from tune_resume.search.state import SearchState
from tune_resume.search.trials import Decision, Result
from tune_resume.search.tune_events import LogsRead, SchedulerDecided, TrialLog


class WrappedPolicy(Policy):
    def __init__(self, settings: dict[str, Any], options: DriverOptions) -> None:
        self.search = SearchContext(SearchState(), settings, options)
        self._name = settings["inner"]
        self._open_trials: set[str] = set()  # that the scheduler knows, and has not been told the end of
        self._decisions: dict[str, Decision] = {}  # each PAUSE or STOP, until the trial's next new result
        self._exploits: dict[str, Exploit] = {}
        self._unsaved_pauses: set[str] = set()  # left by the last driver

    def on_trial_added(self, trial_id: str) -> None:
        self._open_trials.add(trial_id)
        self.needs_save = True

    # Results

    def decide(self, trial_id: str, result: Result, is_new: bool) -> Decision | None:
        if is_new:
            self.search.emit(AskScheduler(trial_id, result, self._open_trials))
            return None
        # A decision holds again if the trial died before it could save for it, and has now caught up.
        saved = self.search.state.trials[trial_id].saved_iteration
        if saved < self.search.restarts.progress_of(trial_id).highest <= result["training_iteration"]:
            return self._decisions.get(trial_id, Decision.CONTINUE)
        return Decision.CONTINUE

    def on_scheduler_decided(self, event: SchedulerDecided) -> Decision:
        search, trial_id = self.search, event.trial_id
        self.needs_save = True
        self._decisions.pop(trial_id, None)
        if event.decision is Decision.STOP:
            self._decisions[trial_id] = Decision.STOP
            self.on_final_result(trial_id, event.result, is_new=True)
            return event.decision
        search.searcher.report_result(trial_id, event.result["training_iteration"], [event.result])
        if event.decision is not Decision.CONTINUE:
            self._decisions[trial_id] = Decision.PAUSE
        return event.decision

    def on_exploits(self, exploits: dict[str, Exploit]) -> None:
        search = self.search
        self.needs_save = True
        for exploiter, exploit in exploits.items():
            self._exploits[exploiter] = replace(
                exploit, saves_before=len(search.state.trials[exploiter].saved)
            )
            search.restarts.on_exploit(exploiter, exploit.iteration, exploit.source)

    def on_final_result(self, trial_id: str, result: Result, is_new: bool) -> None:
        """The scheduler and the searcher are told this result when the trial has ended."""
        if self._end(trial_id, result):
            self.search.ensure_save(trial_id, result, stopping=True)

    # Endings

    def _end(self, trial_id: str, result: Result) -> bool:
        """Returns whether the result must get a checkpoint: a plain Trainable may be unable to save."""
        can_save = "resume_note" in result or bool(self.search.state.trials[trial_id].saved)
        self.search.end_on_result(trial_id, result, self.outcome(trial_id), must_save=can_save)
        return can_save

    def outcome(self, trial_id: str) -> tuple[Outcome, str]:
        if self._decisions.get(trial_id) is Decision.STOP:
            return "stopped", f"{self._name} stopped it"
        return "finished", ""

    def on_trial_ended(self, trial_id: str, result: Result | None) -> None:
        self.search.searcher.complete(trial_id, result)
        if trial_id in self._open_trials:
            self._open_trials.remove(trial_id)
            self._decisions.pop(trial_id, None)
            self.needs_save = True
            self.search.emit(CompleteInScheduler(trial_id, result))

    # Starting trials

    def is_ready(self, trial_id: str) -> bool:
        """The scheduler itself starts a trial that it has paused."""
        return self._decisions.get(trial_id) is not Decision.PAUSE or trial_id in self._waiting_for()

    def choose_trial(self, ready: Collection[str]) -> str | None:
        if waiting_for := self._waiting_for():
            return next((trial_id for trial_id in ready if trial_id in waiting_for), None)
        if not ready:
            self.search.emit(AskSchedulerForTrial())
        return next(iter(ready), None)

    def ask_searcher(self) -> None:
        if not self._waiting_for():
            self.search.emit(AskSearcher(ignore_its_cap=False))

    def _waiting_for(self) -> set[str]:
        """Trials that must get their checkpoint again before any other runs.

        The scheduler paused them, and the driver died before the save. Synchronous PBT would take an
        older checkpoint for the one that goes with the score, and copy it to other trials.
        """
        self._unsaved_pauses = set(filter(self._paused_without_checkpoint, self._unsaved_pauses))
        return self._unsaved_pauses

    def _paused_without_checkpoint(self, trial_id: str) -> bool:
        if (
            self._decisions.get(trial_id) is not Decision.PAUSE
            or trial_id not in self.search.state.unfinished
        ):
            return False
        reached = self.search.restarts.progress_of(trial_id).highest
        if (exploit := self._exploits.get(trial_id)) and reached == exploit.iteration:
            return False  # it starts from another trial's checkpoint
        return self.search.state.trials[trial_id].saved_iteration < reached

    # Saving and resuming

    def save(self) -> None:
        progress = {t: replace(self.search.restarts.progress_of(t)) for t in self._open_trials}
        self.search.emit(SaveScheduler(SavedScheduler(progress, dict(self._decisions), dict(self._exploits))))
        self.needs_save = False

    def replay_logs(self, event: LogsRead) -> None:
        search, saved = self.search, event.scheduler or SavedScheduler()
        if event.scheduler is None and any(log.rows for log in event.logs.values()):
            logger.warning("%s has no saved state, so it continues without the results so far.", self._name)
        self._decisions, self._exploits = saved.decisions, saved.exploits
        self._open_trials = saved.progress.keys() & search.trials.keys()
        for trial_id, log in event.logs.items():
            if trial_id in saved.progress:
                search.restarts.progress[trial_id] = saved.progress[trial_id]
            elif trial_id in search.state.unfinished:
                search.emit(AddToScheduler(trial_id))
                self.on_trial_added(trial_id)
                for row in log.rows:
                    search.restarts.mark_seen(trial_id, *search.position(row))
            self._replay_log(trial_id, log)
        for trial_id, exploit in self._exploits.items():
            if trial_id in search.trials:
                has_saved_since = len(search.state.trials[trial_id].saved) > exploit.saves_before
                search.emit(RedoExploit(trial_id, with_checkpoint=not has_saved_since))
        self._unsaved_pauses = set(self._open_trials)

    def _replay_log(self, trial_id: str, log: TrialLog) -> None:
        for row in log.rows:
            if not row.get("done"):
                self.search.searcher.report_result(trial_id, row["training_iteration"], [row])
        # Ray's last result is an earlier one if the trial was running again for its last checkpoint.
        last = next(
            (row for row in log.rows if row.get("done")), {"training_iteration": 0, **log.last_result}
        )
        if last.get("done") or self._decisions.get(trial_id) is Decision.STOP:
            self._end(trial_id, last)
