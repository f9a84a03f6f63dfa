"""Run every check on a folder, and rank the trials whose results can be trusted."""

import math
from dataclasses import dataclass, field
from itertools import groupby

from tune_resume.audit.checks.causes import Cause, Effect, Finding, unreadable_problem
from tune_resume.audit.checks.context import Context
from tune_resume.audit.checks.driver import check_driver
from tune_resume.audit.checks.trial import check_trial
from tune_resume.audit.read.checkpoints import USABLE, CheckpointInfo, Condition
from tune_resume.audit.read.discover import discover
from tune_resume.audit.read.experiment import Experiment, Options, read_experiment
from tune_resume.audit.read.files import join_path
from tune_resume.audit.read.logs import look_up, to_float
from tune_resume.audit.read.trial import Trial
from tune_resume.storage.path import StoragePath, without_retries

_POSITION = {cause: position for position, cause in enumerate(Cause)}


@dataclass(frozen=True)
class BestTrial:
    """The field names are keys of `--json`."""

    trial_id: str | None
    path: str
    score: float | None
    iteration: int | None
    checkpoint: str | None
    checkpoint_iteration: int | None
    verified: bool


@dataclass
class Report:
    root: StoragePath
    options: Options
    experiments: list[Experiment]
    findings: list[Finding] = field(default_factory=list)  # worst first
    worst_cause: dict[Trial, Cause] = field(default_factory=dict)
    distrusted: set[Trial] = field(default_factory=set)

    @property
    def has_errors(self) -> bool:
        return self.count("error") > 0

    def count(self, severity: str) -> int:
        return sum(finding.cause.severity == severity for finding in self.findings)

    def by_cause(self) -> list[tuple[Cause, list[Finding]]]:
        groups = groupby(self.findings, lambda finding: finding.cause)
        return [(cause, list(findings)) for cause, findings in groups]

    def ranking(self, experiment: Experiment) -> list[Trial]:
        """The trusted trials, best first by their last score. Empty if the metric or mode is unknown."""
        if not (experiment.metric and experiment.mode):
            return []
        scores = {}
        for trial in experiment.trials:
            score = last_score(trial)
            if score is not None and trial not in self.distrusted:
                scores[trial] = score
        return sorted(scores, key=lambda trial: scores[trial], reverse=experiment.mode == "max")

    def best(self, experiment: Experiment) -> BestTrial | None:
        ranking = self.ranking(experiment)
        if not ranking:
            return None
        trial = ranking[0]
        score, iteration = _last_score_and_iteration(trial)
        owner, checkpoint = _final_checkpoint(experiment, trial)
        is_intact = checkpoint is not None and checkpoint.condition is Condition.INTACT
        return BestTrial(
            trial_id=trial.trial_id,
            path=trial.relative_path,
            score=score,
            iteration=iteration,
            checkpoint=join_path(owner.relative_path, checkpoint.name) if checkpoint else None,
            checkpoint_iteration=checkpoint.iteration if checkpoint else None,
            verified=is_intact and not self.options.quick,
        )


def _final_checkpoint(experiment: Experiment, trial: Trial) -> tuple[Trial, CheckpointInfo | None]:
    """The trial's newest usable checkpoint, and the trial whose folder it is in."""
    # A stock trial that ends soon after a PBT exploit has saved nothing since. With this package it has.
    if trial.status == "TERMINATED" and not trial.identity:
        for owner, checkpoint in experiment.borrowed_checkpoints([trial]):
            if checkpoint.condition in USABLE:
                return owner, checkpoint
    return trial, trial.newest_usable_checkpoint


def last_score(trial: Trial) -> float | None:
    score, _ = _last_score_and_iteration(trial)
    return score


def _last_score_and_iteration(trial: Trial) -> tuple[float | None, int | None]:
    """The last finite score. It need not be in the last result: a metric may be reported only at times."""
    log, in_snapshot = trial.log, trial.in_snapshot
    log_is_behind = log.last_iteration is not None and trial.snapshot_iteration > log.last_iteration
    if log_is_behind and in_snapshot and in_snapshot.status == "TERMINATED":
        score = to_float(look_up(in_snapshot.last_result, log.metric or ""))
        if math.isfinite(score):
            return score, trial.snapshot_iteration
    for index in reversed(range(len(log.scores))):
        if math.isfinite(log.scores[index]):
            return log.scores[index], log.iterations[index]
    return None, None


@without_retries()
def run_audit(address: str, options: Options) -> Report:
    """Only reads. Raises `CommandError` if there is nothing to audit at the address."""
    discovery = discover(address)
    experiments = [read_experiment(directory, discovery, options) for directory in discovery.experiment_dirs]
    report = Report(discovery.root, options, experiments)
    for link in discovery.bad_links:
        path = discovery.relative_path(link)
        report.findings.append(Finding(Cause.BAD_LINK, None, path, message=path))
    for folder, error in discovery.unreadable:
        problem = unreadable_problem(discovery.relative_path(folder), error)
        report.findings.append(Finding(problem.cause, None, problem.name, problem.message))
    for experiment in experiments:
        _check_experiment(report, experiment)
    report.findings.sort(key=lambda finding: _POSITION[finding.cause])
    return report


def _check_experiment(report: Report, experiment: Experiment) -> None:
    for problem in check_driver(experiment):
        path = join_path(experiment.relative_path, problem.name)
        report.findings.append(Finding(problem.cause, None, path, problem.message))
    context = Context(experiment)
    for trial in experiment.trials:
        causes = []
        for problem in check_trial(trial, context):
            path = join_path(trial.relative_path, problem.name)
            report.findings.append(Finding(problem.cause, trial.trial_id, path, problem.message))
            causes.append(problem.cause)
            if Effect.DISTRUSTS_TRIAL in problem.cause.effects:
                report.distrusted.add(trial)
        if causes:
            report.worst_cause[trial] = min(causes, key=lambda cause: _POSITION[cause])
