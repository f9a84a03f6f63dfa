"""How a search went, for the page: each bracket's verdicts, and what happened to each trial when."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any

from tune_resume.audit.experiment import Experiment
from tune_resume.audit.restarts import Takeovers
from tune_resume.audit.trial import Trial
from tune_resume.search.hyperband.bracket import Bracket, BracketEntry
from tune_resume.search.hyperband.state import HyperBandState
from tune_resume.search.journal_events import Record

Event = tuple[float, str, str]  # when, which mark, and what to say


def brackets(experiment: Experiment) -> dict[str, Any]:
    search = experiment.ledger
    if not isinstance(search, HyperBandState):
        return {"brackets": [], "rungs": [], "unit": ""}
    facts = experiment.journal.records
    heirs = {fact["old"]: fact["trial"] for fact in facts if fact["kind"] == "replaced"}
    ranks = {}
    for fact in facts:
        if fact["kind"] in ("promoted", "dropped"):
            trial = fact["trial"]
            while trial not in search.entries:
                trial = heirs[trial]
            ranks[trial, fact["rung"]] = fact["rank"]
    unit = search.settings.time_attr
    # Curves are drawn by iteration, so a rung in another unit is marked where trials reached it.
    marks = {t for bracket in search.brackets for t in bracket.spec.times}
    if unit != "training_iteration":
        marks = {score.iteration for seat in search.entries.values() for score in seat.scores}
    return {
        "brackets": [list(_rungs(search, bracket, ranks)) for bracket in search.brackets],
        "rungs": sorted(marks),
        "unit": unit,
    }


def _rungs(
    search: HyperBandState, bracket: Bracket, ranks: dict[tuple[str, int], int]
) -> Iterator[dict[str, Any]]:
    for index, rung in enumerate(bracket.rungs):
        places = bracket.spec.sizes[index + 1 : index + 2]
        ranked = set(rung.ranking)
        unranked = [seat for seat in bracket.entries if seat.rung >= index and seat not in ranked]
        yield {
            "time": bracket.spec.times[index],
            "places": places[0] if places else None,
            "seats": [
                {
                    "id": seat.trial,
                    "score": seat.scores[index].value if seat in ranked else None,
                    "promoted": seat.rung > index,
                    "why": _why(search, seat, index, seat in ranked, ranks.get((seat.trial, index))),
                }
                for seat in (*rung.ranking, *unranked)
            ],
        }


def _why(search: HyperBandState, seat: BracketEntry, rung: int, is_ranked: bool, rank: int | None) -> str:
    if not is_ranked:
        outcome = search.trials[seat.trial].outcome
        return f"{outcome} before this rung" if outcome else "on its way"
    if rung == len(seat.bracket.rungs) - 1:
        return "finalist"
    if rank is None:
        return "waiting for the others"
    places = seat.bracket.spec.sizes[rung + 1]
    if seat.rung > rung:
        return f"promoted: top {places}"
    if seat.scores[rung].value is None:
        return "dropped: no finite score"
    return f"dropped: {rank - 1} already ahead"


def timelines(experiment: Experiment) -> dict[Trial, dict[str, Any]]:
    """For each trial, when it was training (`runs`) and what else happened (`events`)."""
    told = defaultdict(list)
    for fact in experiment.journal.records:
        if event := _from_fact(fact):
            told[fact["trial"]].append(event)
    takeovers = Takeovers.of(experiment)
    lines = {}
    for trial in experiment.trials:
        events = told[trial.trial_id] if trial.record else list(_from_folder(trial, takeovers))
        times = trial.log.times
        starts = [0, *(seam.row for seam in trial.log.seams)] if times else []
        runs = [(times[a], times[b - 1]) for a, b in zip(starts, [*starts[1:], len(times)], strict=False)]
        lines[trial] = {
            "runs": [run for run in runs if math.isfinite(sum(run))],
            "events": [event for event in events if math.isfinite(event[0])],
        }
    return lines


def _from_fact(fact: Record) -> Event | None:
    match fact["kind"]:
        case "paused":
            return fact["at"], "pause", f"Paused at iteration {fact['iteration']}"
        case "restart":
            return fact["at"], "restart", fact["message"]
        case "recovered":
            return fact["at"], "recovery", fact["message"]
        case "revived" | "replaced":
            return fact["at"], "recovery", "Taken up again after it had failed"
        case "lineage":
            return fact["at"], "takeover", f"Took over {fact['source']}"
        case "ended" if fact["outcome"] in ("failed", "quarantined"):
            return fact["at"], "failure", f"{fact['outcome'].capitalize()}: {fact['reason']}"
    return None


def _from_folder(trial: Trial, takeovers: Takeovers) -> Iterator[Event]:
    log = trial.log
    for seam in log.seams:
        left, reached = log.iterations[seam.row - 1 : seam.row + 1]
        if takeovers.explain(trial, seam):
            yield log.times[seam.row], "takeover", f"Took over a checkpoint after iteration {left}"
        elif reached > left:
            yield log.times[seam.row - 1], "pause", f"Paused at iteration {left}"
        else:
            mark = "restart" if reached <= 1 else "recovery"
            yield log.times[seam.row], mark, f"Went back from iteration {left} to {reached}"
    # error.txt has local dates only. The last result has both a date and a time, which gives the zone.
    for failure in trial.failures if log.times else ():
        with suppress(ValueError):
            failed, logged = (
                datetime.strptime(date, "%Y-%m-%d_%H-%M-%S")
                for date in (failure.date, str(log.last.get("date")))
            )
            yield log.times[-1] + (failed - logged).total_seconds(), "failure", failure.summary
