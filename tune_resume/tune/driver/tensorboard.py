"""Adds to TensorBoard the points that a killed driver had in result.json, but not yet in its event files."""

import re
import struct
from collections.abc import Iterator
from pathlib import Path

from ray.tune.experiment import Trial
from ray.tune.logger import TBXLoggerCallback
from ray.tune.result import TIME_TOTAL_S, TIMESTEPS_TOTAL, TRAINING_ITERATION

from tune_resume.search.numbers import as_number
from tune_resume.search.trials import Result
from tune_resume.storage.path import StoragePath

EVENTS_PREFIX = "events.out.tfevents."
_NOT_PLOTTED = ("config", "pid", "timestamp", TIME_TOTAL_S, TRAINING_ITERATION)  # by Ray's logger
_HEADER_SIZE, _CHECKSUM_SIZE = 12, 4  # of a record: its length and a checksum, its data, another checksum


def complete_curves(trial: Trial, folder: StoragePath, rows: list[Result]) -> None:
    """Stage an event file with the numbers of these flat rows that the files in `folder` lack."""
    stored = sorted(name for name in folder.names() if name.startswith(EVENTS_PREFIX))
    plotted = {point for name in stored for point in _points_in((folder / name).read())}
    missing = list(_unplotted(rows, plotted))
    if not missing:
        return
    staging = Path(trial.local_path)
    for stale in staging.glob(f"{EVENTS_PREFIX}*"):  # an earlier driver's, on this machine
        stale.unlink()
    writer = TBXLoggerCallback()
    for result in missing:
        writer.log_trial_result(0, trial, result)
    writer.log_trial_end(trial)
    # TensorBoard reads files in the order of their names, so this one goes right after the stored ones.
    previous = stored[-1] if stored else f"{EVENTS_PREFIX}{0:010d}"
    [written] = staging.glob(f"{EVENTS_PREFIX}*")
    written.rename(staging / f"{previous}.resumed")


def _unplotted(rows: list[Result], plotted: set[tuple[str, int]]) -> Iterator[Result]:
    for row in rows:
        step = row.get(TIMESTEPS_TOTAL) or row[TRAINING_ITERATION]
        numbers = {
            key: value
            for key, value in row.items()
            if as_number(value) is not None
            and key.partition("/")[0] not in _NOT_PLOTTED
            and (_tag(key), step) not in plotted
        }
        plotted.update((_tag(key), step) for key in numbers)
        if numbers:
            yield {**numbers, TRAINING_ITERATION: step}


def _tag(key: str) -> str:
    return re.sub(r"[^-/\w.]", "_", f"ray/tune/{key}")  # as tensorboardX does


def _points_in(data: bytes) -> Iterator[tuple[str, int]]:
    """The tag and step of each point in an event file, up to where it is cut or damaged."""
    from google.protobuf.message import DecodeError
    from tensorboardX.proto.event_pb2 import Event  # optional, and slow to import

    start = _HEADER_SIZE
    while start <= len(data):
        [size] = struct.unpack_from("<Q", data, start - _HEADER_SIZE)
        if start + size + _CHECKSUM_SIZE > len(data):
            return
        try:
            event = Event.FromString(data[start : start + size])
        except DecodeError:
            return
        yield from ((value.tag, event.step) for value in event.summary.value)
        start += size + _CHECKSUM_SIZE + _HEADER_SIZE
