"""Compares a step that a trial runs again, after a crash, with what it gave the first time."""

import math
from dataclasses import dataclass

from tune_resume.check.names import describes_the_process, measures_quality
from tune_resume.check.verdict import FAR, FLOAT32_PRECISION, ROUNDING
from tune_resume.search.context import SearchContext
from tune_resume.search.journal_events import ReplayDiffered
from tune_resume.search.numbers import as_number
from tune_resume.search.restarts import ResultKind
from tune_resume.search.trials import Result
from tune_resume.search.tune_events import LogsRead

MAX_STEPS_KEPT = 1000  # for each trial: its latest

Numbers = dict[str, float | None]  # None for one that is not finite


@dataclass(frozen=True)
class _Mismatch:
    event: ReplayDiffered
    size: float  # relative
    is_first_step: bool  # of its replay


class ReplayComparer:
    """With only two runs of a step, a timing cannot be told from a loss by how it varies. So this compares
    the metric and the results that are named like losses, and takes the noise from the resume check.
    """

    def __init__(self, search: SearchContext) -> None:
        self._search = search
        self._first_results: dict[str, dict[int, Numbers]] = {}
        self._reported: set[str] = set()  # trials whose current replay has differed
        self._unjudged: list[_Mismatch] = []

    def _remember(self, trial_id: str, result: Result) -> None:
        steps = self._first_results.setdefault(trial_id, {})
        steps[int(result["training_iteration"])] = self._numbers(result)
        if len(steps) > MAX_STEPS_KEPT:
            del steps[next(iter(steps))]

    def remember_logs(self, event: LogsRead) -> None:
        """A log does not show which rows came before an exploit, so an exploiter's is left out."""
        exploiters = event.scheduler.exploits if event.scheduler else {}
        for trial_id, log in event.logs.items():
            if trial_id not in exploiters:
                for row in log.rows:
                    if row["training_iteration"] not in self._first_results.get(trial_id, ()):
                        self._remember(trial_id, row)

    def forget(self, trial_id: str) -> None:
        """It has ended, or continues from another trial's state."""
        self._first_results.pop(trial_id, None)

    def observe(self, trial_id: str, result: Result, kind: ResultKind) -> None:
        if kind is ResultKind.NEW:
            self._remember(trial_id, result)
            return
        if kind is ResultKind.RESTART:
            self._reported.discard(trial_id)
        if trial_id in self._reported or result.get("redelivered"):
            return
        iteration = int(result["training_iteration"])
        first, again = self._first_results.get(trial_id, {}).get(iteration, {}), self._numbers(result)
        sizes = {key: _distance(first[key], again[key]) for key in first if key in again}
        key = max(sizes, key=lambda name: sizes[name], default=None)
        if key is not None and sizes[key] > ROUNDING:
            self._reported.add(trial_id)
            before = math.nan if first[key] is None else first[key]
            message = (
                f"iteration {iteration} ran again and gave {key}={result[key]}, not {before}. The first "
                "value stays ranked; check_resume can find the cause"
            )
            event = ReplayDiffered(trial_id, message)
            self._unjudged.append(_Mismatch(event, sizes[key], is_first_step=kind is ResultKind.RESTART))

    def record_mismatches(self) -> None:
        """Call it once the check has measured the noise, or will not."""
        verdict = self._search.state.verdict
        for mismatch in self._unjudged:
            if verdict is None or verdict.outcome == "unverified":
                counts = mismatch.size > FAR * FLOAT32_PRECISION
            elif verdict.noise:  # it grows with every step, and the check has measured that of one
                counts = mismatch.is_first_step and mismatch.size > FAR * verdict.noise
            else:
                counts = True
            if counts:
                self._search.state.record(mismatch.event)
        self._unjudged.clear()

    def _numbers(self, result: Result) -> Numbers:
        metric = self._search.settings.get("metric")
        return {
            key: as_number(value)
            for key, value in result.items()
            if isinstance(key, str) and _is_compared(key, metric)
        }


def _is_compared(key: str, metric: str | None) -> bool:
    if key == metric:
        return not describes_the_process(key)
    return measures_quality(key) and not key.startswith("config/")


def _distance(a: float | None, b: float | None) -> float:
    if a == b:
        return 0.0
    if a is None or b is None:
        return 1.0
    return abs(a - b) / max(abs(a), abs(b))
