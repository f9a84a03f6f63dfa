"""A report as text: the trials, the findings by cause, and the best trial."""

from collections import Counter

from tune_resume.audit.checks.causes import SEVERITIES, Cause, Finding
from tune_resume.audit.checks.report import Report, last_score
from tune_resume.audit.read.experiment import Experiment
from tune_resume.audit.read.logs import reported_metrics
from tune_resume.audit.read.trial import Trial
from tune_resume.audit.render.terminal import (
    SEVERITY_STYLES,
    count_of,
    count_statuses,
    print_line,
    print_table,
)

MAX_TRIALS = 30
MAX_FINDINGS = 12  # for each cause


def print_report(report: Report) -> None:
    for experiment in report.experiments:
        _print_trials(report, experiment)
    for cause, findings in report.by_cause():
        _print_findings(report, cause, findings)
    for experiment in report.experiments:
        prefix = "" if experiment.relative_path == "." else f"{experiment.relative_path}: "
        print_line(prefix + describe_best(report, experiment))
    print_line(describe_totals(report), SEVERITY_STYLES["error"] if report.has_errors else "bold green")


def _print_findings(report: Report, cause: Cause, findings: list[Finding]) -> None:
    print_line(f"{cause.severity.upper()} {cause.code}: {cause.title}", SEVERITY_STYLES[cause.severity])
    for finding in findings[:MAX_FINDINGS]:
        # With several experiments, only the path says which one a trial is in.
        where = finding.label if finding.label and len(report.experiments) == 1 else finding.path
        print_line(f"  {finding.message}" if where == "." else f"  {where}: {finding.message}")
    if len(findings) > MAX_FINDINGS:
        print_line(f"  and {len(findings) - MAX_FINDINGS:,} more; --json lists all")
    print_line(f"  What to do: {cause.advice}", "bold")
    print_line()


def _print_trials(report: Report, experiment: Experiment) -> None:
    ranks = {trial: rank for rank, trial in enumerate(report.ranking(experiment), 1)}

    def display_order(trial: Trial) -> tuple[bool, int, int]:
        """The best trial first, then those with the worst findings, then the rest by rank."""
        is_best = ranks.get(trial) == 1
        worst = report.worst_cause.get(trial)
        severity = SEVERITIES.index(worst.severity if worst else "info")
        return not is_best, severity, ranks.get(trial, len(ranks) + 1)

    metric = displayed_metric(experiment)
    trials = sorted(experiment.trials, key=display_order)
    print_line(f"{experiment.folder}: {describe_trials(experiment)}", "bold")
    headings = ["trial", "status", "iteration", metric or "score", "checkpoint", "results", "worst finding"]
    print_table(headings, [_trial_row(report, trial, metric) for trial in trials[:MAX_TRIALS]])
    if len(trials) > MAX_TRIALS:
        print_line(f"and {len(trials) - MAX_TRIALS:,} more; --json lists all")
    print_line()


def _trial_row(report: Report, trial: Trial, metric: str | None) -> list[object]:
    score = last_score(trial) if trial.log.metric == metric else None
    checkpoint = trial.newest_usable_checkpoint
    worst = report.worst_cause.get(trial)
    if trial in report.distrusted:
        trust = "distrust"
    elif trial.log.last_result:
        trust = "ok"
    else:
        trust = None
    return [
        trial.label,
        trial.status,
        trial.log.last_iteration,
        None if score is None else f"{score:.6g}",
        checkpoint.name if checkpoint else None,
        trust,
        worst.code if worst and worst.severity != "info" else None,
    ]


def displayed_metric(experiment: Experiment) -> str | None:
    """The search's metric, or else the one that most trials report first."""
    if experiment.metric:
        return experiment.metric
    counts = Counter(trial.log.metric for trial in experiment.trials if trial.log.metric)
    return max(counts, key=lambda metric: counts[metric], default=None)


def describe_trials(experiment: Experiment) -> str:
    return count_statuses([trial.status for trial in experiment.trials])


def describe_best(report: Report, experiment: Experiment) -> str:
    metric = experiment.metric
    if not metric:
        return f"To name the best trial, pass --metric NAME and --mode min or max.{_metrics_hint(experiment)}"
    if all(last_score(trial) is None for trial in experiment.trials):
        return f"No trial reported a finite {metric}.{_metrics_hint(experiment)}"
    if not experiment.mode:
        return f"To name the best trial by {metric}, pass --mode min or max."
    best = report.best(experiment)
    if best is None:
        return "No trial's results can be trusted."
    if not best.checkpoint:
        about_checkpoint = "It has no intact checkpoint."
    elif best.verified:
        about_checkpoint = (
            f"Newest intact checkpoint (iteration {best.checkpoint_iteration}): {best.checkpoint}"
        )
    else:
        about_checkpoint = f"Newest checkpoint (its contents were not verified): {best.checkpoint}"
    return (
        f"Best trusted trial: {best.trial_id or best.path}, with {metric} {best.score:.6g} "
        f"at iteration {best.iteration}. {about_checkpoint}"
    )


def _metrics_hint(experiment: Experiment) -> str:
    """Name some metrics that the user could pass, from the first trial that has a result."""
    for trial in experiment.trials:
        if trial.log.last_result:
            names = list(reported_metrics(trial.log.last_result))
            return f" Its results hold: {', '.join(names[:8])}." if names else ""
    return ""


def describe_totals(report: Report) -> str:
    totals = f"{count_of(report.count('error'), 'error')}, {count_of(report.count('warning'), 'warning')}."
    return f"{totals} Hashes were not checked (--quick)." if report.options.quick else totals
