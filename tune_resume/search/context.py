"""What the coordinator, its policy and the recovery share."""

import sys
from collections import Counter
from dataclasses import dataclass
from typing import Any

from tune_resume.search.commands import Command, SaveTrial, SetStatus
from tune_resume.search.journal_events import JournalEvent, Outcome, TrialEvent
from tune_resume.search.messages import log_event
from tune_resume.search.numbers import as_number
from tune_resume.search.restarts import RestartDetector
from tune_resume.search.searcher_sync import SearcherSync
from tune_resume.search.state import SearchState
from tune_resume.search.trials import Result, Status, TrialInfo


@dataclass(frozen=True)
class DriverOptions:
    """What may differ from one driver of a search to the next."""

    experiment: str  # the folder, for messages
    on_restart: str = "restore"
    storage_can_append: bool = True  # false on an object store
    verify_resume: bool = False
    check_limit_s: float = 180.0  # for each of the check's runs, and for the wait at the search's end
    max_concurrent: int = sys.maxsize  # of trials that have a worker; the check counts as one
    step_timeout_s: float | None = None
    time_budget_s: float | None = None
    grace_s: float = 10.0  # for running steps to end and save, after SIGTERM or at the end of the budget


class SearchContext:
    def __init__(self, state: SearchState, settings: dict[str, Any], options: DriverOptions) -> None:
        self.state, self.settings, self.options = state, settings, options
        self.commands: list[Command] = []  # since the last event
        self.emit = self.commands.append
        self.restarts = RestartDetector(state, options.on_restart)
        self.searcher = SearcherSync(self.emit, settings)
        self.trials: dict[str, TrialInfo] = {}
        self.status_counts: Counter[Status] = Counter()
        self.changed: dict[str, None] = {}  # an ordered set of trials whose status may need correcting
        self.unwritten: list[JournalEvent] = []
        self.is_preempted = False  # by SIGTERM or the time budget: trials pause, and none is started
        self.save_follows = False  # the current result's trial saves right after the next commit
        state.on_record = self._on_record

    def _on_record(self, event: JournalEvent) -> None:
        self.unwritten.append(event)
        if isinstance(event, TrialEvent):
            self.changed[event.trial] = None
        log_event(event, self.options.on_restart)

    @property
    def active_trials(self) -> int:
        """How many have a worker, or are getting one."""
        return self.status_counts[Status.RUNNING] + self.status_counts[Status.PENDING]

    @property
    def has_room(self) -> bool:
        """Whether the cap on concurrent trials allows one more. Ray's own misses resumed trials."""
        return self.active_trials < self.options.max_concurrent

    def add_trial(self, trial: TrialInfo) -> None:
        self.trials[trial.trial_id] = trial
        self.status_counts[trial.status] += 1

    def note_status(self, trial: TrialInfo, status: Status) -> None:
        self.status_counts[trial.status] -= 1
        self.status_counts[status] += 1
        trial.status = status

    def set_status(self, trial: TrialInfo, status: Status) -> None:
        self.note_status(trial, status)
        self.emit(SetStatus(trial.trial_id, status))

    def position(self, result: Result) -> tuple[int, float | None]:
        """The result's iteration, and its `time_attr` if that is a number."""
        return int(result["training_iteration"]), as_number(result.get(self.settings["time_attr"]))

    def ensure_save(self, trial_id: str, result: Result, stopping: bool) -> None:
        self.save_follows = True
        if not self.trials[trial_id].ray_saves_after(result, stopping):
            self.emit(SaveTrial(trial_id))

    def end_on_result(
        self, trial_id: str, result: Result, outcome: tuple[Outcome, str], must_save: bool = False
    ) -> None:
        """This result is the trial's last. If a checkpoint goes with it, a kill must not lose that."""
        saves = must_save or self.trials[trial_id].ray_saves_after(result, stopping=True)
        self.state.end(trial_id, *outcome, save_at=int(result["training_iteration"]) if saves else 0)
