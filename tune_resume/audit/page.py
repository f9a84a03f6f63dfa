"""A report as one self-contained HTML page. The data goes in as JSON, and the script sets it as text."""

import base64
import hashlib
import json
import math
import reprlib
from collections.abc import Iterator
from importlib.resources import files
from string import Template
from typing import Any

from tune_resume.audit.experiment import Experiment
from tune_resume.audit.report import Report, last_score
from tune_resume.audit.story import brackets, timelines
from tune_resume.audit.summary import describe_best, describe_trials, shown_metric, verdict
from tune_resume.audit.trial import Trial

MAX_POINTS = 200  # of one curve, besides those at a restart


def render(report: Report) -> bytes:
    data = {
        "name": report.root.name,
        "verdict": verdict(report),
        "failed": bool(report.exit_code),
        "causes": [
            {
                **{name: getattr(cause, name) for name in ("code", "severity", "title", "fix")},
                "findings": [[found.label, found.path, found.message] for found in findings],
            }
            for cause, findings in report.by_cause()
        ],
        "experiments": [_experiment(report, experiment) for experiment in report.experiments],
    }
    page, style, script = (
        files(__package__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    return (
        Template(page)
        .substitute(
            style=style,
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            data=json.dumps(data, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c"),
        )
        .encode()
    )


def _experiment(report: Report, experiment: Experiment) -> dict[str, Any]:
    metric, ranking, events = shown_metric(experiment), report.ranking(experiment), timelines(experiment)
    ranks = {trial: rank for rank, trial in enumerate(ranking, 1)}
    return {
        "path": experiment.path,
        "summary": describe_trials(experiment),
        "best": describe_best(report, experiment),
        "metric": metric,
        "mode": experiment.mode,
        **brackets(experiment),
        "trials": [
            {
                "id": trial.label,
                "path": trial.path,
                "status": trial.status,
                "iteration": trial.log.last_iteration,
                "score": last_score(trial) if trial.log.metric == metric else None,
                "rank": ranks.get(trial),
                "distrusted": trial in report.distrusted,
                "checkpoint": save.name if (save := trial.newest_usable) else None,
                "config": ", ".join(f"{key}={reprlib.repr(value)}" for key, value in trial.config.items()),
                "error": trial.failures[-1].text[-2000:].strip() if trial.failures else "",
                "curve": list(_curve(trial)) if trial.log.metric == metric else [],
                **events[trial],
            }
            for trial in sorted(experiment.trials, key=lambda trial: ranks.get(trial, math.inf))
        ],
    }


def _curve(trial: Trial) -> Iterator[list[tuple[int, float]]]:
    """One stroke for each stretch in which the iteration only rises."""
    iterations, scores = trial.log.iterations, trial.log.scores
    starts = [0, *(seam.row for seam in trial.log.seams if iterations[seam.row] <= iterations[seam.row - 1])]
    stride = math.ceil(len(iterations) / MAX_POINTS) or 1
    for start, end in zip(starts, [*starts[1:], len(iterations)], strict=True):
        if rows := [row for row in range(start, end) if math.isfinite(scores[row])]:
            yield [(iterations[row], float(f"{scores[row]:.6g}")) for row in (*rows[:-1:stride], rows[-1])]
