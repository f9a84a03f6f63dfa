"""BOHB's model (Falkner, Klein and Hutter, 2018), through hpbandster.

A configuration is a point: an index for each choice, and a quantile from 0 to 1 for each number.
"""

import logging
import math
import warnings
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np

Point = list[float]

RANDOM_FRACTION = 1 / 3  # these two are hpbandster's defaults
GOOD_PERCENT = 15
MAX_RESULTS = 300  # for each budget, so that a suggestion costs the same however long the search


@dataclass
class BohbModel:
    """Plain data, saved with the searcher. It is fitted anew for each suggestion."""

    levels: list[int]  # for each coordinate, its number of choices, or 0 for a number
    open_points: dict[str, Point] = field(default_factory=dict)  # by trial
    results: dict[float, list[tuple[float, Point]]] = field(default_factory=dict)  # losses, by budget

    def add_result(self, trial_id: str, budget: float, loss: float) -> None:
        if trial_id not in self.open_points or not self.levels:
            return
        results = self.results.setdefault(budget, [])
        results.append((loss if math.isfinite(loss) else math.inf, self.open_points[trial_id]))
        if len(results) > MAX_RESULTS:
            by_loss = sorted(range(len(results)), key=lambda index: results[index][0])
            oldest_not_good = min(by_loss[MAX_RESULTS * GOOD_PERCENT // 100 :])
            del results[oldest_not_good]
        if self._can_fit(budget):  # lower budgets will never be used again
            for lower in [other for other in self.results if other < budget]:
                del self.results[lower]

    def forget_everything(self) -> None:
        """Its points mean nothing in another space."""
        self.open_points.clear()
        self.results.clear()

    def _can_fit(self, budget: float) -> bool:
        """The good and the bad density each need more points than there are coordinates."""
        return len(self.results[budget]) >= min(2 * (len(self.levels) + 1), MAX_RESULTS)

    def propose(self) -> Point | None:
        """None if the next configuration should be random. It draws from NumPy's global generator."""
        budget = max(filter(self._can_fit, self.results), default=None)
        if budget is None:
            return None
        # hpbandster uses deprecated calls of ConfigSpace, and divides by zero if all good points agree.
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            return self._fit_and_sample(budget)

    def _fit_and_sample(self, budget: float) -> Point | None:
        # Here, since these take a second or two to import.
        from ConfigSpace import ConfigurationSpace
        from hpbandster.optimizers.config_generators.bohb import BOHB

        names = [f"{index:06d}" for index in range(len(self.levels))]  # ConfigSpace sorts by name
        ranges = [list(range(levels)) if levels else (0.0, 1.0) for levels in self.levels]
        space = ConfigurationSpace(space=dict(zip(names, ranges, strict=True)))
        silent = logging.Logger("hpbandster", logging.CRITICAL)
        model = BOHB(space, top_n_percent=GOOD_PERCENT, random_fraction=RANDOM_FRACTION, logger=silent)
        *earlier, (last_loss, last_point) = self.results[budget]
        model.configs[budget] = [np.array(point, dtype=float) for _, point in earlier]
        model.losses[budget] = [loss for loss, _ in earlier]
        job = {"budget": budget, "config": dict(zip(names, last_point, strict=True))}
        model.new_result(SimpleNamespace(result={"loss": last_loss}, kwargs=job, exception=None))
        config, info = model.get_config(budget)
        if not info["model_based_pick"]:
            return None
        return [np.asarray(config[name]).item() for name in names]
