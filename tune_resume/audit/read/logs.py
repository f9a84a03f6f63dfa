"""Read a trial's `result.json` or `progress.csv` into a learning curve and its discontinuities."""

import csv
import math
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import jiter

from tune_resume.audit.read.files import MAX_LINE, Malformed, line_batches, parse_json
from tune_resume.audit.read.row_order import order_by_time
from tune_resume.check.counters import has_gone_on
from tune_resume.experiment.ray_files import RESULTS
from tune_resume.storage.path import StoragePath

ITERATION = "training_iteration"
SINCE_RESTORE = "iterations_since_restore"
MAX_BAD_LINES = 1000
MAX_INTEGER = 2**53  # the largest that a float holds exactly
UNREPORTED = object()  # a metric is not in the result at all, which differs from a value of None
# What Ray adds to every result, as opposed to what the trial measured.
_RAY_KEYS = re.compile(
    r"training_iteration|timestamp|pid|date|hostname|node_ip|warmup_time|experiment_(id|tag)|trial_id"
    r"|(time|timesteps|episodes|iterations)_(total|this_iter|since_restore)(_s)?|(config|hyperband_info)/.*"
)
_TEXT_COLUMNS = {"trial_id", "experiment_id", "experiment_tag", "hostname"}
_CSV_CONSTANTS = {"": None, "true": True, "false": False}

Result = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Discontinuity:
    """A point in a log where the trial was restored, restarted or given another checkpoint."""

    index: int  # in the curve, of the first result after it
    experiment_ids: tuple[str, str] | None  # before and after, if the id changed
    has_restored_from: bool
    config_changed: bool


@dataclass(slots=True)
class Log:
    name: str = RESULTS
    metric: str | None = None  # what `scores` holds: the metric asked for, or else the first one reported
    iterations: "array[int]" = field(default_factory=lambda: array("q"))
    scores: "array[float]" = field(default_factory=lambda: array("d"))  # NaN where there is no number
    times: "array[float]" = field(default_factory=lambda: array("d"))
    discontinuities: list[Discontinuity] = field(default_factory=list)
    resume_notes: list[str] = field(default_factory=list)
    first_result: Result = field(default_factory=dict)
    last_result: Result = field(default_factory=dict)
    last_metric_value: Any = UNREPORTED  # from the last result that has the metric
    bad_lines: int = 0
    damage: str | None = None  # the first thing wrong, such as "line 3 is not valid JSON"
    only_last_line_is_bad: bool = False
    was_reordered: bool = False  # its rows were read in the order of their timestamps, not of the file

    @property
    def last_iteration(self) -> int | None:
        return int(self.last_result[ITERATION]) if self.last_result else None

    def iterations_around(self, discontinuity: Discontinuity) -> tuple[int, int]:
        """The iterations just before and just after it."""
        return self.iterations[discontinuity.index - 1], self.iterations[discontinuity.index]

    def add(self, result: Result, line: int) -> None:
        """This runs for every line of every log, so the usual types are handled without a function call."""
        iteration = result.get(ITERATION)
        if type(iteration) is not int or not 0 <= iteration < MAX_INTEGER:
            number = to_float(iteration)
            if not (0 <= number < MAX_INTEGER and number.is_integer()):
                self.reject(line, f"has no valid integer as its {ITERATION}")
                return
            iteration = int(number)
        previous = self.last_result
        self.last_result = result
        self.only_last_line_is_bad = False
        if "resume_note" in result and result["resume_note"]:
            self.resume_notes.append(str(result["resume_note"]))

        if not self.iterations:
            self.first_result = result
            self.metric = self.metric or next(iter(reported_metrics(result)), None)
        elif (
            iteration != self.iterations[-1] + 1
            or result.get(SINCE_RESTORE) == 1
            or result.get("experiment_id") != previous.get("experiment_id")
        ):
            if _is_duplicate(result, iteration, self.iterations[-1]):
                return
            if not _is_same_run(previous, result) and not has_gone_on(self.first_result, previous, result):
                self.discontinuities.append(_discontinuity(len(self.iterations), previous, result))

        score = result.get(self.metric or "")
        if type(score) is float:
            self.last_metric_value = score
        else:
            value = look_up(result, self.metric or "")
            if value is not UNREPORTED:
                self.last_metric_value = value
            score = to_float(value)
        time = result.get("timestamp")
        self.iterations.append(iteration)
        self.scores.append(score)
        self.times.append(time if type(time) is int and 0 < time < MAX_INTEGER else to_float(time))

    def reject(self, line: int, reason: str) -> None:
        self.only_last_line_is_bad = self.bad_lines == 0  # until another line follows
        self.bad_lines += 1
        self.damage = self.damage or f"line {line} {reason}"
        if self.bad_lines >= MAX_BAD_LINES:
            raise Malformed(f"{self.damage}; reading stopped after {MAX_BAD_LINES:,} such lines")


@dataclass(slots=True)
class _Rows(Log):
    """Keeps each row with its line number, so that the rows can be read in another order."""

    rows: list[tuple[Result, int]] = field(default_factory=list)

    def add(self, result: Result, line: int) -> None:
        Log.add(self, result, line)
        if self.last_result is result:  # it was not rejected
            self.rows.append((result, line))


def _is_duplicate(result: Result, iteration: int, previous_iteration: int) -> bool:
    if result.get("redelivered"):
        return iteration <= previous_iteration
    # Some versions of Ray log the last result a second time, marked as done.
    return bool(result.get("done")) and iteration == previous_iteration


def _is_same_run(previous: Result, result: Result) -> bool:
    """A stock trial may report its own iteration, say from 1 for each fold, while Ray keeps counting."""
    if "redelivered" in result or result.get("experiment_id") != previous.get("experiment_id"):
        return False
    return to_float(result.get(SINCE_RESTORE)) == to_float(previous.get(SINCE_RESTORE)) + 1


def _discontinuity(index: int, previous: Result, result: Result) -> Discontinuity:
    old_id, new_id = previous.get("experiment_id"), result.get("experiment_id")
    id_changed = old_id and new_id and old_id != new_id
    return Discontinuity(
        index,
        experiment_ids=(str(old_id), str(new_id)) if id_changed else None,
        has_restored_from=bool(result.get("restored_from")),
        config_changed=_config_text(previous) != _config_text(result),
    )


def _config_text(result: Result) -> str:
    """A function in a config is logged with its address, which differs in every process. Remove it."""
    return re.sub(r" at 0x\w+", "", repr(result.get("config")))


def to_float(value: Any) -> float:
    """NaN if it is not a number. Ray logs a NumPy or torch NaN as null, and some numbers as text."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def look_up(result: Result, metric: str) -> Any:
    """A metric by its flat name, such as `env_runners/episode_return_mean`, or `UNREPORTED`."""
    value: Any = result
    while isinstance(value, dict):
        if metric in value:
            return value[metric]
        outer_key, _, metric = metric.partition("/")
        value = value.get(outer_key)
    return UNREPORTED


def reported_metrics(result: Result) -> dict[str, float]:
    """The floats that the trial itself reported."""
    return {
        name: value
        for name, value in result.items()
        if type(value) is float and not _RAY_KEYS.fullmatch(name)
    }


def read_log(file: StoragePath, metric: str | None) -> Log:
    log = Log(file.name, metric)
    try:
        _read_rows(file, log)
        if _goes_back_in_time(log):
            return _read_in_order_of_time(file, metric) or log
    except (Malformed, csv.Error) as error:
        log.damage, log.only_last_line_is_bad = str(error), False
    except RecursionError:  # a value can be shallow enough to parse, yet too deep to compare or print
        log.damage, log.only_last_line_is_bad = "holds a value that is nested too deeply", False
    return log


def _read_rows(file: StoragePath, log: Log) -> None:
    if log.name == RESULTS:
        _read_json(file, log)
    else:
        _read_csv(file, log)


def _goes_back_in_time(log: Log) -> bool:
    """Whether an earlier iteration follows a later one, and has an earlier timestamp too."""
    indexes = (discontinuity.index for discontinuity in log.discontinuities)
    return any(log.iterations[i] < log.iterations[i - 1] and log.times[i] < log.times[i - 1] for i in indexes)


def _read_in_order_of_time(file: StoragePath, metric: str | None) -> Log | None:
    read = _Rows(file.name, metric)
    _read_rows(file, read)
    order = order_by_time(
        [to_float(result[ITERATION]) for result, _ in read.rows],
        [to_float(result.get("timestamp")) for result, _ in read.rows],
    )
    if order is None:
        return None
    log = Log(file.name, metric, bad_lines=read.bad_lines, damage=read.damage, was_reordered=True)
    for row in order:
        log.add(*read.rows[row])
    return log


def _read_json(file: StoragePath, log: Log) -> None:
    first_line = 1
    for lines in line_batches(file):
        if results := _parse_batch(lines):
            for line_number, result in enumerate(results, first_line):
                log.add(result, line_number)
        else:
            for line_number, line in enumerate(lines, first_line):
                _add_json_line(log, line, line_number)
        first_line += len(lines)


def _parse_batch(lines: list[str]) -> list[Result] | None:
    """Parse all the lines in one call. None unless each is one JSON object.

    Parsing is most of an audit's time. jiter is three times as fast as `json`, and unlike other fast
    parsers it reads the NaN and the long integers that Ray logs.
    """
    try:
        results: list[Result] = jiter.from_json(f"[{','.join(lines)}]".encode())
    except ValueError:
        return None
    return results if len(results) == len(lines) and set(map(type, results)) == {dict} else None


def _add_json_line(log: Log, line: str, line_number: int) -> None:
    if not line.strip():
        return
    try:
        result = parse_json(line)
    except Malformed as error:
        log.reject(line_number, str(error))
        return
    if isinstance(result, dict):
        log.add(result, line_number)
    else:
        log.reject(line_number, "is not one JSON object")


def _read_csv(file: StoragePath, log: Log) -> None:
    csv.field_size_limit(MAX_LINE)
    lines: Iterator[str] = chain.from_iterable(line_batches(file))
    first_line = next(lines, None)
    if first_line is None:
        return
    # A spreadsheet saves with its locale's delimiter, which is a semicolon where the decimal mark is a
    # comma. Take the commonest: `csv.Sniffer` picks the comma whenever a column's name contains one.
    delimiter = max(",;\t", key=first_line.count)
    decimal_mark = "," if delimiter == ";" else "."
    reader = csv.reader(chain([first_line], lines), delimiter=delimiter, skipinitialspace=True)
    header = next(reader) if ITERATION in first_line.lower() else []
    columns = [_column_name(cell, log.metric) for cell in header]
    if ITERATION not in columns:
        raise Malformed(f"has no {ITERATION} column in line 1, which must be the header, in UTF-8")
    for cells in reader:
        is_blank = not any(cell.strip() for cell in cells)
        if is_blank or cells == header:  # older Rays repeat the header
            continue
        extra_cells = cells[len(columns) :]
        if len(cells) < len(columns) or any(extra_cells):
            log.reject(reader.line_num, f"has {len(cells)} fields, and the header {len(columns)}")
            continue
        pairs = zip(columns, cells, strict=False)
        log.add({column: _cell_value(column, cell, decimal_mark) for column, cell in pairs}, reader.line_num)


def _column_name(cell: str, metric: str | None) -> str:
    """The metric and Ray's own columns are recognised in upper or lower case."""
    name = cell.strip()
    lowered = name.lower()
    if metric and lowered == metric.lower():
        return metric
    return lowered if _RAY_KEYS.fullmatch(lowered) or lowered == "done" else name


def _cell_value(column: str, cell: str, decimal_mark: str) -> Any:
    if column in _TEXT_COLUMNS:
        return cell.strip()
    try:
        return float(cell.replace(decimal_mark, "."))
    except ValueError:
        return _CSV_CONSTANTS.get(cell.strip().lower(), cell)
