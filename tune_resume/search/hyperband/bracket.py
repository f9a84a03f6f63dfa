"""Successive halving in one bracket. A verdict comes as soon as no later result can change it."""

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
    """A trial's place in its bracket, for life."""

    trial: str
    bracket: Bracket
    order: int
    scores: list[Score] = field(default_factory=list)  # one for each rung that it has reached
    rung: int = 0  # the highest that it was promoted to
    entered: int = 0  # how many of its scores were handed to their rungs
    dropped: bool = False

    @property
    def at_rung(self) -> bool:
        return len(self.scores) > self.rung

    @property
    def is_finalist(self) -> bool:
        return self.rung == len(self.bracket.shape.times) - 1


@dataclass
class Rung:
    expected: set[BracketEntry] = field(default_factory=set)  # on their way here
    waiting: set[BracketEntry] = field(default_factory=set)  # ranked, with no verdict yet
    ranking: list[BracketEntry] = field(default_factory=list)  # best first
    promoted: int = 0


@dataclass(frozen=True)
class Verdict:
    seat: BracketEntry
    promoted: bool
    rank: int  # from 1, among the results known so far


class Bracket:
    def __init__(self, number: int, shape: BracketSpec, maximize: bool) -> None:
        self.number = number
        self.shape = shape
        self.entries: list[BracketEntry] = []
        self.rungs = [Rung() for _ in shape.times]
        self.sealed = False  # takes no more trials, though it is short
        self._sign = -1 if maximize else 1

    @property
    def free_seats(self) -> int:
        return 0 if self.sealed else self.shape.sizes[0] - len(self.entries)

    def admit(self, trial: str) -> BracketEntry:
        seat = BracketEntry(trial, self, len(self.entries))
        self.entries.append(seat)
        self.expect(seat)
        return seat

    def expect(self, seat: BracketEntry) -> None:
        """The seat's trial is on its way to its rung, or is there already."""
        if seat.entered <= seat.rung:
            self.rungs[seat.rung].expected.add(seat)
            self.enter(seat)

    def withdraw(self, seat: BracketEntry) -> None:
        """Stop waiting for the seat. A score that it has already entered stands."""
        self.rungs[seat.rung].expected.discard(seat)

    def enter(self, seat: BracketEntry) -> None:
        """Hand the seat's score to its rung, if it has one there. A withdrawn seat is not ranked."""
        index, rung = seat.rung, self.rungs[seat.rung]
        if not seat.at_rung or seat.entered > index:
            return
        seat.entered += 1
        if seat in rung.expected:
            rung.expected.remove(seat)
            rung.waiting.add(seat)
            bisect.insort(rung.ranking, seat, key=lambda other: self._sort_key(other, index))

    def promote(self, seat: BracketEntry) -> None:
        self.rungs[seat.rung].waiting.remove(seat)
        self.rungs[seat.rung].promoted += 1
        seat.rung += 1
        self.expect(seat)

    def drop(self, seat: BracketEntry) -> None:
        self.rungs[seat.rung].waiting.remove(seat)
        seat.dropped = True

    def verdicts(self) -> list[Verdict]:
        """The verdicts that are certain now, at the lowest rung that has any."""
        may_come = self.free_seats
        for rung, places in zip(self.rungs, self.shape.sizes[1:], strict=False):
            may_come += len(rung.expected)
            certain = [
                Verdict(seat, better < places, better + 1)
                for better, seat in enumerate(rung.ranking if rung.waiting else ())
                if seat in rung.waiting and (better >= places or better + may_come < places)
            ]
            if certain:
                return certain
            may_come = max(0, min(places - rung.promoted, may_come + len(rung.waiting)))
        return []

    def _sort_key(self, seat: BracketEntry, rung: int) -> tuple[bool, float, int]:
        value = seat.scores[rung].value
        return value is None, self._sign * (value or 0.0), seat.order
