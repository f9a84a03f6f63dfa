"""`SafeBOHB` and `SafeHyperBand`: synchronous successive halving, decided from the journal."""

import math
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from numbers import Real
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import TrialScheduler

from tune_resume.errors import CannotResume
from tune_resume.log import logger
from tune_resume.search.hyperband.bracket import Score
from tune_resume.search.hyperband.state import HyperBandState, Settings, as_number
from tune_resume.search.journal import Fact
from tune_resume.search.state import Action
from tune_resume.tune.driver.run import Result, Run
from tune_resume.tune.driver.scheduler import GuardedScheduler, require
from tune_resume.tune.private import internals

IDLE_S = 2.0  # with nothing to run and no suggestion for this long, no more trials will come
MAX_RESULTS_WITHOUT_TIME = 1000
MAX_RUNGS_BEFORE_ANY_METRIC = 3
_DECISIONS = {
    Action.RUN: TrialScheduler.CONTINUE,
    Action.WAIT: TrialScheduler.PAUSE,
    Action.STOP: TrialScheduler.STOP,
}


class SafeHyperBand(GuardedScheduler):
    """Takes the arguments of Ray's `HyperBandScheduler`, and fills the same brackets in the same order."""

    _name = "SafeHyperBand"

    def __init__(
        self,
        time_attr: str = "training_iteration",
        metric: str | None = None,
        mode: str | None = None,
        max_t: int = 81,
        reduction_factor: float = 3,
        stop_last_trials: bool = True,
        on_restart: str = "restore",
    ) -> None:
        super().__init__(metric, mode, on_restart)
        whole = isinstance(max_t, Real) and max_t >= 1 and float(max_t).is_integer()
        require(self, "max_t", max_t, whole, "a whole number, 1 or more")
        above_one = isinstance(reduction_factor, Real) and 1.1 <= reduction_factor < math.inf
        require(self, "reduction_factor", reduction_factor, above_one, "a number, 1.1 or more")
        self._time_attr, self._max_t = time_attr, int(max_t)
        self._reduction_factor, self._stop_last_trials = float(reduction_factor), bool(stop_last_trials)

    def _new_run(self, controller: internals.Controller) -> Run:
        if not (self._metric and self._mode):
            raise ValueError(
                f"{self._name} has metric={self._metric!r} and mode={self._mode!r}; it needs both. "
                "Pass them to the scheduler, to tune.run or to TuneConfig."
            )
        settings = Settings(
            self._name,
            self._time_attr,
            self._metric,
            self._mode,
            self._max_t,
            self._reduction_factor,
            self._stop_last_trials,
        )
        return HalvingRun(controller, settings, self._on_restart)


class SafeBOHB(SafeHyperBand):
    """Takes the arguments of Ray's `HyperBandForBOHB`. Works with `TuneBOHB`, any other searcher or none."""

    _name = "SafeBOHB"


class HalvingRun(Run):
    ledger: HyperBandState

    def __init__(self, ray: internals.Controller, settings: Settings, on_restart: str) -> None:
        self._settings = settings
        super().__init__(ray, asdict(settings), on_restart)
        self._cap = 0
        self._resources: set[Any] = set()
        self._latest: dict[str, tuple[int, Any]] = {}  # each trial's last metric, and its iteration
        self._timeless: Counter[str] = Counter()
        self._rungs_without_metric = 0
        self._idle_since: float | None = None

    def new_ledger(self, facts: Iterable[Fact]) -> HyperBandState:
        return HyperBandState(self._settings, facts, self.write)

    def opened(self) -> None:
        self._cap = internals.concurrency_cap(self.teacher.search)
        self._resources.update(trial.placement_group_factory for trial in self.trials.values())
        if any(trial.restore_path for trial in self.trials.values()):
            logger.warning(
                "With restore=, every trial starts at that checkpoint's iteration and passes the rungs below "
                "it in one step. To start from its weights at iteration 0, use initialize_from."
            )
        shapes = "".join(f"\n  {shape}" for shape in self.ledger.shapes)
        logger.info(
            "%s's brackets, as trials at %s:%s", self._settings.scheduler, self._settings.time_attr, shapes
        )

    def admit(self, trial: Trial) -> None:
        super().admit(trial)
        self._resources.add(trial.placement_group_factory)

    def judge(self, trial: Trial, result: Result, fresh: bool) -> str:
        (self._hear if fresh else self._compare)(trial.trial_id, result)
        self.ledger.settle()
        move = self.ledger.next_move(trial.trial_id, result["training_iteration"])
        if move.action is Action.RUN and self.preemption.under_way:
            return TrialScheduler.PAUSE
        if move.save and move.action is not Action.WAIT:  # Ray saves at a pause
            self.save(trial, result, stopping=move.action is Action.STOP)
        return _DECISIONS[move.action]

    def hear_last(self, trial: Trial, result: Result, fresh: bool) -> None:
        is_finalist = self.ledger.entries[trial.trial_id].is_finalist
        if not is_finalist:  # first, so that it does not take a promotion that it cannot use
            self.end_on(trial, result)
        if fresh:
            self._hear(trial.trial_id, result)
        if is_finalist:
            self.end_on(trial, result, must_save=True)
            self.save(trial, result, stopping=True)

    def _hear(self, trial_id: str, result: Result) -> None:
        metric, seat = self._settings.metric, self.ledger.entries[trial_id]
        iteration, at = self.position(result)
        if metric in result:
            self._latest[trial_id] = (iteration, result[metric])
        if at is None:
            self._lacks_time(trial_id)
        else:
            self._timeless.pop(trial_id, None)
            measured_at, value = self._latest.get(trial_id, (-1, None))
            is_new = measured_at > (seat.scores[-1].iteration if seat.scores else -1)
            if self.ledger.report(trial_id, iteration, at, as_number(value) if is_new else None):
                if not is_new:
                    self._rungs_without_metric += 1
                    logger.warning(
                        "Trial %s reached a rung without reporting %r, so it ranks last.", trial_id, metric
                    )
                elif as_number(value) is None:
                    logger.warning(
                        "Trial %s reported %s=%r at a rung, so it ranks last.", trial_id, metric, value
                    )
        # `TuneBOHB` learns only from a result with a budget.
        lessons = [
            {**result, metric: _reported(score), "hyperband_info": {"budget": budget}}
            for score, budget in zip(seat.scores, seat.bracket.shape.times, strict=False)
            if score.iteration == iteration
        ]
        self.teacher.teach(
            trial_id, iteration, lessons or [{**result, "hyperband_info": {}}] * (metric in result)
        )

    def _lacks_time(self, trial_id: str) -> None:
        self._timeless[trial_id] += 1
        what = f"no number for time_attr={self._settings.time_attr!r}"
        if self._timeless[trial_id] == 1 and not self.ledger.entries[trial_id].scores:
            logger.warning("A result of trial %s has %s, so it reaches no rung.", trial_id, what)
        if self._timeless[trial_id] >= MAX_RESULTS_WITHOUT_TIME:
            self.ledger.end(
                trial_id, "quarantined", f"{MAX_RESULTS_WITHOUT_TIME} results in a row had {what}"
            )

    def _compare(self, trial_id: str, result: Result) -> None:
        metric = self._settings.metric
        ranked = {
            s.value
            for s in self.ledger.entries[trial_id].scores
            if s.iteration == result["training_iteration"]
        }
        if ranked and metric in result and as_number(result[metric]) not in ranked:
            message = (
                f"iteration {result['training_iteration']} ran again and gave {metric}={result[metric]}, "
                f"not {ranked.pop()}. The first value stays ranked; check_resume can find the cause"
            )
            self.ledger.record("recovered", trial=trial_id, message=message)

    def recall(self, logs: dict[str, list[Result]]) -> None:
        ledger, settings = self.ledger, self._settings
        for trial_id, rows in logs.items():
            # A power cut can take rows that the journal has, and a torn journal facts that the log has.
            inherited = ledger.trials[trial_id].judged_iteration < 0  # from the trial that it replaced
            ranked = [
                {"training_iteration": s.iteration, settings.metric: _reported(s), settings.time_attr: s.time}
                for s in ledger.entries[trial_id].scores
                if not inherited
            ]
            by_iteration = {int(row["training_iteration"]): row for row in [*ranked, *rows]}
            self._check_whole(trial_id, by_iteration)
            for iteration in sorted(by_iteration):
                self.guard.recall(trial_id, *self.position(by_iteration[iteration]))
                self._hear(trial_id, {"config": self.trials[trial_id].config, **by_iteration[iteration]})
        for trial_id in logs:
            if self.trials[trial_id].status == Trial.ERROR:
                ledger.end(trial_id, "failed", "see its error.txt")
        self.settle()
        for trial_id, rows in logs.items():
            seat = ledger.entries[trial_id]
            if seat.dropped and rows and rows[-1]["training_iteration"] > seat.scores[seat.rung].iteration:
                raise self._cannot_rebuild(trial_id, "trained on past a rung at which it should have stopped")
            if rows and rows[-1].get("done") and not seat.dropped:
                self.end_on(self.trials[trial_id], rows[-1], must_save=seat.is_finalist)

    def _check_whole(self, trial_id: str, results: dict[int, Result]) -> None:
        """A rung that the journal lacks must be in the log, or a later result would stand in for it."""
        seat = self.ledger.entries[trial_id]
        reported = internals.last_result(self.trials[trial_id]).get("training_iteration", 0)
        missing = [
            t for t in seat.bracket.shape.times[len(seat.scores) :] if t <= reported and t not in results
        ]
        # A function, known by this key, may skip iterations, and so may a class that numbers its own.
        skips = any("checkpoint_dir_name" in result for result in results.values())
        skips = skips or not any(iteration + 1 in results for iteration in results)
        is_gap = missing and self._settings.time_attr == "training_iteration" and not skips
        if is_gap or (reported and not results):
            raise self._cannot_rebuild(
                trial_id, f"reached iteration {reported}, but its result.json lacks rows"
            )

    def _cannot_rebuild(self, trial_id: str, found: str) -> CannotResume:
        return CannotResume(
            f"The journal of {self.ray.experiment} is incomplete, and the logs cannot stand in for it: trial "
            f"{trial_id} {found}. Bring back the journal or that log from a copy, or start a new search."
        )

    def outcome(self, trial: Trial) -> tuple[str, str]:
        seat = self.ledger.entries[trial.trial_id]
        if seat.dropped:
            return "stopped", f"it was not promoted at {seat.bracket.shape.times[seat.rung]}"
        return "finished", "" if seat.is_finalist and seat.at_rung else "it met a stopping condition"

    def last_lesson(self, trial: Trial, result: Result) -> Result:
        return {self._settings.metric: self._latest.get(trial.trial_id, (0, math.nan))[1], **result}

    def settle(self) -> None:
        stalled = self._idle_since is not None and time.monotonic() - self._idle_since > IDLE_S
        if self.is_open and (stalled or self.teacher.search.is_finished()):
            self._idle_since = None
            if self.ledger.seal() and stalled:
                logger.warning(
                    "The searcher suggests nothing while trials wait at a rung, so their bracket goes on "
                    "short, and stops fewer of them. If it has a limit on open trials, raise that."
                )
        self.ledger.settle()
        if self._resources:  # an idle worker of one size would keep a trial of another waiting
            count = len(self.ledger.unfinished) if len(self._resources) == 1 else 0
            self.ray.reserve_actors(next(iter(self._resources)), count)

    def wants_metric_check(self) -> bool:
        # Ray's check ends the search at one result without the metric. It is kept for a misspelt name.
        return not self._latest and self._rungs_without_metric >= MAX_RUNGS_BEFORE_ANY_METRIC

    def has_room(self) -> bool:
        return self.ray.active < self._cap

    def ask_searcher(self) -> Trial | None:
        with internals.uncapped(self.teacher.search):
            trial = super().ask_searcher()
        self._idle_since = None if trial or self.ray.active else self._idle_since or time.monotonic()
        return trial


def _reported(score: Score) -> float:
    return math.nan if score.value is None else score.value
