"""Finds the arrays that a trainable holds in memory, such as its data and the indices of its split.

A program that draws them at each start, unseeded, trains on other data after every resume. Its results
then look like noise, and its checkpoints do not show the cause.
"""

import sys
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import xxhash

from tune_resume.check.values import Key, Value

MIN_NUMBERS = 32  # a smaller array may stay the same through a step by chance
MAX_NUMBERS = 4096  # of each array
MAX_OBJECTS = 5000
MAX_ITEMS = 64  # a longer container is not searched
MAX_DEPTH = 4
_NOT_THE_USERS = ("ray", "tune_resume", "threading")


def function_variables(runner_module: str) -> dict[str, Any]:
    """The local variables of the newest thread in which `runner_module` runs a user's function."""
    frames = sys._current_frames()
    for thread in reversed(threading.enumerate()):
        stack = list(_callers(frames.get(thread.ident or 0)))
        if any(_module_of(frame) == runner_module for frame in stack):
            users = [frame for frame in stack if _module_of(frame).partition(".")[0] not in _NOT_THE_USERS]
            return {name: value for frame in users for name, value in frame.f_locals.items()}
    return {}


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def input_values(variables: Mapping[str, Any]) -> dict[Key, Value]:
    """A fingerprint of each array within a few attributes of the variables. It changes nothing."""
    values: dict[Key, Value] = {}
    seen: set[int] = set()
    waiting = deque((name, value, MAX_DEPTH) for name, value in variables.items() if _is_public(name))
    while waiting and len(seen) < MAX_OBJECTS:
        name, value, depth = waiting.popleft()
        if id(value) in seen or isinstance(value, (str, int, float, type, ModuleType, FunctionType)):
            continue
        seen.add(id(value))
        # Any object may be there, and reading it may raise anything. Such an object is not compared.
        with suppress(Exception):
            if (sample := _sample(value)) is not None:
                digest = xxhash.xxh3_128_hexdigest(sample.tobytes())
                values[Key("input", name)] = Value(
                    "an array that is made at the start", digest, is_array=True
                )
            elif depth:
                waiting.extend((name + label, part, depth - 1) for label, part in _parts(value))
    return values


def _sample(value: Any) -> np.ndarray | None:
    """Numbers from all over an array, a tensor or a list of indices."""
    if isinstance(value, list) and len(value) >= MIN_NUMBERS and type(value[0]) is int:
        return np.array(value[:: 1 + len(value) // MAX_NUMBERS], np.int64)
    if isinstance(value, np.ndarray) and value.size >= MIN_NUMBERS and value.dtype.kind in "biuf":
        return np.asarray(value[_spread_over(value.shape)])
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor) and value.numel() >= MIN_NUMBERS:
        return value.detach()[_spread_over(value.shape)].cpu().double().numpy()
    return None


def _spread_over(shape: tuple[int, ...]) -> tuple[slice, ...]:
    per_axis = round(MAX_NUMBERS ** (1 / len(shape)))
    return tuple(slice(None, None, 1 + length // per_axis) for length in shape)


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, (dict, list, tuple)):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [(f"[{key!r}]", part) for key, part in items] if len(value) <= MAX_ITEMS else []
    return [(f".{name}", part) for name, part in getattr(value, "__dict__", {}).items() if _is_public(name)]


def _is_public(name: str) -> bool:
    return not name.startswith("_")
