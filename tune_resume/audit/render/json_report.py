"""A report as the object that `--json` prints. Scripts depend on its keys, so they never change."""

from dataclasses import asdict
from typing import Any

from tune_resume.audit.checks.report import Report
from tune_resume.audit.read.experiment import Experiment

FORMAT = 1


def report_as_json(report: Report) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "experiments": [_experiment(report, experiment) for experiment in report.experiments],
        "trials": [
            {
                "trial_id": trial.trial_id,
                "path": trial.relative_path,
                "status": trial.status,
                "last_iteration": trial.log.last_iteration,
                "trusted": trial not in report.distrusted,
            }
            for experiment in report.experiments
            for trial in experiment.trials
        ],
        "findings": [
            {
                "code": finding.cause.code,
                "severity": finding.cause.severity,
                "trial_id": finding.trial_id,
                "path": finding.path,
                "message": finding.message,
                "fix": finding.cause.advice,
            }
            for finding in report.findings
        ],
    }


def _experiment(report: Report, experiment: Experiment) -> dict[str, Any]:
    best = report.best(experiment)
    return {
        "path": experiment.relative_path,
        "metric": experiment.metric,
        "mode": experiment.mode,
        "best": asdict(best) if best else None,
    }
