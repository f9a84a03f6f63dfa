"""Read how far a trial is from the end of its `result.json`, however long that is."""

import io
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from tune_resume.audit.read.files import Malformed, open_bytes, parse_json
from tune_resume.audit.read.logs import ITERATION, UNREPORTED, Result, look_up, to_float
from tune_resume.storage.path import ABSENT, StoragePath

FIRST_READ = 4 << 10
MAX_READ = 4 << 20


@dataclass(frozen=True, slots=True)
class Latest:
    iteration: int = 0
    time: float = 0  # its `time_attr`
    score: float | None = None  # the last that it reported, if that is finite


def read_latest(log: StoragePath, metric: str | None, time_attr: str) -> Latest | None:
    """None if the log is absent or has no result yet."""
    last, score = None, UNREPORTED
    with suppress(*ABSENT):
        for result in _results_from_the_end(log):
            last = last or result
            if metric is None or (score := look_up(result, metric)) is not UNREPORTED:
                break
    if last is None:
        return None
    return Latest(int(to_float(last[ITERATION])), _finite(look_up(last, time_attr)) or 0, _finite(score))


def _finite(value: object) -> float | None:
    number = to_float(value)
    return number if math.isfinite(number) else None


def _results_from_the_end(log: StoragePath) -> Iterator[Result]:
    """A line that is no result is skipped: the last one may be half written."""
    with open_bytes(log) as stream:
        end, size, partial_line = stream.seek(0, io.SEEK_END), FIRST_READ, b""
        while end > 0 and size <= MAX_READ:
            start = stream.seek(max(0, end - size))
            lines = (stream.read(end - start) + partial_line).splitlines()
            partial_line = lines.pop(0) if start else b""
            for line in filter(None, reversed(lines)):
                try:
                    result = parse_json(line)
                except Malformed:
                    continue
                if isinstance(result, dict) and _finite(result.get(ITERATION)) is not None:
                    yield result
            end, size = start, 4 * size
