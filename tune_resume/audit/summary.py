"""A report as text: the trials, the findings by cause, and the best trial."""

from collections import Counter

from tune_resume.audit.causes import SEVERITIES
from tune_resume.audit.experiment import Experiment
from tune_resume.audit.logs import measures
from tune_resume.audit.report import Report, last_score
from tune_resume.audit.terminal import COLOURS, counted, say, table
from tune_resume.audit.trial import Trial

MAX_ROWS = 30
MAX_FINDINGS = 12  # for each cause


def print_report(report: Report) -> None:
    for experiment in report.experiments:
        _print_trials(report, experiment)
    for cause, findings in report.by_cause():
        say(f"{cause.severity.upper()} {cause.code}: {cause.title}", COLOURS[cause.severity])
        for finding in findings[:MAX_FINDINGS]:
            # An id does not say which of several experiments it is in.
            where = finding.path if report.experiments[1:] else finding.label or finding.path
            say(f"  {finding.message}" if where == "." else f"  {where}: {finding.message}")
        if findings[MAX_FINDINGS:]:
            say(f"  and {len(findings) - MAX_FINDINGS:,} more; --json lists all")
        say(f"  What to do: {cause.fix}", "bold")
        say()
    for experiment in report.experiments:
        say((f"{experiment.path}: " if experiment.path != "." else "") + describe_best(report, experiment))
    say(verdict(report), COLOURS["error"] if report.exit_code else "bold green")


def _print_trials(report: Report, experiment: Experiment) -> None:
    ranks = {trial: rank for rank, trial in enumerate(report.ranking(experiment))}

    def urgency(trial: Trial) -> tuple[bool, int, int]:
        severity = SEVERITIES.index(report.worst[trial].severity) if trial in report.worst else 2
        return ranks.get(trial) != 0, severity, ranks.get(trial, len(ranks))

    def row(trial: Trial) -> list[object]:
        score, save, worst = last_score(trial), trial.newest_usable, report.worst.get(trial)
        return [
            *(trial.label, trial.status, trial.log.last_iteration),
            f"{score:.6g}" if score is not None and trial.log.metric == metric else None,
            save.name if save else None,
            "distrust" if trial in report.distrusted else "ok" if trial.log.last else None,
            worst.code if worst and worst.severity != "info" else None,
        ]

    metric = shown_metric(experiment)
    say(f"{experiment.place}: {describe_trials(experiment)}", "bold")
    headings = ["trial", "status", "iteration", metric or "score", "checkpoint", "results", "worst finding"]
    table(headings, map(row, sorted(experiment.trials, key=urgency)[:MAX_ROWS]))
    if experiment.trials[MAX_ROWS:]:
        say(f"and {len(experiment.trials) - MAX_ROWS:,} more; --json lists all")
    say()


def shown_metric(experiment: Experiment) -> str | None:
    names = Counter(trial.log.metric for trial in experiment.trials if trial.log.metric)
    return experiment.metric or max(names, key=names.__getitem__, default=None)


def describe_trials(experiment: Experiment) -> str:
    statuses = Counter(trial.status for trial in experiment.trials).most_common()
    listed = ", ".join(f"{count:,} {status}" for status, count in statuses)
    return counted(len(experiment.trials), "trial") + (f" ({listed})" if listed else "")


def describe_best(report: Report, experiment: Experiment) -> str:
    metric = experiment.metric
    reported = next((list(measures(trial.log.last)) for trial in experiment.trials if trial.log.last), [])
    hint = f" Its results hold: {', '.join(reported[:8])}." if reported else ""
    if not metric:
        return f"To name the best trial, pass --metric NAME and --mode min or max.{hint}"
    if all(last_score(trial) is None for trial in experiment.trials):
        return f"No trial reported a finite {metric}.{hint}"
    if not experiment.mode:
        return f"To name the best trial by {metric}, pass --mode min or max."
    if not (best := report.best(experiment)):
        return "No trial's results can be trusted."
    said = f"Best trusted trial: {best['trial_id'] or best['path']}, with {metric} {best['score']:.6g} "
    said += f"at iteration {best['iteration']}. "
    if not best["checkpoint"]:
        return f"{said}It has no intact checkpoint."
    if best["verified"]:
        return (
            f"{said}Newest intact checkpoint (iteration {best['checkpoint_iteration']}): {best['checkpoint']}"
        )
    return f"{said}Newest checkpoint (its contents were not verified): {best['checkpoint']}"


def verdict(report: Report) -> str:
    counts = f"{counted(report.count('error'), 'error')}, {counted(report.count('warning'), 'warning')}."
    return counts + (" Hashes were not checked (--quick)." if report.options.quick else "")
