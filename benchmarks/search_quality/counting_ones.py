"""Counting ones (Falkner, Klein and Hutter, 2018), with eight choices and eight numbers.

A step draws nine samples, so the paper's budgets of 9 to 729 samples are 1 to 81 steps.
"""

from dataclasses import dataclass

import numpy as np

MAX_T, SAMPLES_A_STEP = 81, 9
LEVELS = [2] * 8 + [0] * 8  # as in `BohbModel`


@dataclass(frozen=True)
class Problem:
    seed: int
    spread: float  # the standard deviation of the logarithm of a step's time
    by_trial: bool = True  # whether a trial keeps one speed, or each step's time is drawn anew


class Trial:
    """Its speed, its noise and its random point depend only on the problem and on its number."""

    def __init__(self, problem, number, point=None):
        generator = np.random.default_rng([problem.seed, number])
        random_point = [*generator.integers(2, size=8).tolist(), *generator.random(8).tolist()]
        self.point = random_point if point is None else point
        self.regret = 1 - sum(self.point) / 16
        # These have a mean of 1, whatever the spread.
        times = generator.lognormal(-(problem.spread**2) / 2, problem.spread, MAX_T)
        self.step_times = np.full(MAX_T, times[0]) if problem.by_trial else times
        ones = generator.binomial(SAMPLES_A_STEP, self.point[8:], (MAX_T, 8)).sum(1).cumsum()
        self.losses = (-sum(self.point[:8]) - ones / (SAMPLES_A_STEP * np.arange(1, MAX_T + 1))).tolist()


class Leader:
    """Follows the trial with the best loss among those that were trained longest."""

    def __init__(self):
        self._rank, self._times, self._regrets = (0, 0.0), [0.0], [np.nan]

    def hear(self, now, trial, steps):
        if (rank := (steps, -trial.losses[steps - 1])) > self._rank:
            self._rank = rank
            self._times.append(now)
            self._regrets.append(trial.regret)

    def regret_at(self, times):
        return np.array(self._regrets)[np.searchsorted(self._times, times, side="right") - 1]
