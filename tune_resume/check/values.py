"""What one run of one step gave, in a form that is small enough to send between processes."""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import numpy as np
import xxhash

from tune_resume.check.names import BOOKKEEPING_KEYS
from tune_resume.storage.json_data import to_json

MAX_NUMBERS = 256  # a larger array is reduced to this many
MAX_SHOWN = 80  # characters
_HOUR_S, _DAY_S = 3600, 86_400

Place = Literal["result", "attribute", "file", "input"]


class Key(NamedTuple):
    place: Place
    name: str


@dataclass(frozen=True)
class Value:
    shown: str
    digest: str  # equal if the values are
    numbers: Any = None  # a flat array to measure distances with, or None
    is_array: bool = False  # a tensor or an array with several elements
    is_float: bool = False
    is_coarse: bool = True  # a count, a ratio of counts, a rounded number or no number at all
    is_opaque: bool = False  # a pickle, whose bytes may differ between equal values


ABSENT = Value("absent", "absent")


@dataclass
class Observation:
    """The step's result, and what the checkpoint after it holds."""

    values: dict[Key, Value] = field(default_factory=dict)
    seconds: float = 0.0  # that the step took

    def get(self, key: Key) -> Value:
        return self.values.get(key, ABSENT)

    def to_json(self) -> dict[str, Any]:
        values = [[key, to_json(asdict(value))] for key, value in self.values.items()]
        return {"values": values, "seconds": self.seconds}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Observation":
        return cls({Key(*key): Value(**fields) for key, fields in data["values"]}, data["seconds"])


@dataclass
class Run:
    """The straight run begins with the step before the save. A resumed run begins after it."""

    steps: list[Observation]
    read_checkpoint: bool = True  # false if a resumed function never opened the checkpoint that it was given


def result_values(result: Mapping[str, Any]) -> dict[Key, Value]:
    reported = to_json({key: value for key, value in result.items() if key not in BOOKKEEPING_KEYS})
    return {Key("result", name): plain_value(value) for name, value in _flatten(reported, "")}


def _flatten(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flatten(item, f"{name}/{key}" if name else key)
    elif isinstance(value, list) and any(isinstance(item, (dict, list)) for item in value):
        for index, item in enumerate(value):
            yield from _flatten(item, f"{name}[{index}]")
    else:
        yield name, value


def plain_value(value: Any, shown: str | None = None) -> Value:
    """From a number, a string or a list of them."""
    text = repr(value)
    shown = shown or f"{text:.{MAX_SHOWN}}"
    digest = xxhash.xxh3_128_hexdigest(text.encode())
    items = value if isinstance(value, list) else [value]
    if not items or not all(_is_number(item) for item in items):
        return Value(shown, digest)
    if _is_timestamp(items[-1]):
        return Value(shown, "timestamp")
    numbers = np.array(items, np.float64)
    is_float = any(isinstance(item, (float, np.floating)) for item in items)
    return Value(shown, digest, numbers, is_float=is_float, is_coarse=_are_coarse(numbers))


def array_value(arrays: list[np.ndarray], shown: str, in_full: bool = False) -> Value:
    """From the flat arrays of one attribute. `in_full` keeps every number, for an element-wise tolerance."""
    digest = xxhash.xxh3_128()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    floats = [array for array in arrays if array.dtype.kind == "f" and array.size]
    if not floats:
        return Value(shown, digest.hexdigest(), is_array=True)
    numbers = np.concatenate(floats if in_full else [_reduce(array) for array in floats])
    is_coarse = all(_are_coarse(array) for array in floats)
    return Value(shown, digest.hexdigest(), numbers, numbers.size > 1, is_float=True, is_coarse=is_coarse)


def _reduce(array: np.ndarray) -> np.ndarray:
    """A random projection of each block, which keeps distances about the same and misses no element."""
    if array.size <= MAX_NUMBERS:
        return array.astype(np.float64)
    length = math.ceil(array.size / MAX_NUMBERS)
    weights = np.random.default_rng(0).standard_normal(length) / math.sqrt(length)
    blocks = (array[start : start + length] for start in range(0, array.size, length))
    # A mask of -inf must not hide the numbers beside it.
    return np.array([np.where(np.isfinite(block), block, 0) @ weights[: block.size] for block in blocks])


def _is_number(value: object) -> bool:
    if isinstance(value, int):
        return not isinstance(value, bool) and abs(value) < 2**63
    return isinstance(value, (float, np.floating, np.integer))


def _is_timestamp(number: float) -> bool:
    """The time of day, in seconds or a smaller unit, or the machine's uptime."""
    uptime = time.perf_counter()
    if uptime > _DAY_S and isinstance(number, float) and 0 <= uptime - number < _HOUR_S:
        return True  # a shorter one varies too much between runs to be taken for rounding
    return any(abs(float(number) / unit - time.time()) < _DAY_S for unit in (1, 1e3, 1e6, 1e9))


def _are_coarse(numbers: np.ndarray) -> bool:
    sample = numbers[:: max(1, numbers.size // 8)].tolist()
    return all(map(_is_coarse, [*sample, float(numbers[-1]), float(numbers.max())]))


def _is_coarse(number: float) -> bool:
    """Whether it is a ratio of small integers, to the precision that it was computed in."""
    if not math.isfinite(number) or number.is_integer():
        return True
    if math.isclose(Fraction(number).limit_denominator(100_000), number, rel_tol=1e-14):
        return True
    if float(np.float32(number)) != number:
        return False
    nearby = (Fraction(number).limit_denominator(1000), round(number, 4))
    return any(math.isclose(simple, number, rel_tol=1.2e-7) for simple in nearby)


def distance(a: Value, b: Value) -> float:
    """Relative to the larger of the two. 1 if they differ and there is nothing to measure."""
    if a.digest == b.digest:
        return 0.0
    if a.numbers is None or b.numbers is None or len(a.numbers) != len(b.numbers):
        return 1.0
    x, y = np.asarray(a.numbers, np.float64), np.asarray(b.numbers, np.float64)
    finite = np.isfinite(x) & np.isfinite(y)
    if not np.array_equal(x[~finite], y[~finite], equal_nan=True):
        return 1.0
    x, y = x[finite], y[finite]
    scale = max(np.abs(x).max(initial=0), np.abs(y).max(initial=0))
    return float(np.abs(x / scale - y / scale).max()) if scale else 0.0


def are_close(a: Value, b: Value, tolerance: float) -> bool:
    """The tolerance is relative and absolute, and applies to floats only."""
    if not (a.is_float and b.is_float) or len(a.numbers) != len(b.numbers):
        return False
    return bool(np.allclose(a.numbers, b.numbers, rtol=tolerance, atol=tolerance, equal_nan=True))
