"""Seeded schedules of workers, crashes, lost checkpoints and cut journals, against plain halving."""

import math
import random
from dataclasses import dataclass, field

from tune_resume.search.hyperband.shapes import plan
from tune_resume.search.hyperband.state import HyperBandState, Settings, as_number
from tune_resume.search.restarts import MAX_SETBACKS, Guard, Sighting
from tune_resume.search.state import Action


@dataclass
class Trial:
    name: str
    scores: list  # of iterations 1, 2, ...
    fails_at: int | None
    restores: bool
    checkpoints: list = field(default_factory=list)
    log: list = field(default_factory=list)
    faults: int = 0


def plain_halving(settings, trials, per_step):
    """Each rung waits for all its trials, then sorts them. Returns the promotions, as (trial, rung)."""
    shapes = plan(settings.max_t, settings.reduction_factor, settings.scheduler == "SafeBOHB")
    promotions, left, number = set(), list(trials), 0
    while left:
        shape = shapes[number % len(shapes)]
        rivals, left, number = left[: shape.sizes[0]], left[shape.sizes[0] :], number + 1
        for rung, (time, places) in enumerate(zip(shape.times, shape.sizes[1:], strict=False)):
            step = math.ceil(time / per_step)
            arrived = [trial for trial in rivals if trial.fails_at is None or trial.fails_at > step]
            finite = [trial for trial in arrived if math.isfinite(trial.scores[step - 1])]
            finite.sort(key=lambda trial, i=step - 1: trial.scores[i], reverse=settings.mode == "max")
            best = (finite + [trial for trial in arrived if trial not in finite])[:places]
            rivals = [trial for trial in rivals if trial in best]
            promotions |= {(trial.name, rung) for trial in rivals}
    return promotions


class Simulation:
    def __init__(self, seed):
        self.dice = dice = random.Random(seed)
        max_t, factor = dice.choice([(9, 3), (10, 3), (8, 2), (4, 2), (16, 4), (12, 2.5), (1, 3)])
        scheduler, mode = dice.choice(["SafeBOHB", "SafeHyperBand"]), dice.choice(["min", "max"])
        self.settings = Settings(scheduler, "time", "score", mode, max_t, factor, True)
        self.per_step, self.workers = dice.choice([1, 1, 1, 3]), dice.randint(1, 5)
        self.saves_each_step, self.fault_rate = dice.random() < 0.5, dice.choice([0, 0.02, 0.1])
        values = [*range(dice.choice([3, 50])), math.nan, math.inf]  # few values make ties
        self.trials = [
            Trial(
                f"t{number}",
                [dice.choice(values) for _ in range(max_t)],
                dice.randint(1, max_t) if dice.random() < 0.1 else None,
                restores=dice.random() > 0.1,
            )
            for number in range(dice.randint(1, 24))
        ]
        self.facts, self.made, self.driver_deaths = [], 0, 0
        self._start_driver()

    def _start_driver(self):
        self.running = {}  # name -> the iteration of the state in its worker
        self.ledger = HyperBandState(self.settings, list(self.facts), self.facts.append)
        self.guard = Guard(self.ledger, "restore")
        for trial in self.trials[: self.made]:
            if trial.name not in self.ledger.trials:
                self.ledger.admit(trial.name, trial.name, trial.name)
        for trial in self.trials[: self.made]:
            for iteration in sorted(set(trial.log)):
                self.guard.recall(trial.name, iteration, iteration * self.per_step)
                self._report(trial, iteration)

    def _report(self, trial, iteration):
        self.ledger.report(
            trial.name, iteration, iteration * self.per_step, as_number(trial.scores[iteration - 1])
        )

    def _fault(self, trial):
        """Fewer than it takes to be quarantined."""
        happens = trial.faults < MAX_SETBACKS - 2 and self.dice.random() < self.fault_rate
        trial.faults += happens
        return happens

    def _step(self, trial):
        iteration = self.running.pop(trial.name) + 1
        if iteration == trial.fails_at:
            return self.ledger.end(trial.name, "failed")
        if self._fault(trial):
            return None
        trial.log.append(iteration)
        return self._deliver(trial, iteration)

    def _deliver(self, trial, iteration, again=False):
        if self.guard.observe(trial.name, iteration, iteration * self.per_step, again) is Sighting.FRESH:
            self._report(trial, iteration)
        self.ledger.settle()
        move = self.ledger.next_move(trial.name, iteration)
        if move.save or self.saves_each_step:
            if self._fault(trial):
                return
            trial.checkpoints.append(iteration)
            self.ledger.record(
                "saved", trial=trial.name, checkpoint=str(len(self.facts)), iteration=iteration
            )
        if move.action is Action.RUN:
            self.running[trial.name] = iteration
        return

    def _fill_workers(self):
        ledger = self.ledger
        if self.made == len(self.trials):
            ledger.seal()
        ledger.settle()
        idle = [
            t for t in self.trials[: self.made] if t.name in ledger.unfinished and t.name not in self.running
        ]
        for trial in idle:
            action = ledger.action(trial.name)
            if action is Action.STOP:
                ledger.end(trial.name, "stopped" if ledger.entries[trial.name].dropped else "finished")
            elif action is Action.RUN and len(self.running) < self.workers:
                if trial.checkpoints and self._fault(trial):
                    trial.checkpoints.pop()
                held = trial.checkpoints[-1] if trial.checkpoints and trial.restores else 0
                if held > ledger.trials[trial.name].saved_iteration:  # the driver has not heard of it
                    self._deliver(trial, held, again=True)
                else:
                    self.running[trial.name] = held
        if self.made < len(self.trials) and (not self.running or self.dice.random() < 0.5):
            name, self.made = self.trials[self.made].name, self.made + 1
            ledger.admit(name, name, name)

    def run(self):
        by_name = {trial.name: trial for trial in self.trials}
        for _ in range(20_000):
            self._fill_workers()
            if self.made == len(self.trials) and not self.ledger.unfinished:
                return self
            if self.running:
                self._step(by_name[self.dice.choice(list(self.running))])
            if self.driver_deaths < 5 and self.dice.random() < self.fault_rate / 4:
                self.driver_deaths += 1
                del self.facts[max(0, len(self.facts) - self.dice.choice([0, 0, 1, 5, 10_000])) :]
                self._start_driver()
        raise AssertionError("the search did not end")

    def check(self):
        verdicts = [fact for fact in self.facts if fact["kind"] == "promoted"]
        promotions = {(fact["trial"], fact["rung"]) for fact in verdicts}
        assert promotions == plain_halving(self.settings, self.trials, self.per_step)
        ranked = [(fact["trial"], fact["rung"]) for fact in self.facts if fact["kind"] == "result"]
        assert len(ranked) == len(set(ranked)) and len(verdicts) == len(promotions)
        for trial in self.trials:
            seat, outcome = self.ledger.entries[trial.name], self.ledger.trials[trial.name].outcome
            last = math.ceil(seat.bracket.shape.times[seat.rung] / self.per_step)
            if trial.fails_at is not None and trial.fails_at <= last:
                assert outcome == "failed"
                continue
            assert outcome == ("finished" if seat.is_finalist else "stopped")
            assert max(trial.log) == last, "it trained too little or too much"
            assert last in trial.checkpoints or not seat.is_finalist or trial.faults
            if trial.restores and not (trial.faults or self.driver_deaths):
                assert len(trial.log) == last, "a step was redone with no cause"
        return self
