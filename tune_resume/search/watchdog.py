"""Notices a worker that has stopped answering. It is named in a warning, or killed by `step_timeout_s`."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from tune_resume.log import logger
from tune_resume.search.commands import KillWorker
from tune_resume.search.context import SearchContext
from tune_resume.search.numbers import as_number
from tune_resume.search.trials import Result, Status
from tune_resume.search.tune_events import Tick, TrialFailed

# A wait is overdue at this many times the longest that has ended, and no sooner than the minimum.
OVERDUE_FACTOR = 10
MIN_OVERDUE_S = 30.0
FIRST_OVERDUE_S = 1800.0  # while none has ended
# Of a longer gap between ticks only this much counts: the driver was busy, and an answer may be waiting.
MAX_TICK_GAP_S = 2.0


@dataclass
class _Wait:
    seconds: float = 0.0
    process: str = ""  # such as " (process 12 on node-3)", once this worker has reported
    was_warned_of: bool = False


class _Waits:
    """The driver's waits for one kind of work, by trial."""

    def __init__(self, work: str) -> None:
        self.work = work
        self.current: dict[str, _Wait] = {}
        self._longest_s: float | None = None

    @property
    def overdue_s(self) -> float:
        if self._longest_s is None:
            return FIRST_OVERDUE_S
        return max(MIN_OVERDUE_S, OVERDUE_FACTOR * self._longest_s)

    def note_ended(self, seconds: float) -> None:
        self._longest_s = max(seconds, self._longest_s or 0.0)


class Watchdog:
    def __init__(self, search: SearchContext) -> None:
        self._search = search
        self._steps, self._setups = _Waits("step"), _Waits("setup")  # a save or a restore counts as a step
        self._killed: dict[str, str] = {}  # why, by trial
        self._last_tick: float | None = None

    def on_status_changed(self, trial_id: str, status: Status) -> None:
        # Ray marks a trial whose setup has failed as running, and only then reports the failure.
        if status is not Status.RUNNING:
            self._killed.pop(trial_id, None)
        self._steps.current.pop(trial_id, None)
        setup = self._setups.current.pop(trial_id, None)
        if status is Status.RUNNING:
            self._steps.current[trial_id] = _Wait()
            self._setups.note_ended(setup.seconds if setup else 0.0)

    def on_result(self, trial_id: str, result: Result) -> None:
        # A redelivered result comes at once, but says how long its step took.
        self._steps.note_ended(as_number(result.get("time_this_iter_s")) or 0.0)
        self.on_answer(trial_id)
        if (wait := self._steps.current.get(trial_id)) and "pid" in result:
            wait.process = f" (process {result['pid']} on {result.get('hostname')})"

    def on_answer(self, trial_id: str) -> None:
        if wait := self._steps.current.get(trial_id):
            self._steps.note_ended(wait.seconds)
            self._steps.current[trial_id] = _Wait(process=wait.process)

    def explain(self, failure: TrialFailed) -> TrialFailed:
        """Ray reports a worker that was killed from here like any other that died."""
        return replace(failure, description=self._killed.pop(failure.trial_id, failure.description))

    def on_tick(self, tick: Tick) -> None:
        gap_s = 0.0 if self._last_tick is None else min(tick.now - self._last_tick, MAX_TICK_GAP_S)
        self._last_tick = tick.now
        self._follow_setups(tick.in_setup)
        timeout_s = self._search.options.step_timeout_s
        self._check(self._steps, gap_s, timeout_s)
        # A healthy setup, with its imports and its data, often takes far longer than any step.
        self._check(self._setups, gap_s, timeout_s and max(timeout_s, self._setups.overdue_s))

    def _follow_setups(self, in_setup: Collection[str]) -> None:
        before = self._setups.current
        self._setups.current = {trial_id: before.get(trial_id) or _Wait() for trial_id in in_setup}

    def _check(self, waits: _Waits, gap_s: float, timeout_s: float | None) -> None:
        for trial_id, wait in waits.current.items():
            wait.seconds += gap_s
            if timeout_s and wait.seconds > timeout_s:
                self._killed[trial_id] = (
                    f"its worker{wait.process} was killed by step_timeout_s, "
                    f"{wait.seconds:.0f} s into a {waits.work}"
                )
                wait.seconds, wait.was_warned_of = 0.0, True
                self._search.emit(KillWorker(trial_id))
            elif wait.seconds > waits.overdue_s and not wait.was_warned_of:
                wait.was_warned_of = True
                self._warn(trial_id, wait, waits.work, timeout_s)

    def _warn(self, trial_id: str, wait: _Wait, work: str, timeout_s: float | None) -> None:
        if timeout_s:
            advice = f"It is killed at {timeout_s:.0f} s, by step_timeout_s."
        else:
            advice = (
                "If you kill it, the trial goes on from its checkpoint. The scheduler's step_timeout_s "
                "does that for you."
            )
        logger.warning(
            "Trial %s is %.0f s into a %s, which is far overdue, so its worker%s may be frozen. %s",
            trial_id,
            wait.seconds,
            work,
            wait.process,
            advice,
        )
