"""Tells from a trial's own counter, such as its `epoch`, whether it has started again or gone on.

Ray counts from 1 again whenever it starts a trial that has no Tune checkpoint. Such a trial may have
resumed all the same, from a checkpoint of its own, as Ray Train's do.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

USUAL_COUNTERS = ("epoch", "global_step", "step")


def whole_number(value: Any) -> int | None:
    try:
        return int(value) if float(value).is_integer() else None
    except (TypeError, ValueError, OverflowError):
        return None


def is_counted_from_scratch(result: Mapping[str, Any]) -> bool:
    """Whether Ray restored no iteration for this run, and neither the trial nor this package set one."""
    is_rays_count = result.get("training_iteration") == result.get("iterations_since_restore")
    return is_rays_count and "resume_note" not in result


def reports_before(value: int, earlier: Sequence[int]) -> int | None:
    """How many reports come before `value`, on the counter whose first reports were `earlier`.

    None unless all of them are whole strides apart. So a number that merely varies, such as the length
    of an episode, is not taken for progress.
    """
    first = earlier[0]
    stride = earlier[1] - first if len(earlier) > 1 else first or 1
    if stride <= 0 or value < first or any(a >= b for a, b in pairwise(earlier)):
        return None
    if any((each - first) % stride for each in (*earlier, value)):
        return None
    return (value - first) // stride


def has_gone_on(first: Mapping[str, Any], previous: Mapping[str, Any], result: Mapping[str, Any]) -> bool:
    """For three results of a log: whether the last one follows `previous`, though Ray counts it as 1."""
    if result.get("training_iteration") != 1 or not is_counted_from_scratch(result):
        return False
    for name in USUAL_COUNTERS:
        start, before, now = (whole_number(each.get(name)) for each in (first, previous, result))
        if start is None or before is None or now is None:
            continue
        if (
            now > before >= start
            and reports_before(before, [start]) is not None
            and reports_before(now, [start])
        ):
            return True
    return False
