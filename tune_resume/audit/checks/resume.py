"""Report what the search found when it checked its own resume, and which trials that affects."""

from collections.abc import Iterator

from tune_resume.audit.checks.causes import Cause, Problem
from tune_resume.audit.checks.context import Context
from tune_resume.audit.read.experiment import Experiment
from tune_resume.audit.read.trial import Trial
from tune_resume.storage.layout import JOURNAL


def check_verdict(experiment: Experiment) -> Iterator[Problem]:
    verdict = experiment.journal.search.verdict
    if verdict and verdict.outcome == "differs":
        on_one_line = verdict.message.replace(":\n  ", ": ").replace("\n  ", "; ").replace("\n", ". ")
        yield Problem(Cause.RESUME_LOSES_STATE, JOURNAL, on_one_line)
    elif verdict and verdict.outcome == "unverified":
        yield Problem(Cause.RESUME_NOT_VERIFIED, JOURNAL, verdict.message)


def check_resumed_trial(trial: Trial, context: Context) -> Iterator[Problem]:
    record, verdict = trial.in_journal, context.experiment.journal.search.verdict
    if record is None:
        return
    for message in record.differing_replays:
        yield Problem(Cause.RESUMED_TRIAL_DIFFERS, "", message)
    was_resumed = record.interrupted_at is not None and trial.iteration_reached > record.interrupted_at
    if was_resumed and verdict and verdict.outcome == "differs":
        message = f"It was resumed from iteration {record.interrupted_at}, and a resume loses state"
        yield Problem(Cause.RESUMED_TRIAL_DIFFERS, "", message)
