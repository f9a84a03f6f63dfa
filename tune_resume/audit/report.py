"""Audit a folder: its findings, worst first, and the best trial that they leave in good standing."""

import math
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any

from tune_resume.audit.causes import Cause, Finding
from tune_resume.audit.discover import discover
from tune_resume.audit.driver_checks import driver_findings
from tune_resume.audit.experiment import Experiment, Options, read_experiment
from tune_resume.audit.logs import look_up, number
from tune_resume.audit.saves import USABLE, State
from tune_resume.audit.trial import Trial
from tune_resume.audit.trial_checks import TrialChecks, unreadable
from tune_resume.storage.path import StoragePath, without_retries

FORMAT = 1
_ORDER = {cause: position for position, cause in enumerate(Cause)}
# After these, a trial's last score may not be what its configuration earns.
_TAINTING = {
    *(Cause.RESTARTED, Cause.FELL_BEHIND, Cause.CATCHING_UP, Cause.REPLAY_DIFFERS, Cause.NEW_ID),
    *(Cause.QUARANTINED, Cause.ERRORED, Cause.NAN),
}


@dataclass
class Report:
    root: StoragePath
    options: Options
    experiments: list[Experiment]
    findings: list[Finding]  # worst first
    worst: dict[Trial, Cause]
    distrusted: set[Trial]

    @property
    def exit_code(self) -> int:
        return int(self.count("error") > 0)

    def count(self, severity: str) -> int:
        return sum(finding.cause.severity == severity for finding in self.findings)

    def by_cause(self) -> list[tuple[Cause, list[Finding]]]:
        return [(cause, list(group)) for cause, group in groupby(self.findings, lambda found: found.cause)]

    def ranking(self, experiment: Experiment) -> list[Trial]:
        """The trusted trials by their last score, as Ray ranks them. Empty if there is no way to rank."""
        if not (experiment.metric and experiment.mode):
            return []
        scored = [t for t in experiment.trials if t not in self.distrusted and last_score(t) is not None]
        return sorted(scored, key=lambda trial: last_score(trial) or 0.0, reverse=experiment.mode == "max")

    def best(self, experiment: Experiment) -> dict[str, Any] | None:
        if not (ranking := self.ranking(experiment)):
            return None
        trial = ranking[0]
        # A stock trial that ends soon after an exploit has saved nothing since. One of ours saves at once.
        taken_over = [] if trial.identity or trial.status != "TERMINATED" else experiment.borrowed([trial])
        owner, save = next(
            (pair for pair in taken_over if pair[1].state in USABLE), (trial, trial.newest_usable)
        )
        score, iteration = _last_scored(trial)
        return {
            "trial_id": trial.trial_id,
            "path": trial.path,
            "score": score,
            "iteration": iteration,
            "checkpoint": posixpath.normpath(f"{owner.path}/{save.name}") if save else None,
            "checkpoint_iteration": save.iteration if save else None,
            "verified": bool(save and save.state is State.INTACT and not self.options.quick),
        }

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "experiments": [
                {"path": each.path, "metric": each.metric, "mode": each.mode, "best": self.best(each)}
                for each in self.experiments
            ],
            "trials": [
                {
                    "trial_id": trial.trial_id,
                    "path": trial.path,
                    "status": trial.status,
                    "last_iteration": trial.log.last_iteration,
                    "trusted": trial not in self.distrusted,
                }
                for experiment in self.experiments
                for trial in experiment.trials
            ],
            "findings": [
                {
                    "code": finding.cause.code,
                    "severity": finding.cause.severity,
                    "trial_id": finding.trial_id,
                    "path": finding.path,
                    "message": finding.message,
                    "fix": finding.cause.fix,
                }
                for finding in self.findings
            ],
        }


def last_score(trial: Trial) -> float | None:
    return _last_scored(trial)[0]


def _last_scored(trial: Trial) -> tuple[float | None, int | None]:
    """The last finite score and its iteration: a metric may be reported only now and then."""
    log, entry = trial.log, trial.entry
    scored: Iterable[tuple[float, int]] = zip(reversed(log.scores), reversed(log.iterations), strict=True)
    if entry and entry.status == "TERMINATED" and log.last and trial.reached > (log.last_iteration or 0):
        scored = chain([(number(look_up(entry.result, log.metric or "")), trial.reached)], scored)
    return next((pair for pair in scored if math.isfinite(pair[0])), (None, None))


@without_retries()
def audit(address: str, options: Options) -> Report:
    """Only reads. Raises `Refused` if there is nothing to audit at the address."""
    found = discover(address)
    experiments = [read_experiment(site, found, options) for site in found.sites]
    report = Report(found.root, options, experiments, [], {}, set())
    for link in found.links:
        report.findings.append(Finding(Cause.LINK, None, found.relative(link), found.relative(link)))
    for place, error in found.unreadable:
        cause, path, message = unreadable(found.relative(place), error)
        report.findings.append(Finding(cause, None, path, message))
    for experiment in experiments:
        report.findings += driver_findings(experiment)
        checks = TrialChecks(experiment)
        for trial in experiment.trials:
            if findings := list(checks.findings(trial)):
                report.findings += findings
                causes = {finding.cause for finding in findings}
                report.worst[trial] = min(causes, key=_ORDER.__getitem__)
                if causes & _TAINTING:
                    report.distrusted.add(trial)
    report.findings.sort(key=lambda finding: _ORDER[finding.cause])
    return report
