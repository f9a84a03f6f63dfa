"""HyperBand as a function of facts: who sits in which bracket, and what each trial should do now."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Real

from tune_resume.search.hyperband.bracket import Bracket, BracketEntry, Score
from tune_resume.search.hyperband.shapes import plan
from tune_resume.search.journal import Fact
from tune_resume.search.state import Action, SearchState


@dataclass(frozen=True)
class Settings:
    scheduler: str  # "SafeBOHB" or "SafeHyperBand"
    time_attr: str
    metric: str
    mode: str
    max_t: int
    reduction_factor: float
    stop_last_trials: bool


@dataclass(frozen=True)
class Move:
    action: Action
    save: bool


def as_number(value: object) -> float | None:
    """A reported value as a finite float, or None."""
    if getattr(value, "shape", None) in ((), (1,)):  # NumPy scalars and arrays, and tensors
        value = value.item()  # type: ignore[attr-defined]
    return float(value) if isinstance(value, Real) and math.isfinite(value) else None


class HyperBandState(SearchState):
    def __init__(
        self,
        settings: Settings,
        facts: Iterable[Fact] = (),
        write: Callable[[Fact], None] = lambda fact: None,
    ) -> None:
        self.settings = settings
        self.shapes = plan(settings.max_t, settings.reduction_factor, settings.scheduler == "SafeBOHB")
        self.brackets: list[Bracket] = []
        self.entries: dict[str, BracketEntry] = {}
        self._unsettled: dict[Bracket, None] = {}
        super().__init__(facts, write)

    def apply(self, fact: Fact) -> None:
        super().apply(fact)
        kind, trial = fact["kind"], fact.get("trial", "")
        if kind == "admitted":
            if fact["bracket"] == len(self.brackets):
                shape = self.shapes[len(self.brackets) % len(self.shapes)]
                self.brackets.append(Bracket(len(self.brackets), shape, self.settings.mode == "max"))
            self.entries[trial] = self.brackets[fact["bracket"]].admit(trial)
        elif kind == "replaced":
            self.entries[trial] = self.entries.pop(fact["old"])
            self.entries[trial].trial = trial
        elif kind == "sealed":
            self.brackets[fact["bracket"]].sealed = True
            self._unsettled[self.brackets[fact["bracket"]]] = None
        if seat := self.entries.get(trial):
            self._apply_to_seat(fact, seat)

    def _apply_to_seat(self, fact: Fact, seat: BracketEntry) -> None:
        match fact["kind"]:
            case "result":
                seat.scores.append(Score(fact["score"], fact["time"], fact["iteration"]))
                seat.bracket.enter(seat)
            case "promoted":
                seat.bracket.promote(seat)
                if seat.trial not in self.unfinished:
                    seat.bracket.withdraw(seat)
            case "dropped":
                seat.bracket.drop(seat)
            case "ended":
                seat.bracket.withdraw(seat)
            case "revived" | "replaced":
                seat.bracket.expect(seat)
            case _:
                return
        self._unsettled[seat.bracket] = None

    def admit(self, trial: str, tag: str, folder: str) -> None:
        has_room = bool(self.brackets and self.brackets[-1].free_seats)
        self.record("admitted", trial=trial, tag=tag, folder=folder, bracket=len(self.brackets) - has_room)

    def report(self, trial: str, iteration: int, time: float, score: float | None) -> list[int]:
        """Record the result at each rung that it reaches for the first time, and return those rungs."""
        seat = self.entries[trial]
        times = seat.bracket.shape.times
        reached = [rung for rung in range(len(seat.scores), len(times)) if time >= times[rung]]
        for rung in reached:
            self.record("result", trial=trial, rung=rung, score=score, time=time, iteration=iteration)
        return reached

    def seal(self) -> bool:
        """No more trials can come, so a short bracket stops waiting for them. Says if there was one."""
        if is_short := bool(self.brackets and self.brackets[-1].free_seats):
            self.record("sealed", bracket=len(self.brackets) - 1)
        return is_short

    def settle(self) -> None:
        """Record every verdict that has become certain."""
        while self._unsettled:
            bracket, _ = self._unsettled.popitem()
            for verdict in bracket.verdicts():
                kind = "promoted" if verdict.promoted else "dropped"
                self.record(kind, trial=verdict.seat.trial, rung=verdict.seat.rung, rank=verdict.rank)

    def action(self, trial: str) -> Action:
        if trial not in self.unfinished:
            return super().action(trial)
        if (seat := self.entries[trial]).dropped:
            return Action.STOP
        if not seat.at_rung:
            return Action.RUN
        if not seat.is_finalist:
            return Action.WAIT
        # A finalist ends with a checkpoint, even if it has to run again to get one.
        saved = self.trials[trial].saved_iteration >= seat.scores[-1].iteration
        return Action.STOP if saved and self.settings.stop_last_trials else Action.RUN

    def next_move(self, trial: str, iteration: int) -> Move:
        """For a running trial that has just reported `iteration`."""
        action, seat = self.action(trial), self.entries[trial]
        if action is Action.STOP:
            return Move(Action.STOP, save=False)
        if seat.at_rung and iteration >= seat.scores[seat.rung].iteration:
            if not seat.is_finalist:
                return Move(Action.WAIT, save=True)
            if self.settings.stop_last_trials:
                return Move(Action.STOP, save=True)
        # A trial that is sure of its promotion keeps its worker, but saves as a paused one would.
        return Move(Action.RUN, save=any(score.iteration == iteration for score in seat.scores))
