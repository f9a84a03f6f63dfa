"""Lets the BOHB model choose a configuration, while Ray's own domains make its values.

So types, log scales and quantization are exactly those of random sampling.
"""

from statistics import NormalDist
from typing import Any

import numpy as np

from tune_resume.search.bohb_model import Point

_BELOW_ONE = 1 - 2**-53
_TAIL = 1e-9  # a normal distribution has no quantile at 0 or 1


class Draws(np.random.RandomState):
    """A generator for the domains of one configuration. It answers from a point, or at random with none.

    Either way, `point` and `levels` describe the answers. A range of one value is no coordinate.
    """

    def __init__(self, proposed: Point | None) -> None:
        super().__init__(0)
        self._proposed = proposed
        self.point: Point = []
        self.levels: list[int] = []

    def _next(self, levels: int, at_random: float) -> float:
        self.point.append(at_random if self._proposed is None else self._proposed[len(self.point)])
        self.levels.append(levels)
        return self.point[-1]

    def uniform(self, low: float, high: float, size: int) -> Any:  # type: ignore[override]
        quantile = np.random.random_sample()
        if low != high:
            quantile = min(self._next(0, quantile), _BELOW_ONE)
        value = low + (high - low) * quantile
        return np.array([min(value, np.nextafter(high, low))])

    def randint(self, low: int, high: int, size: int) -> Any:  # type: ignore[override]
        value, count = int(np.random.randint(low, high)), int(high) - int(low)
        if count > 1:
            quantile = self._next(0, (value - low + 0.5) / count)
            if self._proposed is not None:
                value = int(low) + min(int(quantile * count), count - 1)
        return np.array([value])

    def normal(self, mean: float, sd: float, size: int) -> Any:  # type: ignore[override]
        distribution, value = NormalDist(mean, sd), np.random.normal(mean, sd)
        quantile = self._next(0, distribution.cdf(value))
        if self._proposed is not None:
            value = distribution.inv_cdf(min(max(quantile, _TAIL), 1 - _TAIL))
        return np.array([value])

    def choice(self, indices: Any, size: int) -> Any:  # type: ignore[override]
        index = int(np.random.choice(indices))
        return np.array([self._next(len(indices), index) if len(indices) > 1 else index])
