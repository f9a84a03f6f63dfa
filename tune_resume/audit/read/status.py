"""Where a search stands, from its journal, its lease and the ends of some logs. No checkpoint is opened."""

from dataclasses import dataclass
from typing import Literal

from tune_resume.audit.read.discover import map_reads, open_folder
from tune_resume.audit.read.files import CommandError
from tune_resume.audit.read.journal import ReplayedJournal, replay_journal
from tune_resume.audit.read.latest import Latest, read_latest
from tune_resume.audit.read.logs import ITERATION
from tune_resume.audit.read.rungs import (
    BracketProgress,
    bracket_progress,
    count_trials_to_come,
    steps_in_later_brackets,
)
from tune_resume.experiment.lease import live_driver
from tune_resume.experiment.ray_files import RESULTS
from tune_resume.search.hyperband.state import HyperBandState
from tune_resume.search.journal_events import Closed, Replaced, Started
from tune_resume.search.state import Action, TrialRecord
from tune_resume.search.trials import Status
from tune_resume.storage.layout import JOURNAL, LEASE
from tune_resume.storage.path import StoragePath, stays_inside, without_retries

SearchPhase = Literal["running", "interrupted", "out_of_time", "finished"]


@dataclass(frozen=True, slots=True)
class TrialStatus:
    """The field names are keys of `status --json`."""

    trial_id: str
    path: str
    status: str  # one of Ray's
    outcome: str | None
    iteration: int
    score: float | None


@dataclass(frozen=True)
class SearchStatus:
    folder: StoragePath
    journal: ReplayedJournal
    driver: str | None  # describes the process that is running it now
    state: SearchPhase
    trials: list[TrialStatus]
    brackets: list[BracketProgress]
    steps_left: float | None  # None if the scheduler has no brackets

    @property
    def scheduler(self) -> str:
        started = self.journal.events[0]
        assert isinstance(started, Started)  # or the journal would count as damaged
        name, inner = started.settings.get("scheduler"), started.settings.get("inner")
        return f"{name}({inner})" if inner else str(name)

    @property
    def leader(self) -> TrialStatus | None:
        """The best by its last score, as Ray picks `best_trial`, among those that have not failed."""
        if self.journal.mode is None:
            return None
        scores = {
            trial: trial.score
            for trial in self.trials
            if trial.score is not None and trial.outcome not in ("failed", "quarantined")
        }
        best_of = max if self.journal.mode == "max" else min
        return best_of(scores, key=lambda trial: scores[trial], default=None)


@without_retries()
def read_status(address: str) -> SearchStatus:
    """Only reads. Raises `CommandError` if there is no journal at the address."""
    folder, _ = open_folder(address)
    driver = live_driver(folder)  # first, or a search that ends meanwhile would look interrupted
    journal = _read_journal(folder, address)
    replaced = {event.old for event in journal.events if isinstance(event, Replaced)}
    records = {trial: record for trial, record in journal.search.trials.items() if trial not in replaced}
    read = map_reads(folder, lambda trial: _latest(folder, journal, trial), records)
    latest = dict(zip(records, read, strict=True))
    trials = [_trial_status(trial, records[trial], latest[trial], bool(driver)) for trial in records]

    state = "running" if driver else _state_without_driver(folder, journal)
    brackets, steps_left = [], None
    if isinstance(journal.search, HyperBandState):
        times = {trial: progress.time for trial, progress in latest.items()}
        to_come = 0 if state == "finished" else count_trials_to_come(journal.search)
        brackets = bracket_progress(journal.search, to_come, times)
        steps_left = sum(bracket.steps_left for bracket in brackets)
        steps_left += steps_in_later_brackets(journal.search, to_come or 0)
    return SearchStatus(folder, journal, driver, state, trials, brackets, steps_left)


def _read_journal(folder: StoragePath, address: str) -> ReplayedJournal:
    journal = replay_journal(folder)
    if journal.events:
        return journal
    if journal.damage:
        raise CommandError(
            f"The journal of {address} cannot be read: {journal.damage}. `python -m tune_resume audit` "
            "shows the trials from their logs."
        )
    raise CommandError(
        f"{address} holds no journal ({JOURNAL}). Give the folder of one search that SafeBOHB, "
        "SafeHyperBand or SafeScheduler has started, such as ~/ray_results/NAME. For any other folder, "
        "use `python -m tune_resume audit`."
    )


def _state_without_driver(folder: StoragePath, journal: ReplayedJournal) -> SearchPhase:
    last, search = journal.events[-1], journal.search
    if isinstance(last, Closed) and last.reason != "finished":
        return "out_of_time" if last.reason == "out_of_time" else "interrupted"
    # A driver of format 1 wrote no last event, but it removed its lease unless it was killed.
    was_killed = not isinstance(last, Closed) and (folder / LEASE).exists()
    has_work = any(search.action(trial) is not Action.STOP for trial in search.trials)  # as after fail_fast
    return "interrupted" if was_killed or has_work else "finished"


def _latest(folder: StoragePath, journal: ReplayedJournal, trial: str) -> Latest:
    """The journal has results only at rungs, so any later one comes from the trial's log."""
    search, at_rung, time_attr = journal.search, Latest(), ITERATION
    if isinstance(search, HyperBandState):
        entry, time_attr = search.entries[trial], search.settings.time_attr
        if search.trials[trial].ranked_iteration >= 0:  # else any scores are of the trial that it replaced
            score = entry.scores[-1]
            at_rung = Latest(score.iteration, score.time, score.value)
        if entry.at_rung and not entry.is_finalist:
            return at_rung
    name = search.trials[trial].folder
    if not stays_inside(name):
        return at_rung
    logged = read_latest(folder / f"{name}/{RESULTS}", journal.metric, time_attr)
    return logged if logged and logged.iteration >= at_rung.iteration else at_rung


def _trial_status(trial: str, record: TrialRecord, latest: Latest, has_driver: bool) -> TrialStatus:
    status = record.status or Status.PENDING
    if record.outcome:
        status = Status.ERROR if record.outcome == "failed" else Status.TERMINATED
    elif not has_driver and (status is Status.RUNNING or latest.iteration):
        status = Status.PAUSED
    return TrialStatus(trial, record.folder, status.value, record.outcome, latest.iteration, latest.score)
