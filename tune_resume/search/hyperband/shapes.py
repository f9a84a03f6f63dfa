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


def bracket_specs(max_t: int, reduction_factor: float, widest_first: bool) -> list[BracketSpec]:
    """One round of brackets, in the order in which they fill."""
    count = round(math.log(max_t) / math.log(reduction_factor)) + 1
    factor = Fraction(str(reduction_factor))
    specs = []
    for halvings in range(count):
        times = tuple(int(max_t / factor**left) for left in range(halvings, -1, -1))
        sizes = [math.ceil(count / (halvings + 1) * reduction_factor**halvings)]
        for _ in range(halvings):
            sizes.append(math.ceil(sizes[-1] / factor))
        if times[0] > 0:
            specs.append(BracketSpec(tuple(sizes), times))
    return specs[::-1] if widest_first else specs
