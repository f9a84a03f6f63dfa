"""The events that a journal holds. Their `kind` and field names are stored, so those never change.

"A new journal event" in docs/architecture.md says how to add one.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal

from tune_resume.check.verdict import CheckOutcome

Record = dict[str, Any]  # an event as one line of the journal holds it
Outcome = Literal["finished", "stopped", "failed", "quarantined"]

EVENT_TYPES: dict[str, type["JournalEvent"]] = {}


@dataclass
class JournalEvent:
    kind: ClassVar[str]
    at: float | None = field(default=None, kw_only=True)  # seconds since the epoch, once it is written

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind:
            cls.kind, EVENT_TYPES[kind] = kind, cls

    def to_record(self) -> Record:
        # An optional field that is None is left out. A required one is written as null.
        unset = {f.name for f in fields(self) if f.default is None and getattr(self, f.name) is None}
        return {"kind": self.kind, **{name: v for name, v in vars(self).items() if name not in unset}}


def events_in(records: Iterable[Record]) -> list[JournalEvent]:
    """For records from `read_journal`. Raises `TypeError` or `KeyError` if a record lacks a field."""
    events = []
    for record in records:
        event_type = EVENT_TYPES[record["kind"]]
        events.append(event_type(**{name: v for name, v in record.items() if name not in ("n", "kind")}))
    return events


@dataclass
class Started(JournalEvent, kind="started"):
    settings: dict[str, Any]
    num_samples: int | None = None  # how many trials the search is to have; None if it has no end


@dataclass
class Resumed(JournalEvent, kind="resumed"):
    """A new driver has taken the search up."""

    num_samples: int | None = None


@dataclass
class Extended(JournalEvent, kind="extended"):
    """`max_t` was raised. Every bracket gains rungs, and its finalists go on."""

    max_t: int


@dataclass
class Closed(JournalEvent, kind="closed"):
    """The last event of a driver that was not killed."""

    reason: Literal["finished", "out_of_time", "interrupted"]


@dataclass
class Checked(JournalEvent, kind="checked"):
    """The verdict of the search's resume check."""

    outcome: CheckOutcome
    message: str
    noise: float


@dataclass
class BracketClosed(JournalEvent, kind="sealed"):
    """The bracket takes no more trials, though it is not full."""

    bracket: int


@dataclass
class TrialEvent(JournalEvent):
    trial: str


@dataclass
class Admitted(TrialEvent, kind="admitted"):
    tag: str
    folder: str
    bracket: int | None = None


@dataclass
class Running(TrialEvent, kind="running"):
    """The trial has got a worker. Nothing is decided by this; it is for those who watch the search."""


@dataclass
class Requeued(TrialEvent, kind="requeued"):
    """The trial has lost its worker to a failure, and waits for another."""


@dataclass
class RungReached(TrialEvent, kind="result"):
    rung: int
    score: float | None
    time: float
    iteration: int


@dataclass
class RungDecision(TrialEvent):
    rung: int
    rank: int  # from 1, among the results known by then


@dataclass
class Promoted(RungDecision, kind="promoted"):
    pass


@dataclass
class Dropped(RungDecision, kind="dropped"):
    pass


@dataclass
class Saved(TrialEvent, kind="saved"):
    checkpoint: str | None  # None for a function that has reported none
    iteration: int


@dataclass
class Paused(TrialEvent, kind="paused"):
    iteration: int


@dataclass
class Restarted(TrialEvent, kind="restart"):
    """The trial reported an iteration that it had already passed."""

    iteration: int
    highest: float
    message: str


@dataclass
class Recovered(TrialEvent, kind="recovered"):
    """Something went wrong, such as a dead worker or a damaged checkpoint, and the trial continues."""

    message: str


@dataclass
class ReplayDiffered(TrialEvent, kind="replay_differed"):
    """A step ran again after a crash, and gave other numbers."""

    message: str


@dataclass
class Exploited(TrialEvent, kind="lineage"):
    """The trial continues from another trial's checkpoint, as in PBT."""

    iteration: int
    source: str


@dataclass
class Ended(TrialEvent, kind="ended"):
    outcome: Outcome
    reason: str
    save_at: int = 0  # if above 0, the iteration of a last checkpoint that the trial has yet to save


@dataclass
class Revived(TrialEvent, kind="revived"):
    """A failed trial is resumed."""


@dataclass
class Replaced(TrialEvent, kind="replaced"):
    """A failed trial is restarted under a new id."""

    old: str
    tag: str
    folder: str
