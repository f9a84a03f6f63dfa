"""What the coordinator is told: things that happened in Ray Tune, and the answers to its commands."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from tune_resume.check.verdict import Verdict
from tune_resume.search.journal import JournalContents
from tune_resume.search.saved_state import Exploit, SavedScheduler, SavedSearcher
from tune_resume.search.trials import Decision, Result, Status, TrialInfo


class TuneEvent:
    pass


# When a driver starts


@dataclass
class DriverStarted(TuneEvent):
    """Ray has loaded no snapshot, and is about to begin a new search."""

    journal: JournalContents
    has_snapshot: bool = False  # the folder holds one all the same
    asked_to_resume: bool = False
    may_start_new: bool = True  # false for resume=True, as against resume="AUTO"
    num_samples: int | None = None


@dataclass
class DriverResumed(TuneEvent):
    """Ray has loaded its snapshot, which may be far behind the journal."""

    journal: JournalContents
    trials: list[TrialInfo]
    retries_errored: bool = False
    skips_unfinished: bool = False
    failed_fast: bool = False  # `fail_fast` ended the last driver
    stop: dict[str, Any] = field(default_factory=dict)  # today's `stop=`


@dataclass
class SearcherLoaded(TuneEvent):
    """Answers `LoadSearcher`."""

    saved: SavedSearcher | None
    can_reopen: bool = False  # it can learn from a trial that it was told had failed
    num_samples: int | None = None


@dataclass
class TrialLog:
    rows: list[Result]  # of result.json, repeats included
    config: dict[str, Any]
    last_result: Result
    known_checkpoints: dict[str, int]  # to Ray's snapshot; name -> iteration
    stored_names: list[str]  # all that the trial's folder holds


@dataclass
class LogsRead(TuneEvent):
    """Answers `ReadLogs`."""

    logs: dict[str, TrialLog]
    scheduler: SavedScheduler | None = None


# About one trial


@dataclass
class TrialAdded(TuneEvent):
    trial: TrialInfo
    stored_form: object  # from which a later driver can make the trial again


@dataclass
class TrialStarted(TuneEvent):
    trial_id: str
    note: str | None = None  # why it does not start from the checkpoint that Ray named


@dataclass
class StatusChanged(TuneEvent):
    trial_id: str
    status: Status
    last_result: Result


@dataclass
class ResultReceived(TuneEvent):
    """Ray waits for a `Decide`."""

    trial_id: str
    result: Result
    checkpoint: str | None = None  # the path of the one that Ray would restore


@dataclass
class SchedulerDecided(TuneEvent):
    """Answers `AskScheduler`."""

    trial_id: str
    result: Result
    decision: Decision
    exploits: dict[str, Exploit]  # new ones, by trial


@dataclass
class PopulationPerturbed(TuneEvent):
    """Answers `AskSchedulerForTrial`, once all of synchronous PBT's trials are paused for that."""

    exploits: dict[str, Exploit]  # by trial


@dataclass
class FinalResultReceived(TuneEvent):
    """The result met `stop=` or is `done`, so Ray stops the trial without asking."""

    trial_id: str
    result: Result


@dataclass
class ResultLogged(TuneEvent):
    """Ray's loggers have written the result. Ray acts on the decision next."""

    trial_id: str
    final_result: Result | None = None  # set if a scheduler has stopped the trial itself, on this result


@dataclass
class CheckpointSaved(TuneEvent):
    trial_id: str
    name: str | None  # None when a save ends, since a function may have had no checkpoint to give
    iteration: int


@dataclass
class TrialFailed(TuneEvent):
    trial_id: str
    description: str
    worker_died: bool
    fails_fast: bool = False  # `fail_fast` is set


@dataclass
class TrialRetried(TuneEvent):
    trial_id: str


# About the whole search


@dataclass
class Tick(TuneEvent):
    """Ray is between two events, so statuses may be changed."""

    now: float  # monotonic seconds
    searcher_finished: bool
    halted: bool = False  # by `fail_fast` or a stopper
    failed_fast: bool = False
    in_setup: Collection[str] = ()  # the trials whose worker is starting
    workers: int | None = None  # how many trials should have a worker, or be waiting for one


@dataclass
class TrialWanted(TuneEvent):
    """Ray asks which paused trial to start."""


@dataclass
class SuggestionWanted(TuneEvent):
    """Ray asks for a new trial."""


@dataclass
class NoSuggestion(TuneEvent):
    """Answers `AskSearcher`. A suggestion comes as `TrialAdded`."""

    now: float
    searcher_finished: bool = False


@dataclass
class SnapshotStored(TuneEvent):
    pass


@dataclass
class Preempted(TuneEvent):
    """The driver got SIGTERM."""


@dataclass
class CheckEnded(TuneEvent):
    verdict: Verdict | None  # None if SIGTERM or Ctrl-C cut the wait for it short


@dataclass
class SearchEnding(TuneEvent):
    """This driver is about to return or exit."""

    is_complete: bool  # false after Ctrl-C, an error or a pause


@dataclass
class StepEnded(TuneEvent):
    """One turn of Ray's loop is over, so the search can be ended cleanly."""

    grace_expired: bool = False  # after SIGTERM
