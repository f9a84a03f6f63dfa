"""Reads a number from whatever a trial reported."""

import math
from numbers import Real


def as_number(value: object) -> float | None:
    """A reported value as a finite float, or None."""
    if getattr(value, "shape", None) in ((), (1,)):  # NumPy scalars and arrays, and tensors
        value = value.item()  # type: ignore[attr-defined]
    return float(value) if isinstance(value, Real) and math.isfinite(value) else None
