"""A trial's `result.json` or `progress.csv`, reduced to a curve and the seams in it."""

import csv
import math
import re
from array import array
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from tune_resume.audit.files import MAX_LINE, Malformed, line_batches, parse_json
from tune_resume.storage.path import StoragePath

JSON_LOG, CSV_LOG = "result.json", "progress.csv"
ITERATION, SINCE_RESTORE = "training_iteration", "iterations_since_restore"
MAX_BAD_LINES = 1000
UNREPORTED = object()
# What Ray adds to every result, as opposed to what the trial measured.
_BOOKKEEPING = re.compile(
    r"training_iteration|timestamp|pid|date|hostname|node_ip|warmup_time|experiment_(id|tag)|trial_id"
    r"|(time|timesteps|episodes|iterations)_(total|this_iter|since_restore)(_s)?|(config|hyperband_info)/.*"
)
_TEXT_COLUMNS = {"trial_id", "experiment_id", "experiment_tag", "hostname"}
_CELLS = {"": None, "true": True, "false": False}

Row = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Seam:
    """Two neighbouring results that do not come from one unbroken run of steps."""

    row: int  # the later one's position in the curve
    ids: tuple[str, str] | None  # the `experiment_id` before and after, if it changed
    restored_from: bool
    config_changed: bool


@dataclass(slots=True)
class Log:
    name: str = JSON_LOG
    metric: str | None = None  # what `scores` holds; the first measure, unless one was asked for
    iterations: "array[int]" = field(default_factory=lambda: array("q"))
    scores: "array[float]" = field(default_factory=lambda: array("d"))  # NaN where there is no number
    times: "array[float]" = field(default_factory=lambda: array("d"))
    seams: list[Seam] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    last: Row = field(default_factory=dict)
    last_value: Any = UNREPORTED  # of the metric, which not every row need have
    bad_lines: int = 0
    damage: str | None = None  # the first, completing "<file> ..."
    only_tail_is_bad: bool = False

    @property
    def last_iteration(self) -> int | None:
        return int(self.last[ITERATION]) if self.last else None

    def add(self, row: Row, line: int) -> None:
        iteration = row.get(ITERATION)
        if type(iteration) is not int or not 0 <= iteration < 2**53:
            if not (0 <= (whole := number(iteration)) < 2**53 and whole.is_integer()):
                return self.reject(line, f"has no whole number as its {ITERATION}")
            iteration = int(whole)
        before, self.last, self.only_tail_is_bad = self.last, row, False
        if "resume_note" in row and row["resume_note"]:
            self.notes.append(str(row["resume_note"]))
        if not self.iterations:
            self.metric = self.metric or next(iter(measures(row)), None)
        elif (
            iteration != self.iterations[-1] + 1
            or row.get(SINCE_RESTORE) == 1
            or row.get("experiment_id") != before.get("experiment_id")
        ):
            # Some versions of Ray log the last result a second time, marked as done.
            again = row.get("redelivered") or (row.get("done") and iteration == self.iterations[-1])
            if again and iteration <= self.iterations[-1]:
                return None
            # A stock trial may report its own iteration, say once more for each fold. Ray counts on.
            counts_on = number(row.get(SINCE_RESTORE)) == number(before.get(SINCE_RESTORE)) + 1
            if (
                "redelivered" in row
                or row.get("experiment_id") != before.get("experiment_id")
                or not counts_on
            ):
                self.seams.append(_seam(len(self.iterations), before, row))
        score, time = row.get(self.metric or ""), row.get("timestamp")
        self.iterations.append(iteration)
        if type(score) is float:
            self.last_value = score
        else:
            if (value := look_up(row, self.metric or "")) is not UNREPORTED:
                self.last_value = value
            score = number(value)
        self.scores.append(score)
        self.times.append(time if type(time) is int and 0 < time < 2**53 else number(time))
        return None

    def reject(self, line: int, why: str) -> None:
        self.only_tail_is_bad = not self.bad_lines
        self.bad_lines += 1
        self.damage = self.damage or f"line {line} {why}"
        if self.bad_lines >= MAX_BAD_LINES:
            raise Malformed(f"{self.damage}; reading stopped after {MAX_BAD_LINES:,} such lines")


def _seam(position: int, before: Row, row: Row) -> Seam:
    old, new = before.get("experiment_id"), row.get("experiment_id")
    # A function in a config is logged with its address, which differs under every driver.
    configs = {re.sub(r" at 0x\w+", "", repr(each.get("config"))) for each in (before, row)}
    ids = (str(old), str(new)) if old and new and old != new else None
    return Seam(position, ids, bool(row.get("restored_from")), len(configs) > 1)


def number(value: object) -> float:
    """NaN for what is no number. Ray logs a NumPy or torch NaN as null, and some numbers as text."""
    try:
        return float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return math.nan


def look_up(row: Row, metric: str) -> Any:
    """A metric by its flat name, such as `env_runners/episode_return_mean`, or `UNREPORTED`."""
    value: Any = row
    while isinstance(value, dict):
        if metric in value:
            return value[metric]
        head, _, metric = metric.partition("/")
        value = value.get(head)
    return UNREPORTED


def measures(row: Row) -> dict[str, float]:
    return {k: v for k, v in row.items() if type(v) is float and not _BOOKKEEPING.fullmatch(k)}


def read_log(file: StoragePath, metric: str | None) -> Log:
    log = Log(file.name, metric)
    try:
        (_read_json if file.name == JSON_LOG else _read_csv)(file, log)
    except (Malformed, csv.Error) as error:
        log.damage, log.only_tail_is_bad = str(error), False
    except RecursionError:  # parsed by a hair's breadth
        log.damage, log.only_tail_is_bad = "holds a value that is nested too deeply", False
    return log


def _read_json(file: StoragePath, log: Log) -> None:
    first = 1
    for lines in line_batches(file):
        rows = []
        with suppress(Malformed):  # one call for the batch takes half the time of one a line
            rows = parse_json(f"[{','.join(lines)}]")
        if len(rows) == len(lines) and set(map(type, rows)) == {dict}:
            for position, row in enumerate(rows, first):
                log.add(row, position)
        else:
            for position, line in enumerate(lines, first):
                _add_line(log, line, position)
        first += len(lines)


def _add_line(log: Log, line: str, position: int) -> None:
    if not line.strip():
        return
    try:
        row = parse_json(line)
    except Malformed as error:
        log.reject(position, str(error))
    else:
        if isinstance(row, dict):
            log.add(row, position)
        else:
            log.reject(position, "is not one JSON object")


def _read_csv(file: StoragePath, log: Log) -> None:
    csv.field_size_limit(MAX_LINE)
    lines: Iterator[str] = chain.from_iterable(line_batches(file))
    if (top := next(lines, None)) is None:
        return
    delimiter = max(",;\t", key=top.count)  # a spreadsheet saves with its locale's
    point = "," if delimiter == ";" else "."  # and uses semicolons where the comma is the decimal mark
    table = csv.reader(chain([top], lines), delimiter=delimiter, skipinitialspace=True)
    header = next(table) if ITERATION in top.lower() else []
    names = [_column(cell, log.metric) for cell in header]
    if ITERATION not in names:
        raise Malformed(f"has no {ITERATION} column in line 1, which must be the header, in UTF-8")
    for cells in table:
        if cells == header or not any(cell.strip() for cell in cells):  # older Rays repeat the header
            continue
        if len(cells) < len(names) or any(cells[len(names) :]):
            log.reject(table.line_num, f"has {len(cells)} fields, and the header {len(names)}")
        else:
            log.add(
                {n: _value(n, cell, point) for n, cell in zip(names, cells, strict=False)}, table.line_num
            )


def _column(cell: str, metric: str | None) -> str:
    name, lowered = cell.strip(), cell.strip().lower()
    if metric and lowered == metric.lower():
        return metric
    return lowered if _BOOKKEEPING.fullmatch(lowered) or lowered == "done" else name


def _value(column: str, cell: str, point: str) -> Any:
    if column in _TEXT_COLUMNS:
        return cell.strip()
    try:
        return float(cell.replace(point, "."))
    except ValueError:
        return _CELLS.get(cell.strip().lower(), cell)
