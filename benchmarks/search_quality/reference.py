"""hpbandster's own iterations and model, scheduled as its `Master` schedules them."""

import heapq
import itertools

import numpy as np
from ConfigSpace import ConfigurationSpace
from hpbandster.core.dispatcher import Job
from hpbandster.optimizers.config_generators.bohb import BOHB
from hpbandster.optimizers.iterations import SuccessiveHalving

from benchmarks.search_quality.counting_ones import LEVELS, Leader, Trial

NAMES = [f"{index:02d}" for index in range(len(LEVELS))]
BUDGETS = [1, 3, 9, 27, 81]


class HpBandSter:
    """A promoted trial pays only for its new steps, as it does under SafeBOHB."""

    def __init__(self, problem, workers):
        np.random.seed(problem.seed)
        ranges = [[0, 1] if levels else (0.0, 1.0) for levels in LEVELS]
        space = ConfigurationSpace(space=dict(zip(NAMES, ranges, strict=True)), seed=problem.seed)
        self.leader, self._problem, self._workers, self._model = Leader(), problem, workers, BOHB(space)
        self._iterations, self.trials, self._steps_done = [], {}, {}

    def _next_job(self):
        for iteration in self._iterations:
            if run := iteration.get_next_run():
                key, config, budget = run
                return Job(key, config=config, budget=budget)
        halvings = len(BUDGETS) - 1 - len(self._iterations) % len(BUDGETS)
        sizes = [len(BUDGETS) // (halvings + 1) * 3 ** (halvings - rung) for rung in range(halvings + 1)]
        budgets = BUDGETS[-halvings - 1 :]
        number = len(self._iterations)
        self._iterations.append(SuccessiveHalving(number, sizes, budgets, self._model.get_config))
        return self._next_job()

    def run(self, until):
        now, running, order = 0.0, [], itertools.count()
        while now < until:
            while len(running) < self._workers:
                job = self._next_job()
                if job.id not in self.trials:
                    point = [float(job.kwargs["config"][name]) for name in NAMES]
                    self.trials[job.id] = Trial(self._problem, len(self.trials), point)
                    self._steps_done[job.id] = 0
                heapq.heappush(running, (now + self._next_step_time(job), next(order), job))
            now, _, job = heapq.heappop(running)
            self._steps_done[job.id] += 1
            trial, steps = self.trials[job.id], self._steps_done[job.id]
            self.leader.hear(now, trial, steps)
            if steps < job.kwargs["budget"]:
                heapq.heappush(running, (now + self._next_step_time(job), next(order), job))
            else:
                job.result = {"loss": trial.losses[steps - 1]}
                self._iterations[job.id[0]].register_result(job)
                self._model.new_result(job)
        return self

    def _next_step_time(self, job):
        return self.trials[job.id].step_times[self._steps_done[job.id]]
