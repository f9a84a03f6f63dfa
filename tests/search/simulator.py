"""Seeded schedules of workers and faults, run through the real coordinator and checked against plain logic.

A schedule has dead workers, damaged checkpoints, trials that fail or end early, SIGTERM, `fail_fast` with a
resume, and a driver that is killed between any two commands, perhaps with its journal cut.
"""

import math
import random
from collections import Counter
from dataclasses import dataclass, field, replace

from tests.search.simulated_tune import Driver, DriverEnded, Storage
from tune_resume.search import commands, tune_events
from tune_resume.search.context import DriverOptions
from tune_resume.search.coordinator import Coordinator
from tune_resume.search.hyperband.policy import HyperBandPolicy
from tune_resume.search.hyperband.shapes import bracket_specs
from tune_resume.search.hyperband.state import Settings
from tune_resume.search.restarts import MAX_FAILED_RESTARTS
from tune_resume.search.trials import Decision, Status
from tune_resume.search.wrapped_policy import WrappedPolicy

MAX_STEPS = 20_000  # of Ray's loop
WITHOUT_EFFECT = (commands.CheckLease, commands.KeepIdleWorkers)


@dataclass
class Program:
    """What one configuration does when it is trained."""

    scores: list  # of iterations 1, 2, ...
    fails_at: float = math.inf
    done_at: float = math.inf
    restores: bool = True
    steps: list = field(default_factory=list)
    faults: int = 0


def number_of(trial_id):
    return int(trial_id.partition("-")[0])


class Simulation:
    """Subclasses choose the policy, and say how each trial must end."""

    per_step = 1  # of the time attribute

    def __init__(self, seed, max_t):
        dice = self.dice
        self.workers, self.max_pending = dice.randint(1, 5), dice.choice([1, 1, 200])
        self.checkpoint_frequency, self.snapshot_rate = dice.choice([0, 1]), dice.choice([0, 0.02, 0.2])
        self.fault_rate = dice.choice([0, 0.02, 0.1])
        self.options = DriverOptions(f"seed {seed}", storage_can_append=dice.random() < 0.8)
        values = [*range(dice.choice([3, 50])), math.nan, math.inf]  # few values make ties
        self.programs = [
            Program([dice.choice(values) for _ in range(max_t)]) for _ in range(dice.randint(1, 20))
        ]
        self.num_samples = len(self.programs)
        # With "resume" or "restart", an error strikes once, under fail_fast, and the search is resumed.
        self.retry_errored = dice.choice([None, None, None, None, "resume", "restart"])
        for program in self.programs:
            if dice.random() < 0.08:
                program.fails_at = dice.randint(1, max_t)
            elif dice.random() < 0.05 and self.per_step == 1:
                program.done_at = dice.randint(1, max_t)
        self.storage, self.counts, self.clock = Storage(), Counter(), 0

    # What the simulated driver asks

    def new_id(self, number):
        self.clock += 1
        return f"{number}-{self.clock}"

    def next_checkpoint_name(self):
        self.clock += 1
        return f"checkpoint_{self.clock:06d}"

    def result_of(self, number, iteration):
        program, self.clock = self.programs[number], self.clock + 1
        return {
            "score": program.scores[iteration - 1],
            "time": iteration * self.per_step,
            "training_iteration": iteration,
            "timestamp": self.clock,
            "done": iteration >= program.done_at,
        }

    def step_raises(self, number, iteration):
        program = self.programs[number]
        if iteration != program.fails_at:
            program.steps.append(iteration)
            return False
        if self.retry_errored:
            program.fails_at = math.inf
            self.counts["fail_fast"] += 1
        return True

    def _trial_fault(self, number, kind):
        """Fewer than it takes to be quarantined."""
        program = self.programs[number]
        happens = program.faults < MAX_FAILED_RESTARTS - 2 and self.dice.random() < self.fault_rate
        program.faults += happens
        self.counts[kind] += happens
        return happens

    def worker_dies(self, number):
        return self._trial_fault(number, "dead worker")

    def damages_checkpoint(self, number):
        return self._trial_fault(number, "damaged checkpoint")

    def before(self, command):
        if isinstance(command, WITHOUT_EFFECT) or not self.fault_rate or self.counts["killed driver"] >= 5:
            return
        if self.dice.random() < self.fault_rate / 8:
            self.counts["killed driver"] += 1
            self._damage_journal()
            raise DriverEnded

    def _damage_journal(self):
        journal = self.storage.journal
        # Only the journal links a restarted trial to the id by which the searcher knows it.
        if (
            journal.records
            and self.retry_errored != "restart"
            and (lost := self.dice.choice([0, 0, 0, 1, 5, 10_000]))
        ):
            del journal.records[-lost:]
            journal.damage = self.dice.choice([None, "a planted fault"])
            self.counts["cut journal"] += 1

    # Running

    def run(self):
        steps = 0
        while True:
            self.driver = driver = self.new_driver()
            try:
                driver.start()
                while not driver.is_finished:
                    assert (steps := steps + 1) < MAX_STEPS, "the search did not end"
                    if self.counts["SIGTERM"] < 2 and self.dice.random() < self.fault_rate / 50:
                        self.counts["SIGTERM"] += 1
                        driver.send(tune_events.Preempted())
                    driver.step()
            except DriverEnded:
                continue
            return self

    def check(self):
        state, was_disturbed = self.driver.coordinator.state, self.counts.total() > 0
        trials = sorted(self.driver.trials.values(), key=lambda trial: trial.number)
        assert [trial.number for trial in trials] == list(range(len(self.programs))), (
            "a trial is lost or doubled"
        )
        heard = Counter((number_of(name), *what) for name, *what in self.driver.searcher.heard)
        expected = Counter()
        for trial, program, (outcome, last) in zip(
            trials, self.programs, self.expected_endings(), strict=True
        ):
            # Logs do not always show whether the scheduler stopped a trial or it finished.
            is_unclear = self.may_have_lost_outcome(program) and outcome != "failed"
            outcomes = ("stopped", "finished") if is_unclear else (outcome,)
            assert state.trials[trial.id].outcome in outcomes, f"trial {trial.id} ended otherwise"
            assert trial.status is (Status.ERROR if outcome == "failed" else Status.TERMINATED)
            assert max(program.steps, default=0) == last, f"trial {trial.id} trained too little or too much"
            if program.restores and not was_disturbed:
                assert len(program.steps) == last, "a step was redone with no cause"
            logged = [row["training_iteration"] for row in self.storage.logs.get(trial.id, ())]
            assert logged == list(range(1, last + 1)), f"the history of trial {trial.id} is {logged}"
            if outcome != "failed":
                assert trial.last_result["training_iteration"] == last, f"{trial.id} ends on an old result"
            if outcome != "failed" and not program.faults:
                checkpoints = self.storage.checkpoints.get(trial.id, {}).values()
                assert last in checkpoints, f"trial {trial.id} lacks its last checkpoint"
            expected.update((trial.number, *what) for what in self.expected_reports(trial, outcome, last))
            expected[trial.number, "error" if outcome == "failed" else "end", None] += 1
        self.check_searcher(heard, expected)
        return self

    def check_searcher(self, heard, expected):
        assert heard == expected, f"the searcher lacks {expected - heard} and has too many {heard - expected}"


class HyperBandSimulation(Simulation):
    def __init__(self, seed):
        self.dice = dice = random.Random(seed)
        max_t, factor = dice.choice([(9, 3), (10, 3), (8, 2), (4, 2), (16, 4), (12, 2.5), (1, 3)])
        scheduler, mode = dice.choice(["SafeBOHB", "SafeHyperBand"]), dice.choice(["min", "max"])
        self.settings = Settings(scheduler, "time", "score", mode, max_t, factor, True)
        self.per_step, self.max_concurrent = dice.choice([1, 1, 1, 3]), dice.choice([1, 3, 1000])
        super().__init__(seed, max_t)
        for program in self.programs:
            program.restores = dice.random() > 0.1

    def new_driver(self):
        options = replace(self.options, max_concurrent=self.max_concurrent)
        return Driver(self, Coordinator(HyperBandPolicy(self.settings, options, self.workers)), None)

    def may_have_lost_outcome(self, program):
        return self.counts["cut journal"] or (self.counts["killed driver"] and program.done_at < math.inf)

    def specs(self):
        settings = self.settings
        return bracket_specs(settings.max_t, settings.reduction_factor, settings.scheduler == "SafeBOHB")

    def expected_endings(self):
        """Plain successive halving: each rung waits for all its trials, then sorts them."""
        endings, self.rungs_of = {}, {}
        specs = self.specs()
        left, bracket = list(range(len(self.programs))), 0
        while left:
            spec = specs[bracket % len(specs)]
            rivals, left, bracket = left[: spec.sizes[0]], left[spec.sizes[0] :], bracket + 1
            self.rungs_of.update(dict.fromkeys(rivals, spec.times))
            for time, promotions in zip(spec.times, (*spec.sizes[1:], 0), strict=True):
                step, arrived = math.ceil(time / self.per_step), []
                for number in rivals:
                    program = self.programs[number]
                    if program.fails_at <= step:
                        endings[number] = "failed", program.fails_at - 1
                    elif program.done_at <= step:
                        endings[number] = "finished", program.done_at
                    else:
                        endings[number] = "stopped" if promotions else "finished", step
                        arrived.append(number)
                rivals = sorted(self._best_first(arrived, step)[:promotions])
        return [endings[number] for number in sorted(endings)]

    def _best_first(self, numbers, step):
        scores = {number: self.programs[number].scores[step - 1] for number in numbers}
        finite = [number for number in numbers if math.isfinite(scores[number])]
        finite.sort(key=scores.get, reverse=self.settings.mode == "max")
        return finite + [number for number in numbers if number not in finite]

    def expected_reports(self, trial, outcome, last):
        for iteration in range(1, last + 1):
            budgets = [t for t in self.rungs_of[trial.number] if math.ceil(t / self.per_step) == iteration]
            yield from ((iteration, budget) for budget in budgets or [None])

    def check(self):
        super().check()
        ranked = [(r["trial"], r["rung"]) for r in self.storage.journal.records if r["kind"] == "result"]
        assert len(ranked) == len(set(ranked)), "a result was ranked twice"
        return self


@dataclass
class InStepScheduler:
    """Like synchronous PBT, it pauses all trials at every third iteration until the last has come.

    Like ASHA, it stops those with a bad score there. All that it knows is in its own state.
    """

    max_t: int
    barrier: int = 3
    heard: list = field(default_factory=list)
    reached: dict = field(default_factory=dict)

    def copy(self):
        return InStepScheduler(self.max_t, self.barrier, list(self.heard), dict(self.reached))

    def stops(self, iteration, score):
        return iteration == self.max_t or (iteration % 3 == 0 and not score < 30)

    def on_result(self, driver, trial, result):
        iteration = self.reached[trial.id] = result["training_iteration"]
        self.heard.append((trial.id, iteration))
        for other in driver.with_status(Status.PAUSED):
            # PBT would copy this checkpoint, taking it for the one that goes with the score.
            waits = self.reached.get(other.id) == self.barrier and not other.last_result.get("done")
            if waits and not driver.simulation.programs[other.number].faults:
                assert other.checkpoint and other.checkpoint[1] == self.barrier, "a pause has no checkpoint"
        if self.stops(iteration, result["score"]):
            return Decision.STOP
        return Decision.PAUSE if iteration == self.barrier else Decision.CONTINUE

    def on_end(self, trial):
        self.reached.pop(trial.id, None)

    def choose(self, driver):
        live = [trial for trial in driver.trials.values() if not trial.is_finished]
        waits = [self.reached.get(t.id) == self.barrier and t.status is Status.PAUSED for t in live]
        if live and all(waits) and driver.searcher_finished:
            self.barrier += 3
        behind = [t for t in live if t.status is Status.PAUSED and self.reached.get(t.id, 0) < self.barrier]
        return behind[0] if behind else None


class WrappedSimulation(Simulation):
    def __init__(self, seed):
        self.dice = random.Random(seed)
        self.max_t = self.dice.choice([2, 5, 7])
        super().__init__(seed, self.max_t)
        del self.programs[8:]
        self.num_samples = len(self.programs)

    def step_raises(self, number, iteration):
        # Restarts are counted across drivers here, so the faults end before a quarantine is due.
        if self.programs[number].steps.count(iteration) >= MAX_FAILED_RESTARTS - 3:
            self.fault_rate = 0
        return super().step_raises(number, iteration)

    def new_driver(self):
        settings = {"inner": "InStepScheduler", "time_attr": "training_iteration"}
        return Driver(self, Coordinator(WrappedPolicy(settings, self.options)), InStepScheduler(self.max_t))

    def may_have_lost_outcome(self, program):
        return self.counts["killed driver"]

    def expected_endings(self):
        stops = InStepScheduler(self.max_t).stops
        for program in self.programs:
            last = next(i for i, score in enumerate(program.scores, 1) if stops(i, score))
            if program.fails_at <= last:
                yield "failed", program.fails_at - 1
            else:
                yield ("finished", program.done_at) if program.done_at <= last else ("stopped", last)

    def expected_reports(self, trial, outcome, last):
        """A trial's last result comes with its end."""
        return ((iteration, None) for iteration in range(1, last + (outcome == "failed")))

    def check(self):
        super().check()
        heard = self.driver.inner.heard
        assert len(heard) == len(set(heard)), "the scheduler was told a result twice"
        for trial in self.driver.trials.values():
            told = [iteration for name, iteration in heard if name == trial.id]
            assert told == list(range(1, len(told) + 1)), f"the scheduler missed a result of {trial.id}"
        return self
