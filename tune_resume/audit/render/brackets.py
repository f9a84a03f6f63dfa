"""The page's table of HyperBand brackets: who was promoted or dropped at each rung, and why."""

import math
from typing import Any

from tune_resume.audit.read.experiment import Experiment
from tune_resume.audit.read.rungs import bracket_progress, count_trials_to_come
from tune_resume.search.hyperband.bracket import Bracket, BracketEntry
from tune_resume.search.hyperband.state import HyperBandState
from tune_resume.search.journal_events import JournalEvent, Replaced, RungDecision

Ranks = dict[tuple[str, int], int]  # (trial id, rung) -> its rank when it was promoted or dropped


def bracket_data(experiment: Experiment) -> dict[str, Any]:
    search = experiment.journal.search
    if not isinstance(search, HyperBandState):
        return {"brackets": [], "rungs": [], "unit": ""}
    ranks = _ranks_at_decisions(experiment.journal.events)
    unit = search.settings.time_attr
    rung_iterations: set[float]
    if unit == "training_iteration":
        rung_iterations = {time for bracket in search.brackets for time in bracket.spec.times}
    else:  # curves are drawn by iteration, so mark the iterations at which trials reached a rung
        rung_iterations = {score.iteration for entry in search.entries.values() for score in entry.scores}
    progress = bracket_progress(search, count_trials_to_come(search), times={})
    return {
        "brackets": [
            {
                "progress": str(each),
                "leader": each.leader,
                "score": each.score,
                "rungs": [_rung_data(search, bracket, rung, ranks) for rung in range(len(bracket.rungs))],
            }
            for bracket, each in zip(search.brackets, progress, strict=True)
        ],
        "rungs": sorted(rung_iterations),
        "unit": unit,
    }


def _ranks_at_decisions(events: list[JournalEvent]) -> Ranks:
    """A trial that was restarted under a new id is listed under its latest id."""
    latest_ids: dict[str, str] = {}
    ranks: Ranks = {}
    for event in reversed(events):
        if isinstance(event, Replaced):
            latest_ids[event.old] = latest_ids.get(event.trial, event.trial)
        elif isinstance(event, RungDecision):
            ranks[latest_ids.get(event.trial, event.trial), event.rung] = event.rank
    return ranks


def _rung_data(search: HyperBandState, bracket: Bracket, rung: int, ranks: Ranks) -> dict[str, Any]:
    is_last_rung = rung == len(bracket.rungs) - 1
    ranking = bracket.rungs[rung].ranking
    rows = []
    for entry in ranking:
        decision = "finalist" if is_last_rung else _describe_decision(entry, rung, ranks)
        rows.append(_row(entry, rung, entry.scores[rung].value, decision))
    ranked = set(ranking)
    for entry in bracket.entries:
        if entry.rung >= rung and entry not in ranked:
            outcome = search.trials[entry.trial].outcome
            rows.append(
                _row(entry, rung, None, f"{outcome} before this rung" if outcome else "not there yet")
            )
    return {
        "time": bracket.spec.times[rung],
        "promotions": None if is_last_rung else bracket.spec.sizes[rung + 1],
        "entries": rows,
    }


def _row(entry: BracketEntry, rung: int, score: float | None, decision: str) -> dict[str, Any]:
    return {
        "id": entry.trial,
        "score": score if score is not None and math.isfinite(score) else None,
        "promoted": entry.rung > rung,
        "decision": decision,
    }


def _describe_decision(entry: BracketEntry, rung: int, ranks: Ranks) -> str:
    rank = ranks.get((entry.trial, rung))
    if rank is None:
        return "waiting for the others"
    if entry.rung > rung:
        return f"promoted: top {entry.bracket.spec.sizes[rung + 1]}"
    if entry.scores[rung].value is None:
        return "dropped: no finite score"
    return f"dropped: {rank - 1} already ahead"
