"""Keeps `training_iteration` counting for a trial that resumes from checkpoints outside Tune."""

from bisect import bisect_left
from dataclasses import dataclass, field

from tune_resume.check.counters import USUAL_COUNTERS, is_counted_from_scratch, reports_before, whole_number
from tune_resume.log import logger
from tune_resume.search.trials import Result
from tune_resume.search.tune_events import LogsRead

ITERATION = "training_iteration"


@dataclass
class _Count:
    offset: int = 0  # the iterations before the trial's current run
    counters: dict[str, list[int]] = field(default_factory=dict)  # the value of each, by iteration


class IterationNumbering:
    def __init__(self, time_attr: str) -> None:
        self._time_attr = time_attr
        self._names = [name for name in dict.fromkeys((time_attr, *USUAL_COUNTERS)) if name != ITERATION]
        self._counts: dict[str, _Count] = {}
        self._has_warned = False

    def renumber(self, trial_id: str, result: Result) -> None:
        """Change the result in place, before Ray ranks or logs it."""
        if ITERATION not in result or not is_counted_from_scratch(result):
            return
        count = self._counts.setdefault(trial_id, _Count())
        if result[ITERATION] == 1:
            count.offset = self._iterations_before(trial_id, result)
        result[ITERATION] += count.offset
        self._remember(trial_id, result)

    def remember_logs(self, event: LogsRead) -> None:
        for trial_id, log in event.logs.items():
            for row in log.rows:
                if "resume_note" not in row:
                    self._remember(trial_id, row)

    def _remember(self, trial_id: str, result: Result) -> None:
        counters = self._counts.setdefault(trial_id, _Count()).counters
        for name in self._names:
            value, values = whole_number(result.get(name)), counters.setdefault(name, [])
            if value is not None and len(values) == result[ITERATION] - 1:
                values.append(value)

    def _iterations_before(self, trial_id: str, result: Result) -> int:
        """0 unless a counter shows that the trial has gone on."""
        for name, earlier in self._counts[trial_id].counters.items():
            value = whole_number(result.get(name))
            if earlier and value is not None and (reports := reports_before(value, earlier)):
                if value > earlier[-1] and reports > (reports_before(earlier[-1], earlier) or 0) + 1:
                    self._warn_of_gap(trial_id, name, earlier[-1], value)
                return bisect_left(earlier, value)
        return 0

    def _warn_of_gap(self, trial_id: str, name: str, before: int, after: int) -> None:
        if self._time_attr == ITERATION and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Trial %s went from %s %d to %d without reporting what lies between, so it has trained for "
                "longer than its training_iteration says. Give the scheduler time_attr=%r.",
                *(trial_id, name, before, after, name),
            )
