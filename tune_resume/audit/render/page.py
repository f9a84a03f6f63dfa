"""A report as one self-contained HTML page. The data goes in as JSON, and page.js draws it."""

import base64
import hashlib
import json
import math
import reprlib
from collections.abc import Iterator
from importlib import resources
from itertools import pairwise
from string import Template
from typing import Any

from tune_resume.audit.checks.report import Report, last_score
from tune_resume.audit.read.experiment import Experiment
from tune_resume.audit.read.logs import Log
from tune_resume.audit.read.trial import Trial
from tune_resume.audit.render.brackets import bracket_data
from tune_resume.audit.render.summary import describe_best, describe_totals, describe_trials, displayed_metric
from tune_resume.audit.render.timeline import timelines

MAX_POINTS = 200  # in one curve, besides those at a restart
MAX_ERROR_LENGTH = 2000


def render_page(report: Report) -> bytes:
    script = _read_asset("page.js")
    data = json.dumps(_report_data(report), allow_nan=False, separators=(",", ":"))
    page = Template(_read_asset("page.html")).substitute(
        style=_read_asset("page.css"),
        script=script,
        # The page's security policy lets only the script with this hash run.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=data.replace("<", "\\u003c"),  # so that no text in it can close the <script> element
    )
    return page.encode()


def _read_asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _report_data(report: Report) -> dict[str, Any]:
    return {
        "name": report.root.name,
        "totals": describe_totals(report),
        "failed": report.has_errors,
        "causes": [
            {
                "code": cause.code,
                "severity": cause.severity,
                "title": cause.title,
                "fix": cause.advice,
                "findings": [[finding.label, finding.path, finding.message] for finding in findings],
            }
            for cause, findings in report.by_cause()
        ],
        "experiments": [_experiment_data(report, experiment) for experiment in report.experiments],
    }


def _experiment_data(report: Report, experiment: Experiment) -> dict[str, Any]:
    metric = displayed_metric(experiment)
    ranks = {trial: rank for rank, trial in enumerate(report.ranking(experiment), 1)}
    timeline = timelines(experiment)
    return {
        "path": experiment.relative_path,
        "summary": describe_trials(experiment),
        "best": describe_best(report, experiment),
        "metric": metric,
        "mode": experiment.mode,
        **bracket_data(experiment),
        "trials": [
            {**_trial_data(report, trial, metric), "rank": ranks.get(trial), **timeline[trial]}
            for trial in sorted(experiment.trials, key=lambda trial: ranks.get(trial, math.inf))
        ],
    }


def _trial_data(report: Report, trial: Trial, metric: str | None) -> dict[str, Any]:
    has_metric = trial.log.metric == metric
    checkpoint = trial.newest_usable_checkpoint
    return {
        "id": trial.label,
        "path": trial.relative_path,
        "status": trial.status,
        "iteration": trial.log.last_iteration,
        "score": last_score(trial) if has_metric else None,
        "distrusted": trial in report.distrusted,
        "checkpoint": checkpoint.name if checkpoint else None,
        "config": ", ".join(f"{key}={reprlib.repr(value)}" for key, value in trial.config.items()),
        "error": trial.failures[-1].text[-MAX_ERROR_LENGTH:].strip() if trial.failures else "",
        "curve": list(_curve_segments(trial.log)) if has_metric else [],
    }


def _curve_segments(log: Log) -> Iterator[list[tuple[int, float]]]:
    """The (iteration, score) points to draw. A new segment starts wherever the iteration goes back."""
    starts = [0]
    for discontinuity in log.discontinuities:
        before, after = log.iterations_around(discontinuity)
        if after <= before:
            starts.append(discontinuity.index)
    stride = max(1, math.ceil(len(log.iterations) / MAX_POINTS))
    for start, end in pairwise([*starts, len(log.iterations)]):
        finite = [index for index in range(start, end) if math.isfinite(log.scores[index])]
        if finite:
            drawn = [*finite[:-1:stride], finite[-1]]  # thinned out, but always with the last point
            yield [(log.iterations[index], float(f"{log.scores[index]:.6g}")) for index in drawn]
