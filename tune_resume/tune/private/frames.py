"""Finds Ray's own functions among the callers, for what Ray passes to neither scheduler nor function."""

import inspect
from collections.abc import Iterator
from types import FrameType


def ray_frames(function_name: str) -> Iterator[FrameType]:
    """The calls under way of Ray Tune's functions of that name, innermost first."""
    frame = inspect.currentframe()
    while frame:
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name == function_name and module.startswith("ray.tune."):
            yield frame
        frame = frame.f_back
