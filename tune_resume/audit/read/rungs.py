"""How full each rung of a HyperBand search is, and how much training is still to come."""

from collections.abc import Mapping
from dataclasses import dataclass

from tune_resume.search.hyperband.bracket import Bracket, BracketEntry
from tune_resume.search.hyperband.state import HyperBandState


@dataclass(frozen=True)
class RungProgress:
    """The field names here and in `BracketProgress` are keys of `status --json`."""

    time: float
    reported: int  # trials that have a result here
    expected: int  # those, and all that may still come
    promoted: int


@dataclass(frozen=True)
class BracketProgress:
    number: int  # from 1
    rungs: list[RungProgress]
    leader: str | None  # the best trial at the highest rung that has a finite score
    score: float | None
    steps_left: float

    @property
    def is_finished(self) -> bool:
        return all(rung.reported == rung.expected for rung in self.rungs)

    def __str__(self) -> str:
        return " -> ".join(f"{rung.reported}/{rung.expected} at {rung.time}" for rung in self.rungs)


def count_trials_to_come(search: HyperBandState) -> int | None:
    """None if the search has no end, or its journal does not say."""
    return None if search.num_samples is None else max(0, search.num_samples - len(search.admissions))


def steps_in_later_brackets(search: HyperBandState, trials_to_come: int) -> float:
    """In the brackets that have no trial yet."""
    left = max(0, trials_to_come - sum(bracket.vacancies for bracket in search.brackets))
    first = len(search.brackets) % len(search.specs)
    specs = search.specs[first:] + search.specs[:first]
    rounds, left = divmod(left, sum(spec.sizes[0] for spec in specs))
    steps = 0.0
    for spec in specs:
        empty, size = Bracket(0, spec, maximize=False), spec.sizes[0]
        steps += rounds * _progress(empty, size, {}).steps_left
        steps += _progress(empty, min(left, size), {}).steps_left
        left = max(0, left - size)
    return steps


def bracket_progress(
    search: HyperBandState, trials_to_come: int | None, times: Mapping[str, float]
) -> list[BracketProgress]:
    """`trials_to_come` is None if it is not known. `times` says how far trials are between two rungs."""
    progress = []
    for bracket in search.brackets:
        newcomers = bracket.vacancies
        if trials_to_come is not None:
            newcomers = min(newcomers, trials_to_come)
            trials_to_come -= newcomers
        progress.append(_progress(bracket, newcomers, times))
    return progress


def _progress(bracket: Bracket, newcomers: int, times: Mapping[str, float]) -> BracketProgress:
    def time_reached(entry: BracketEntry) -> float:
        return max(times.get(entry.trial, 0), entry.scores[-1].time if entry.scores else 0)

    rungs, steps_left, previous_time = [], 0.0, 0
    leader, score = None, None
    promotions = (*bracket.spec.sizes[1:], 0)
    for index, (rung, time) in enumerate(zip(bracket.rungs, bracket.spec.times, strict=True)):
        steps_left += newcomers * (time - previous_time)
        steps_left += sum(max(0, time - time_reached(entry)) for entry in rung.expected)
        may_arrive = newcomers + len(rung.expected)
        rungs.append(RungProgress(time, len(rung.ranking), len(rung.ranking) + may_arrive, rung.promoted))
        if rung.ranking and (best := rung.ranking[0].scores[index].value) is not None:
            leader, score = rung.ranking[0].trial, best
        newcomers = max(0, min(promotions[index] - rung.promoted, may_arrive + len(rung.waiting)))
        previous_time = time
    return BracketProgress(bracket.number + 1, rungs, leader, score, steps_left)
