"""What the coordinator asks for. Commands are carried out in order, and a driver may die between any two."""

from dataclasses import dataclass
from typing import Any

from tune_resume.errors import TuneResumeError
from tune_resume.search.journal_events import JournalEvent, Record
from tune_resume.search.saved_state import OpenTrial, SavedScheduler
from tune_resume.search.trials import Decision, Result, Status


class Command:
    pass


# To Ray's controller


@dataclass
class Decide(Command):
    """The answer to a result."""

    decision: Decision


@dataclass
class StartTrial(Command):
    """The answer to `TrialWanted`."""

    trial_id: str


@dataclass
class RetryUncounted(Command):
    """The answer to `TrialFailed`, if the failure is not to count against `max_failures`."""


@dataclass
class KillWorker(Command):
    """Leads to `TrialFailed`, in a later turn of Ray's loop."""

    trial_id: str


@dataclass
class SaveTrial(Command):
    """Ray holds back the decision on the current result until the save is done."""

    trial_id: str


@dataclass
class PauseWithoutSaving(Command):
    trial_id: str


@dataclass
class SetStatus(Command):
    """For a trial that has no worker."""

    trial_id: str
    status: Status


@dataclass
class StopTrial(Command):
    """For a trial that has no worker."""

    trial_id: str
    status: Status
    tell_callbacks: bool


@dataclass
class AddTrial(Command):
    """Give Ray a trial that its snapshot lacks, from `SavedSearcher.new_trials`."""

    trial_id: str


@dataclass
class RegisterCheckpoints(Command):
    """Give Ray the checkpoints that were saved after its snapshot."""

    trial_id: str
    iterations: dict[str, int]  # by name, oldest first


@dataclass
class ForgetMissingCheckpoints(Command):
    trial_id: str


@dataclass
class RaiseStop(Command):
    """Where `stop=` ends a trial at a lower value of this result key, it now does so at this one."""

    key: str
    value: int
    takes_todays_stopper: bool  # a function or a `Stopper` cannot be raised, only replaced


@dataclass
class KeepIdleWorkers(Command):
    count: int


@dataclass
class Abort(Command):
    error: TuneResumeError


@dataclass
class Exit(Command):
    """After SIGTERM."""


@dataclass
class EndLoop(Command):
    """Make `tune.run` return, and leave the trials as they are."""


# To the searcher


@dataclass
class AskSearcher(Command):
    """The answer to `SuggestionWanted`."""

    ignore_its_cap: bool
    number: int = 0  # of trials so far


@dataclass
class TellSearcher(Command):
    searcher_id: str
    result: Result


@dataclass
class CompleteInSearcher(Command):
    searcher_id: str
    result: Result | None  # None for a trial that failed


@dataclass
class ReopenInSearcher(Command):
    trial_id: str


@dataclass
class FinishSearcher(Command):
    pass


# To the scheduler inside a `SafeScheduler`


@dataclass
class AddToScheduler(Command):
    trial_id: str


@dataclass
class AskScheduler(Command):
    trial_id: str
    result: Result
    open_trials: set[str]  # any of which it may point at another's checkpoint


@dataclass
class AskSchedulerForTrial(Command):
    """The answer to `TrialWanted`."""


@dataclass
class CompleteInScheduler(Command):
    trial_id: str
    result: Result | None  # None for a trial that failed


@dataclass
class RedoExploit(Command):
    """Give the trial the config of its last exploit again, since Ray's snapshot may be older."""

    trial_id: str
    with_checkpoint: bool


# To the resume check


@dataclass
class StartCheck(Command):
    """With this trial's trainable, config and resources."""

    trial_id: str


@dataclass
class PollCheck(Command):
    """Leads to `CheckEnded` if there is a verdict, or if the current run has taken longer than this."""

    limit_s: float


@dataclass
class WaitForCheck(Command):
    """Leads to `CheckEnded`."""

    limit_s: float


@dataclass
class StopCheck(Command):
    pass


# To storage


@dataclass
class CheckLease(Command):
    """Raises if another driver has taken the experiment over."""


@dataclass
class TakeSnapshot(Command):
    """Raises unless Ray's snapshot is stored."""


@dataclass
class SaveSearcher(Command):
    open_trials: dict[str, OpenTrial]
    new_trials: dict[str, object]  # the stored form of each trial that is newer than Ray's snapshot
    settings: dict[str, Any]


@dataclass
class LoadSearcher(Command):
    pass


@dataclass
class PublishLogs(Command):
    folder: str


@dataclass
class ReadLogs(Command):
    """Also loads the scheduler inside a `SafeScheduler`, whose state names trials."""

    trial_ids: list[str]


@dataclass
class SaveScheduler(Command):
    saved: SavedScheduler


@dataclass
class RemoveSavedState(Command):
    """Of the searcher and the scheduler of an earlier search in this folder."""


@dataclass
class ArchiveJournal(Command):
    name: str  # of the folder that it is renamed to


@dataclass
class OpenJournal(Command):
    """Cuts off whatever follows these records."""

    records: list[Record]


@dataclass
class WriteJournal(Command):
    events: list[JournalEvent]
