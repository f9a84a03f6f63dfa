"""Recognise a log whose rows were put in another order, as by joining two files with the later one first."""

import math
from collections.abc import Sequence
from itertools import pairwise


def order_by_time(iterations: Sequence[float], times: Sequence[float]) -> list[int] | None:
    """The rows' indexes in the order in which they were reported. None if the file's order may be that.

    The clocks of two nodes can differ, so a timestamp that goes back proves little. Stretches of consecutive
    iterations move only if no two of them overlap in time, and if less progress is lost in the new order.
    """
    if not all(map(math.isfinite, (*iterations, *times))):
        return None
    rows = range(len(iterations))
    starts = [row for row in rows if row == 0 or iterations[row] != iterations[row - 1] + 1]
    stretches = [rows[start:end] for start, end in pairwise([*starts, len(rows)])]
    stretches.sort(key=lambda stretch: (times[stretch[0]], times[stretch[-1]], iterations[stretch[0]]))
    if any(times[earlier[-1]] > times[later[0]] for earlier, later in pairwise(stretches)):
        return None
    order = [row for stretch in stretches for row in stretch]
    is_better = _iterations_lost([iterations[row] for row in order]) < _iterations_lost(iterations)
    return order if is_better else None


def _iterations_lost(iterations: Sequence[float]) -> float:
    return sum(before - after + 1 for before, after in pairwise(iterations) if after <= before)
