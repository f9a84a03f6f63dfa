"""A search's status as text, and as the object that `--json` prints, whose keys never change."""

import json
import math
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime
from typing import Any

from tune_resume.audit.read.logs import ITERATION
from tune_resume.audit.read.status import SearchStatus
from tune_resume.audit.render.terminal import (
    SEVERITY_STYLES,
    count_of,
    count_statuses,
    print_line,
    print_table,
)
from tune_resume.search.hyperband.state import HyperBandState
from tune_resume.search.journal_events import Recovered, ReplayDiffered, Restarted, Resumed

FORMAT = 1
MAX_ROWS = 8  # in each list, so that `--watch` fits a screen
MAX_NOTES = 4
_ERROR, _WARNING = SEVERITY_STYLES["error"], SEVERITY_STYLES["warning"]


def status_as_json(status: SearchStatus) -> dict[str, Any]:
    journal, leader = status.journal, status.leader
    verdict = journal.search.verdict
    fields = {
        "format": FORMAT,
        "state": status.state,
        "driver": status.driver,
        "scheduler": status.scheduler,
        "metric": journal.metric,
        "mode": journal.mode,
        "num_samples": journal.search.num_samples,
        "max_t": journal.search.max_t if isinstance(journal.search, HyperBandState) else None,
        "last_event_at": journal.events[-1].at or None,
        "resumes": _count_resumes(status),
        "leader": asdict(leader) if leader else None,
        "steps_left": status.steps_left,
        "check": {"outcome": verdict.outcome, "message": verdict.message} if verdict else None,
        "journal_damage": journal.damage,
        "brackets": [asdict(bracket) for bracket in status.brackets],
        "trials": [asdict(trial) for trial in status.trials],
        **{
            name: [{"trial_id": trial, "message": message} for trial, message in notes]
            for name, notes in _notes(status).items()
        },
    }
    return json.loads(json.dumps(fields), parse_constant=lambda _: None)  # JSON has no NaN and no infinity


def print_status(status: SearchStatus) -> None:
    journal = status.journal
    print_line(f"{status.folder}: {_describe_state(status)}", "bold")
    if journal.damage:
        print_line(f"This shows the journal only up to its damage: {journal.damage}", _WARNING)
    print_line(_describe_history(status))
    print_line(_describe_trials(status))
    if leader := status.leader:
        score = f"{journal.metric} {_number(leader.score)} at iteration {leader.iteration}"
        print_line(f"Leader: {leader.trial_id}, with {score}", "bold green")
    _print_steps_left(status)
    _print_verdict(status)
    _print_brackets(status)
    _print_running_trials(status)
    for name, notes in _notes(status).items():
        _print_notes(name.replace("_", " ").capitalize(), notes)


def _describe_state(status: SearchStatus) -> str:
    if status.state == "running":
        return f"running, as {status.driver}"
    if status.state == "interrupted":
        return "interrupted; no driver is live. Resume it with Tuner.restore or tune.run(resume=True)."
    if status.state == "out_of_time":
        return "out of time. Resume it, and it gets its time_budget_s anew."
    return "finished"


def _describe_history(status: SearchStatus) -> str:
    journal = status.journal
    parts = [status.scheduler]
    if journal.metric and journal.mode:
        parts.append(f"{journal.mode} {journal.metric}")
    if isinstance(journal.search, HyperBandState) and journal.search.former_max_ts:
        parts.append(f"max_t raised from {journal.search.former_max_ts[0]} to {journal.search.max_t}")
    if resumes := _count_resumes(status):
        parts.append(count_of(resumes, "resume"))
    with suppress(ValueError, OverflowError, OSError):  # not a time that this system can show
        if at := journal.events[-1].at:
            parts.append(f"last event at {datetime.fromtimestamp(at):%Y-%m-%d %H:%M:%S}")
    return ", ".join(parts)


def _describe_trials(status: SearchStatus) -> str:
    counts = count_statuses([trial.status for trial in status.trials])
    to_come = (status.journal.search.num_samples or 0) - len(status.trials)
    return f"{counts}, and {to_come:,} to come" if to_come > 0 and status.state != "finished" else counts


def _count_resumes(status: SearchStatus) -> int:
    return sum(isinstance(event, Resumed) for event in status.journal.events)


def _print_steps_left(status: SearchStatus) -> None:
    search = status.journal.search
    if status.state == "finished" or status.steps_left is None or not isinstance(search, HyperBandState):
        return
    amount, unit = math.ceil(status.steps_left), search.settings.time_attr
    left = count_of(amount, "step") if unit == ITERATION else f"{amount:,} of {unit}"
    print_line(f"Left: {left}")


def _print_verdict(status: SearchStatus) -> None:
    verdict = status.journal.search.verdict
    if verdict is None:
        print_line("Resume check: no verdict")
        return
    style = {"differs": _ERROR, "unverified": _WARNING}.get(verdict.outcome, "")
    for line in verdict.message.splitlines():
        print_line(line, style)


def _print_brackets(status: SearchStatus) -> None:
    """The unfinished ones, and then the newest, get the rows."""
    by_interest = sorted(status.brackets, key=lambda bracket: (bracket.is_finished, -bracket.number))
    shown = sorted(by_interest[:MAX_ROWS], key=lambda bracket: bracket.number)
    rows = [[bracket.number, bracket, bracket.leader, _number(bracket.score)] for bracket in shown]
    headings = ["bracket", "reported/expected at each rung", "leader", status.journal.metric or "score"]
    _print_rows(headings, rows, len(status.brackets))


def _print_running_trials(status: SearchStatus) -> None:
    running = [trial for trial in status.trials if trial.status == "RUNNING"]
    rows = [[trial.trial_id, trial.iteration, _number(trial.score)] for trial in running[:MAX_ROWS]]
    _print_rows(["running", "iteration", status.journal.metric or "score"], rows, len(running))


def _print_rows(headings: list[str], rows: list[list[Any]], total: int) -> None:
    if rows:
        print_line()
        print_table(headings, rows)
    if total > len(rows):
        print_line(f"and {total - len(rows):,} more; --json lists all")


def _notes(status: SearchStatus) -> dict[str, list[tuple[str, str]]]:
    """What went wrong, as (trial id, message), oldest first."""
    events, records = status.journal.events, status.journal.search.trials
    lost = [trial for trial in status.trials if trial.outcome in ("failed", "quarantined")]
    return {
        "recoveries": [(e.trial, e.message) for e in events if isinstance(e, (Recovered, Restarted))],
        "differing_replays": [(e.trial, e.message) for e in events if isinstance(e, ReplayDiffered)],
        "lost_trials": [(t.trial_id, f"{t.outcome}: {records[t.trial_id].reason}") for t in lost],
    }


def _print_notes(title: str, notes: list[tuple[str, str]]) -> None:
    if not notes:
        return
    print_line()
    newest = f"; the last {MAX_NOTES}" if len(notes) > MAX_NOTES else ""
    print_line(f"{title} ({len(notes):,}{newest})", _WARNING)
    for trial, message in notes[-MAX_NOTES:]:
        print_line(f"  {trial}: {message}")


def _number(value: float | None) -> str | None:
    return None if value is None else f"{value:.6g}"
