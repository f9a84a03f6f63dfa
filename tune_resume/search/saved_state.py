"""What is saved beside the searcher and beside a wrapped scheduler, which no journal can rebuild."""

from dataclasses import dataclass, field
from typing import Any

from tune_resume.search.restarts import TrialProgress
from tune_resume.search.trials import Decision, TrialInfo


@dataclass(frozen=True)
class OpenTrial:
    """A trial that the searcher has suggested, and has not been told the end of."""

    searcher_id: str  # the id that the searcher gave it; a restarted trial has another
    last_reported: int = -1  # the highest iteration that the searcher has been told


@dataclass
class SavedSearcher:
    open_trials: dict[str, OpenTrial]
    new_trials: list[TrialInfo]  # those that were newer than the snapshot when it was saved
    settings: dict[str, Any] | None = None  # the journal's, in case that is lost


@dataclass
class Exploit:
    """A trial was pointed at another trial's checkpoint, as in PBT."""

    iteration: int
    source: str  # the checkpoint, relative to the experiment
    saves_before: int = 0  # how many checkpoints the trial had saved by then


@dataclass
class SavedScheduler:
    """What is saved beside the scheduler inside a `SafeScheduler`."""

    progress: dict[str, TrialProgress] = field(default_factory=dict)  # of the trials that it knows
    decisions: dict[str, Decision] = field(default_factory=dict)  # each PAUSE or STOP that still holds
    exploits: dict[str, Exploit] = field(default_factory=dict)  # each trial's last
