"""The shapes of HyperBand's brackets: Ray's sizes, with integer rungs that end exactly at `max_t`."""

import math
from dataclasses import dataclass
from fractions import Fraction


@dataclass(frozen=True)
class BracketSpec:
    sizes: tuple[int, ...]  # trials at each rung
    times: tuple[int, ...]  # where each rung is, in units of `time_attr`

    def __str__(self) -> str:
        return " -> ".join(f"{size} at {time}" for size, time in zip(self.sizes, self.times, strict=True))


def bracket_specs(
    max_t: int, reduction_factor: float, widest_first: bool, min_t: int | None = None
) -> list[BracketSpec]:
    """One round of brackets, in the order in which they fill. No rung is below `min_t`."""
    factor = Fraction(str(reduction_factor))
    if min_t is None:
        count = round(math.log(max_t) / math.log(reduction_factor)) + 1
    else:
        count = 1
        while max_t / factor**count >= min_t:
            count += 1
    specs = []
    for halvings in range(count):
        times = tuple(int(max_t / factor**left) for left in range(halvings, -1, -1))
        sizes = [math.ceil(count / (halvings + 1) * reduction_factor**halvings)]
        for _ in range(halvings):
            sizes.append(math.ceil(sizes[-1] / factor))
        if times[0] > 0:
            specs.append(BracketSpec(tuple(sizes), times))
    return specs[::-1] if widest_first else specs


def extended_spec(spec: BracketSpec, max_t: int, reduction_factor: float) -> BracketSpec:
    """With rungs added up to a higher `max_t`. All finalists enter the first, and halving goes on there."""
    factor = Fraction(str(reduction_factor))
    sizes, times, size = list(spec.sizes), list(spec.times), spec.sizes[-1]
    while times[-1] < max_t:
        times.append(min(math.ceil(times[-1] * factor), max_t))
        sizes.append(size)
        size = math.ceil(size / factor)
    return BracketSpec(tuple(sizes), tuple(times))
