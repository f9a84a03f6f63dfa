"""What the facts say about each trial, whatever the scheduler. `HyperBandState` adds the brackets."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from tune_resume.search.journal import Fact


class Action(Enum):
    RUN = "run"
    WAIT = "wait"
    STOP = "stop"


@dataclass
class TrialRecord:
    tag: str  # Ray's experiment_tag, which a restarted trial keeps
    folder: str
    outcome: str | None = None  # "finished", "stopped", "failed" or "quarantined"
    reason: str = ""
    saved: dict[str, int] = field(default_factory=dict)  # checkpoint name -> iteration, oldest first
    saved_iteration: int = 0  # of the last save, even one that left no checkpoint
    save_at: int = 0  # it has ended, but runs on until it has a checkpoint of this iteration
    judged_iteration: int = -1  # of its last result at a rung
    recoveries: list[str] = field(default_factory=list)


class SearchState:
    """State changes only in `apply`, so replaying the journal rebuilds it exactly."""

    def __init__(self, facts: Iterable[Fact] = (), write: Callable[[Fact], None] = lambda fact: None) -> None:
        self.trials: dict[str, TrialRecord] = {}
        self.unfinished: set[str] = set()
        self.changed: dict[str, None] = {}  # trials with news, oldest first; the reader empties it
        self._write = write
        for fact in facts:
            self.apply(fact)

    def record(self, kind: str, **fields: Any) -> None:
        fact = {"kind": kind, **fields}
        self.apply(fact)
        self._write(fact)

    def apply(self, fact: Fact) -> None:
        trial = fact.get("trial", "")
        match fact["kind"]:
            case "admitted" | "replaced":
                self.trials[trial] = TrialRecord(fact["tag"], fact["folder"])
                self.unfinished.add(trial)
            case "ended":
                self.trials[trial].outcome, self.trials[trial].reason = fact["outcome"], fact["reason"]
                self.trials[trial].save_at = fact.get("save_at", 0)
                self.unfinished.discard(trial)
            case "revived":
                self.trials[trial].outcome, self.trials[trial].reason = None, ""
                self.unfinished.add(trial)
            case "result":
                self.trials[trial].judged_iteration = fact["iteration"]
            case "saved":
                self.trials[trial].saved_iteration = fact["iteration"]
                if fact["checkpoint"]:
                    self.trials[trial].saved[fact["checkpoint"]] = fact["iteration"]
            case "restart" | "recovered":
                self.trials[trial].recoveries.append(fact["message"])
        if trial:
            self.changed[trial] = None

    def admit(self, trial: str, tag: str, folder: str) -> None:
        self.record("admitted", trial=trial, tag=tag, folder=folder)

    def end(self, trial: str, outcome: str, reason: str = "", save_at: int = 0) -> None:
        if trial in self.unfinished:
            self.record("ended", trial=trial, outcome=outcome, reason=reason, save_at=save_at)

    def action(self, trial: str) -> Action:
        record = self.trials[trial]
        return (
            Action.RUN if trial in self.unfinished or record.saved_iteration < record.save_at else Action.STOP
        )
