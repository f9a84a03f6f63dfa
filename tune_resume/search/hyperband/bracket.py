"""Successive halving in one bracket. A trial is promoted or dropped once no later result can change that."""

from __future__ import annotations

import bisect
from dataclasses import dataclass, field

from tune_resume.search.hyperband.shapes import BracketSpec


@dataclass(frozen=True)
class Score:
    value: float | None  # None for NaN, an infinity or a missing metric
    time: float
    iteration: int


@dataclass(eq=False)
class BracketEntry:
    """One trial in its bracket. A trial that is restarted under a new id keeps its entry."""

    trial: str
    bracket: Bracket
    order: int  # of admission, which breaks ties
    scores: list[Score] = field(default_factory=list)  # one for each rung that it has reached
    rung: int = 0  # the highest that it was promoted to
    scores_used: int = 0  # how many of its scores have been passed to their rungs
    dropped: bool = False
    scores_at_end: int | None = None  # how many it had when it ended; a later one is not ranked

    @property
    def at_rung(self) -> bool:
        """Whether it has a score for the rung that it was promoted to."""
        return len(self.scores) > self.rung

    @property
    def is_finalist(self) -> bool:
        return self.rung == len(self.bracket.spec.times) - 1


@dataclass
class Rung:
    expected: set[BracketEntry] = field(default_factory=set)  # still training towards this rung
    waiting: set[BracketEntry] = field(default_factory=set)  # ranked, but neither promoted nor dropped
    ranking: list[BracketEntry] = field(default_factory=list)  # best first
    promoted: int = 0


@dataclass(frozen=True)
class Decision:
    entry: BracketEntry
    promoted: bool
    rank: int  # from 1, among the results known so far


class Bracket:
    def __init__(self, number: int, spec: BracketSpec, maximize: bool) -> None:
        self.number = number
        self.spec = spec
        self.entries: list[BracketEntry] = []
        self.rungs = [Rung() for _ in spec.times]
        self.is_closed = False  # takes no more trials, though it is not full
        self._sign = -1 if maximize else 1

    @property
    def vacancies(self) -> int:
        return 0 if self.is_closed else self.spec.sizes[0] - len(self.entries)

    def extend(self, spec: BracketSpec) -> None:
        """`spec` has the same rungs, and more after them."""
        self.rungs += [Rung() for _ in spec.times[len(self.rungs) :]]
        self.spec = spec

    def admit(self, trial: str) -> BracketEntry:
        entry = BracketEntry(trial, self, len(self.entries))
        self.entries.append(entry)
        self.expect(entry)
        return entry

    def expect(self, entry: BracketEntry) -> None:
        """Wait for the entry's score at its rung, or rank it if it has that score already."""
        will_not_come = entry.scores_at_end is not None and entry.scores_at_end <= entry.rung
        if entry.scores_used <= entry.rung and not will_not_come:
            self.rungs[entry.rung].expected.add(entry)
            self.rank(entry)

    def withdraw(self, entry: BracketEntry) -> None:
        """Stop waiting for the entry. The scores that it already has still count."""
        entry.scores_at_end = len(entry.scores)
        self.rungs[entry.rung].expected.discard(entry)

    def readmit(self, entry: BracketEntry) -> None:
        entry.scores_at_end = None
        self.expect(entry)

    def rank(self, entry: BracketEntry) -> None:
        """Pass the entry's score to its rung, if it has one there. A withdrawn entry is not ranked."""
        index, rung = entry.rung, self.rungs[entry.rung]
        if not entry.at_rung or entry.scores_used > index:
            return
        entry.scores_used += 1
        if entry in rung.expected:
            rung.expected.remove(entry)
            rung.waiting.add(entry)
            bisect.insort(rung.ranking, entry, key=lambda e: self._sort_key(e, e.scores[index].value))

    def promote(self, entry: BracketEntry) -> None:
        self.rungs[entry.rung].waiting.remove(entry)
        self.rungs[entry.rung].promoted += 1
        entry.rung += 1
        self.expect(entry)

    def drop(self, entry: BracketEntry) -> None:
        self.rungs[entry.rung].waiting.remove(entry)
        entry.dropped = True

    def certain_decisions(self) -> list[Decision]:
        """The decisions that no later result can change, at the lowest rung that has any."""
        may_arrive = self.vacancies
        for rung, promotions in zip(self.rungs, self.spec.sizes[1:], strict=False):
            may_arrive += len(rung.expected)
            if rung.waiting and (certain := _certain_at(rung, promotions, may_arrive)):
                return certain
            may_arrive = max(0, min(promotions - rung.promoted, may_arrive + len(rung.waiting)))
        return []

    def would_lose(self, entry: BracketEntry, rung: int, value: float | None) -> bool:
        """Whether enough better scores are known at the rung to take all its promotions."""
        key = self._sort_key(entry, value)
        rivals = [e for e in self.entries if len(e.scores[: e.scores_at_end]) > rung]
        better = sum(self._sort_key(rival, rival.scores[rung].value) < key for rival in rivals)
        return better >= self.spec.sizes[rung + 1]

    def _sort_key(self, entry: BracketEntry, value: float | None) -> tuple[bool, float, int]:
        return value is None, self._sign * (value or 0.0), entry.order


def _certain_at(rung: Rung, promotions: int, may_arrive: int) -> list[Decision]:
    certain = []
    for ahead, entry in enumerate(rung.ranking):
        has_lost, has_won = ahead >= promotions, ahead + may_arrive < promotions
        if entry in rung.waiting and (has_lost or has_won):
            certain.append(Decision(entry, promoted=has_won, rank=ahead + 1))
    return certain
