"""The page's timeline: when each trial was training, and what else happened to it."""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from itertools import pairwise
from typing import Any, NamedTuple

from tune_resume.audit.checks.context import Context
from tune_resume.audit.read.experiment import Experiment
from tune_resume.audit.read.journal import ReplayedJournal
from tune_resume.audit.read.logs import Log
from tune_resume.audit.read.trial import Trial
from tune_resume.search.hyperband.state import HyperBandState
from tune_resume.search.journal_events import (
    Dropped,
    Ended,
    Exploited,
    Extended,
    Paused,
    Recovered,
    Replaced,
    Restarted,
    Revived,
    RungReached,
    TrialEvent,
)

RAY_DATE_FORMAT = "%Y-%m-%d_%H-%M-%S"


class Mark(NamedTuple):
    time: float
    kind: str  # a key of MARKS in page.js
    text: str


def timelines(experiment: Experiment) -> dict[Trial, dict[str, Any]]:
    """For each trial, the periods in which it was training (`runs`) and the marks to draw (`events`)."""
    journal_marks: dict[str | None, list[Mark]] = defaultdict(list)
    for event in experiment.journal.events:
        if isinstance(event, TrialEvent) and (mark := _mark_for_event(event)):
            journal_marks[event.trial].append(mark)
    for trial_id, mark in _marks_for_raised_max_t(experiment.journal):
        bisect.insort(journal_marks[trial_id], mark, key=lambda each: each.time)
    context = Context(experiment)
    by_trial = {}
    for trial in experiment.trials:
        if trial.in_journal:
            marks = journal_marks[trial.trial_id]
        else:
            marks = [*_marks_from_log(trial, context), *_marks_from_failures(trial)]
        by_trial[trial] = {
            "runs": list(_training_periods(trial.log)),
            "events": [mark for mark in marks if math.isfinite(mark.time)],
        }
    return by_trial


def _training_periods(log: Log) -> Iterator[tuple[float, float]]:
    if not log.times:
        return
    boundaries = [0, *(discontinuity.index for discontinuity in log.discontinuities), len(log.times)]
    for start, end in pairwise(boundaries):
        first, last = log.times[start], log.times[end - 1]
        if math.isfinite(first) and math.isfinite(last):
            yield first, last


def _mark_for_event(event: TrialEvent) -> Mark | None:
    if event.at is None:
        return None
    match event:
        case Paused():
            return Mark(event.at, "pause", f"Paused at iteration {event.iteration}")
        case Restarted():
            return Mark(event.at, "restart", event.message)
        case Recovered():
            return Mark(event.at, "recovery", event.message)
        case Revived() | Replaced():
            return Mark(event.at, "recovery", "Run again after it had failed")
        case Exploited():
            return Mark(event.at, "exploit", f"Copied the checkpoint {event.source}")
        case Ended(outcome="failed" | "quarantined"):
            return Mark(event.at, "failure", f"{event.outcome.capitalize()}: {event.reason}")
    return None


def _marks_for_raised_max_t(journal: ReplayedJournal) -> Iterator[tuple[str, Mark]]:
    """The event is about the whole search. It is marked on the trials that had reached the former end."""
    if not isinstance(journal.search, HyperBandState):
        return
    max_t = journal.search.settings.max_t
    reached: dict[str, float] = {}
    for event in journal.events:
        match event:
            case RungReached():
                reached[event.trial] = event.time
            case Dropped():
                reached.pop(event.trial, None)
            case Extended() if event.at is not None:
                mark = Mark(event.at, "extended", f"max_t was raised from {max_t} to {event.max_t}")
                yield from ((trial_id, mark) for trial_id, time in reached.items() if time >= max_t)
                max_t = event.max_t


def _marks_from_log(trial: Trial, context: Context) -> Iterator[Mark]:
    log = trial.log
    for discontinuity in log.discontinuities:
        before, after = log.iterations_around(discontinuity)
        stopped_at, resumed_at = log.times[discontinuity.index - 1], log.times[discontinuity.index]
        if context.is_exploit(trial, discontinuity):
            yield Mark(resumed_at, "exploit", f"Copied another trial's checkpoint after iteration {before}")
        elif after > before:
            yield Mark(stopped_at, "pause", f"Paused at iteration {before}")
        else:
            kind = "restart" if after <= 1 else "recovery"
            yield Mark(resumed_at, kind, f"Went back from iteration {before} to {after}")


def _marks_from_failures(trial: Trial) -> Iterator[Mark]:
    """error.txt has dates with no time zone. The last result has both a date and a timestamp to go by."""
    log = trial.log
    if not log.times:
        return
    for failure in trial.failures:
        try:
            failed_at = datetime.strptime(failure.date, RAY_DATE_FORMAT)
            logged_at = datetime.strptime(str(log.last_result.get("date")), RAY_DATE_FORMAT)
        except ValueError:
            continue
        yield Mark(log.times[-1] + (failed_at - logged_at).total_seconds(), "failure", failure.summary)
