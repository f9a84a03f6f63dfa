"""BOHB's model (Falkner, Klein and Hutter, 2018). It proposes what hpbandster would from the same draws.

A configuration is a point: an index for each choice, and a quantile from 0 to 1 for each number.
"""

import math
from dataclasses import dataclass, field
from statistics import NormalDist

import numpy as np

Point = list[float]

RANDOM_FRACTION = 1 / 3  # these six are hpbandster's defaults
GOOD_PERCENT = 15
CANDIDATES = 64
BANDWIDTH_FACTOR = 3
MIN_BANDWIDTH = 1e-3
MIN_DENSITY = 1e-32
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
        if budget is None or np.random.random_sample() < RANDOM_FRACTION:
            return None
        losses, points = map(np.array, zip(*self.results[budget], strict=True))
        fewest = len(self.levels) + 1
        good_count = max(fewest, len(points) * GOOD_PERCENT // 100)
        bad_count = max(fewest, len(points) * (100 - GOOD_PERCENT) // 100)
        best_first = points[np.argsort(losses)].astype(float)
        good, bad = best_first[:good_count], best_first[good_count : good_count + bad_count]
        if len(bad) < fewest:
            return None
        return _best_candidate(Density(good, self.levels), Density(bad, self.levels))


class Density:
    """A kernel density estimate: a Gaussian kernel for a number, and Aitchison and Aitken's for a choice."""

    def __init__(self, points: np.ndarray, levels: list[int]) -> None:
        self._points, self._levels = points, levels
        by_scotts_rule = 1.06 * points.std(axis=0) * len(points) ** (-1 / (4 + len(levels)))
        self._bandwidths = np.maximum(by_scotts_rule, MIN_BANDWIDTH)

    def at(self, candidates: np.ndarray) -> np.ndarray:
        """It is not finite for another option of a choice on which all the points agree."""
        kernels = np.ones((len(candidates), len(self._points)))
        for axis, (levels, width) in enumerate(zip(self._levels, self._bandwidths, strict=True)):
            known = self._points[:, axis]
            distances = candidates[:, axis, None] - known
            if levels:
                kernels *= np.where(distances == 0, 1 - width, width / (len(set(known)) - 1))
            else:
                kernels *= np.exp(-0.5 * (distances / width) ** 2) / (width * math.sqrt(2 * math.pi))
        return kernels.mean(axis=1)

    def draw(self) -> Point:
        """A point near one of its own. The kernels of numbers are widened, to explore."""
        center = self._points[np.random.randint(len(self._points))].tolist()
        point: Point = []
        for value, levels, width in zip(center, self._levels, self._bandwidths.tolist(), strict=True):
            uniform = np.random.random_sample()
            if levels:
                point.append(int(value) if uniform < 1 - width else np.random.randint(levels))
            else:
                point.append(_truncated_quantile(NormalDist(value, BANDWIDTH_FACTOR * width), uniform))
        return point


def _truncated_quantile(normal: NormalDist, fraction: float) -> float:
    """Of the distribution's part from 0 to 1."""
    low, high = normal.cdf(0), normal.cdf(1)
    probability = min(max(low + fraction * (high - low), math.ulp(0)), math.nextafter(1, 0))
    return min(max(normal.inv_cdf(probability), 0.0), 1.0)


def _best_candidate(good: Density, bad: Density) -> Point | None:
    candidates = [good.draw() for _ in range(CANDIDATES)]
    with np.errstate(all="ignore"):
        if_good, if_bad = good.at(np.array(candidates)), bad.at(np.array(candidates))
        ratios = np.fmax(if_bad, MIN_DENSITY) / np.maximum(if_good, MIN_DENSITY)
    has_no_bad_example = np.isinf(ratios) & np.isfinite(if_good)
    if has_no_bad_example.any():
        return candidates[has_no_bad_example.argmax()]
    return candidates[np.nanargmin(ratios)] if np.isfinite(ratios).any() else None
