"""Describes how a straight (uninterrupted) run and a resumed one differ at one step."""

from typing import Any

import numpy as np

from tune_resume.state.format.listing import list_contents, read_values
from tune_resume.storage.path import StoragePath


def result_differences(straight: dict[str, Any], resumed: dict[str, Any], tolerance: float) -> dict[str, str]:
    """A description for each key whose values differ."""
    differences = {}
    for key in {**straight, **resumed}:
        expected, found = straight.get(key), resumed.get(key)
        if not _are_close(expected, found, tolerance):
            differences[key] = f"the result is {expected!r:.80} straight, {found!r:.80} resumed"
    return differences


def state_differences(straight: StoragePath, resumed: StoragePath, tolerance: float) -> dict[str, str]:
    """A description for each attribute that differs between the two checkpoints."""
    in_straight, in_resumed = list_contents(straight), list_contents(resumed)
    paths = []
    for path in {**in_straight, **in_resumed}:
        is_in_both = path in in_straight and path in in_resumed
        if not is_in_both or in_straight[path].digest != in_resumed[path].digest:
            paths.append(path)
    if tolerance:
        paths = _beyond_tolerance(paths, straight, resumed, tolerance)

    differences = {}
    for path in paths:
        expected = in_straight[path].description if path in in_straight else "absent"
        found = in_resumed[path].description if path in in_resumed else "absent"
        if expected == found:
            differences[path] = f"{expected}, with other values"
        else:
            differences[path] = f"{expected} straight, {found} resumed"
    return differences


def _beyond_tolerance(
    paths: list[str], straight: StoragePath, resumed: StoragePath, tolerance: float
) -> list[str]:
    straight_values, resumed_values = read_values(straight, set(paths)), read_values(resumed, set(paths))
    beyond = []
    for path in paths:
        expected, found = straight_values.get(path), resumed_values.get(path)
        if not expected or not found or not _are_close(expected, found, tolerance):
            beyond.append(path)
    return beyond


def _are_close(a: Any, b: Any, tolerance: float) -> bool:
    """The tolerance applies to floats only. NaN equals NaN."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_are_close(a[key], b[key], tolerance) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(_are_close(x, y, tolerance) for x, y in zip(a, b, strict=True))
    if np.shape(a) == np.shape(b) and _is_float(a) and _is_float(b):
        return bool(np.allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=True))
    return bool(np.array_equal(a, b))


def _is_float(value: Any) -> bool:
    return np.asarray(value).dtype.kind == "f"
