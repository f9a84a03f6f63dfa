"""What the journal's events say about each trial, under any scheduler. `HyperBandState` adds brackets."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum

from tune_resume.search.journal_events import (
    Admitted,
    Checked,
    Ended,
    Exploited,
    JournalEvent,
    Outcome,
    Paused,
    Recovered,
    Replaced,
    ReplayDiffered,
    Requeued,
    Restarted,
    Resumed,
    Revived,
    RungReached,
    Running,
    Saved,
    Started,
)
from tune_resume.search.trials import Status


class Action(Enum):
    RUN = "run"
    WAIT = "wait"
    STOP = "stop"


@dataclass
class TrialRecord:
    tag: str  # Ray's experiment_tag, which a restarted trial keeps
    folder: str
    outcome: Outcome | None = None
    reason: str = ""
    status: Status | None = None  # the last on record before it ended; None until it first has a worker
    saved: dict[str, int] = field(default_factory=dict)  # checkpoint name -> iteration, oldest first
    saved_iteration: int = 0  # of the last save, even one that left no checkpoint
    save_at: int = 0  # it has ended, but runs on until it has a checkpoint of this iteration
    ranked_iteration: int = -1  # of its last result at a rung
    recoveries: list[str] = field(default_factory=list)
    differing_replays: list[str] = field(default_factory=list)
    # The earliest checkpoint's iteration from which it can only have gone on by a restore.
    interrupted_at: int | None = None

    def note_interruption(self, iteration: int) -> None:
        if iteration > 0:
            self.interrupted_at = min(iteration, self.interrupted_at or iteration)


class SearchState:
    """It changes only in `apply`, so replaying the journal rebuilds it exactly."""

    def __init__(self) -> None:
        self.trials: dict[str, TrialRecord] = {}
        self.unfinished: set[str] = set()
        self.verdict: Checked | None = None
        self.num_samples: int | None = None  # None if the search has no end, or the journal does not say
        self.on_record: Callable[[JournalEvent], None] = lambda event: None

    def replay(self, events: Iterable[JournalEvent]) -> None:
        for event in events:
            self.apply(event)

    def record(self, event: JournalEvent) -> None:
        """Apply a new event, and pass it on to be written."""
        self.apply(event)
        self.on_record(event)

    def apply(self, event: JournalEvent) -> None:
        match event:
            case Admitted() | Replaced():
                self.trials[event.trial] = TrialRecord(event.tag, event.folder)
                self.unfinished.add(event.trial)
            case Ended():
                record = self.trials[event.trial]
                record.outcome, record.reason, record.save_at = event.outcome, event.reason, event.save_at
                self.unfinished.discard(event.trial)
            case Revived():
                self._revive(event.trial)
            case RungReached():
                self.trials[event.trial].ranked_iteration = event.iteration
            case Saved():
                record = self.trials[event.trial]
                record.saved_iteration = event.iteration
                if event.checkpoint:
                    record.saved[event.checkpoint] = event.iteration
            case Restarted():
                self.trials[event.trial].recoveries.append(event.message)
                self.trials[event.trial].note_interruption(event.iteration - 1)
            case Recovered():
                record = self.trials[event.trial]
                record.recoveries.append(event.message)
                record.note_interruption(record.saved_iteration)
            case Running():
                self.trials[event.trial].status = Status.RUNNING
            case Requeued():
                self.trials[event.trial].status = Status.PENDING
            case Paused():
                self.trials[event.trial].status = Status.PAUSED
                self.trials[event.trial].note_interruption(event.iteration)
            case Exploited():
                self.trials[event.trial].note_interruption(event.iteration)
            case Started():
                self.num_samples = event.num_samples
            case Resumed():
                self.num_samples = event.num_samples
                for trial in self.unfinished:
                    record = self.trials[trial]
                    record.note_interruption(record.saved_iteration)
                    if record.status is Status.RUNNING:
                        record.status = Status.PAUSED
            case ReplayDiffered():
                self.trials[event.trial].differing_replays.append(event.message)
            case Checked():
                self.verdict = event

    def _revive(self, trial: str) -> None:
        record = self.trials[trial]
        record.outcome, record.reason, record.status = None, "", Status.PENDING
        self.unfinished.add(trial)

    def admit(self, trial: str, tag: str, folder: str) -> None:
        self.record(Admitted(trial, tag, folder))

    def end(self, trial: str, outcome: Outcome, reason: str = "", save_at: int = 0) -> None:
        """Does nothing if the trial has ended already."""
        if trial in self.unfinished:
            self.record(Ended(trial, outcome, reason, save_at))

    def action(self, trial: str) -> Action:
        """What the trial should be doing now."""
        record = self.trials[trial]
        if trial in self.unfinished or record.saved_iteration < record.save_at:
            return Action.RUN
        return Action.STOP
