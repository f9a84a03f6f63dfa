"""The policy of `SafeBOHB` and `SafeHyperBand`: results in, rung scores and decisions out."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import asdict, replace
from typing import Any

from tune_resume.errors import CannotResume
from tune_resume.log import logger
from tune_resume.search.commands import AskSearcher, KeepIdleWorkers
from tune_resume.search.context import DriverOptions, SearchContext
from tune_resume.search.hyperband import growth
from tune_resume.search.hyperband.bracket import Score
from tune_resume.search.hyperband.fixed_order import FixedOrder
from tune_resume.search.hyperband.state import HyperBandState, Settings
from tune_resume.search.journal_events import Outcome
from tune_resume.search.messages import UNKNOWN_FAILURE
from tune_resume.search.numbers import as_number
from tune_resume.search.policy import Policy
from tune_resume.search.searcher_sync import SearcherSync
from tune_resume.search.state import Action
from tune_resume.search.trials import Decision, Result, Status
from tune_resume.search.tune_events import DriverResumed, LogsRead, Tick, TrialLog

IDLE_S = 2.0  # with nothing to run and no suggestion for this long, no more trials will come
MAX_RESULTS_WITHOUT_TIME = 1000
MAX_RUNGS_BEFORE_ANY_METRIC = 3
_DECISIONS = {Action.RUN: Decision.CONTINUE, Action.WAIT: Decision.PAUSE, Action.STOP: Decision.STOP}


class HyperBandPolicy(Policy):
    def __init__(self, settings: Settings, options: DriverOptions, workers: int) -> None:
        """`workers` is how many trials the cluster can run at once."""
        self._asked, self._workers = settings, workers
        cap = options.max_concurrent
        default_parallelism = workers if cap == DriverOptions.max_concurrent else cap
        self.state = HyperBandState(settings)
        self.search = SearchContext(self.state, {}, options)
        self._use(replace(settings, parallelism=settings.parallelism or default_parallelism))
        self._last_metric: dict[str, tuple[int, Any]] = {}  # each trial's, after its iteration
        self._results_without_time: Counter[str] = Counter()  # in a row
        self._rungs_without_metric = 0
        self._idle_since: float | None = None

    def _use(self, settings: Settings) -> None:
        self._settings = settings
        self.state.use_settings(settings)
        self.search.settings.update(asdict(settings))
        learns = settings.sampler != "random"
        self._order = FixedOrder(self.state, self.search) if settings.seed is not None and learns else None

    @property
    def _searcher(self) -> FixedOrder | SearcherSync:
        return self._order or self.search.searcher

    # Results

    def decide(self, trial_id: str, result: Result, is_new: bool) -> Decision:
        if is_new:
            self._record_result(trial_id, result)
        self.state.decide_promotions()
        step = self.state.next_step(trial_id, result["training_iteration"])
        if step.action is Action.RUN and self.search.is_preempted:
            return Decision.PAUSE
        if step.save and step.action is not Action.WAIT:  # Ray saves at a pause
            self.search.ensure_save(trial_id, result, stopping=step.action is Action.STOP)
        return _DECISIONS[step.action]

    def on_final_result(self, trial_id: str, result: Result, is_new: bool) -> None:
        is_finalist = self.state.entries[trial_id].is_finalist
        if not is_finalist:  # first, so that it does not take a promotion that it cannot use
            self._end_with_checkpoint(trial_id, result)
        if is_new:
            self._record_result(trial_id, result)
        if is_finalist:
            self._end_with_checkpoint(trial_id, result)
        self.search.ensure_save(trial_id, result, stopping=True)

    def _end_with_checkpoint(self, trial_id: str, result: Result) -> None:
        self.search.end_on_result(trial_id, result, self.outcome(trial_id), must_save=True)

    def _record_result(self, trial_id: str, result: Result) -> None:
        iteration, time = self.search.position(result)
        if self._settings.metric in result:
            self._last_metric[trial_id] = (iteration, result[self._settings.metric])
        if time is None:
            self._count_result_without_time(trial_id)
        else:
            self._results_without_time.pop(trial_id, None)
            self._record_rungs(trial_id, iteration, time)
        self._searcher.report_result(trial_id, iteration, self._for_searcher(trial_id, result))

    def _record_rungs(self, trial_id: str, iteration: int, time: float) -> None:
        """A rung's score is the last metric that the trial has reported since the rung before."""
        metric, scores = self._settings.metric, self.state.entries[trial_id].scores
        measured_at, value = self._last_metric.get(trial_id, (-1, None))
        # A cut journal can hold this very result at only some of the rungs that it passed.
        rung_before = max((score.iteration for score in scores if score.iteration < iteration), default=-1)
        has_metric = measured_at > rung_before
        score = as_number(value) if has_metric else None
        if not self.state.report(trial_id, iteration, time, score):
            return
        if not has_metric:
            self._rungs_without_metric += 1
            logger.warning(
                "Trial %s reached a rung without reporting %r, so it ranks last.", trial_id, metric
            )
        elif score is None:
            logger.warning("Trial %s reported %s=%r at a rung, so it ranks last.", trial_id, metric, value)

    def _for_searcher(self, trial_id: str, result: Result) -> list[Result]:
        """`TuneBOHB` learns only from a result with a budget, which is the rung that it reached."""
        metric, entry = self._settings.metric, self.state.entries[trial_id]
        at_rungs = [
            {**result, metric: _as_reported(score), "hyperband_info": {"budget": budget}}
            for score, budget in zip(entry.scores, entry.bracket.spec.times, strict=False)
            if score.iteration == int(result["training_iteration"])
        ]
        if at_rungs or metric not in result:
            return at_rungs
        return [{**result, "hyperband_info": {}}]

    def _count_result_without_time(self, trial_id: str) -> None:
        self._results_without_time[trial_id] += 1
        count = self._results_without_time[trial_id]
        found = f"no number for time_attr={self._settings.time_attr!r}"
        if count == 1 and not self.state.entries[trial_id].scores:
            logger.warning("A result of trial %s has %s, so it reaches no rung.", trial_id, found)
        if count >= MAX_RESULTS_WITHOUT_TIME:
            self.state.end(trial_id, "quarantined", f"{count} results in a row had {found}")

    def wants_metric_check(self) -> bool:
        # Only for a misspelt name: a trial may well report its metric at some steps and not at others.
        return not self._last_metric and self._rungs_without_metric >= MAX_RUNGS_BEFORE_ANY_METRIC

    # Endings

    def outcome(self, trial_id: str) -> tuple[Outcome, str]:
        entry = self.state.entries[trial_id]
        if entry.dropped:
            return "stopped", f"it was not promoted at {entry.bracket.spec.times[entry.rung]}"
        if entry.is_finalist and entry.at_rung:
            return "finished", ""
        return "finished", "it met a stopping condition"

    def on_trial_ended(self, trial_id: str, result: Result | None) -> None:
        if result is not None:
            _, last_metric = self._last_metric.get(trial_id, (0, math.nan))
            result = {self._settings.metric: last_metric, **result}
        self._searcher.complete(trial_id, result)

    # Starting trials

    def choose_trial(self, ready: Collection[str]) -> str | None:
        return next(iter(ready), None)

    def ask_searcher(self) -> None:
        """Just one new trial waits for a worker. Ray starts any of those that wait, and not the oldest."""
        search = self.search
        if search.status_counts[Status.PENDING] and search.active_trials >= self._workers:
            return
        if self._order is None or self._order.tell_what_is_due():
            # Ray's own caps count paused trials too, so under them a rung would never fill.
            search.emit(AskSearcher(ignore_its_cap=True, number=len(self.state.admissions)))

    def on_trial_added(self, trial_id: str) -> None:
        self._idle_since = None

    def on_no_suggestion(self, now: float, searcher_finished: bool) -> None:
        if self._order and not searcher_finished:
            logger.warning(
                "The searcher holds back a suggestion until it has more results. It now gets each as it "
                "arrives, so the seed no longer fixes this search. If the searcher has a limit on open "
                "trials, raise that."
            )
            self._order.tell_everything()
            self._order = None
        if self.search.active_trials:
            self._idle_since = None
        elif self._idle_since is None:
            self._idle_since = now

    def on_search_complete(self) -> None:
        """The searcher is not saved after this, so a search that grows goes on from the same point."""
        if self._order:
            self._order.tell_everything()

    def on_tick(self, tick: Tick) -> None:
        self._workers = tick.workers or self._workers
        is_stalled = self._idle_since is not None and tick.now - self._idle_since > IDLE_S
        if is_stalled or tick.searcher_finished:
            self._idle_since = None
            if self.state.close_open_bracket() and is_stalled:
                logger.warning(
                    "The searcher suggests nothing while trials wait at a rung, so the bracket continues "
                    "with fewer trials. If the searcher has a limit on open trials, raise that."
                )
        self.state.decide_promotions()
        self.search.emit(KeepIdleWorkers(len(self.state.unfinished)))

    # Resuming

    def adopt_settings(self, stored: dict[str, Any]) -> dict[str, Any]:
        if stored.get("scheduler") != self._asked.scheduler:
            return stored
        self._use(growth.settings_to_resume_with(self._asked, Settings(**stored)))
        return asdict(Settings(**stored))

    def on_resumed(self, event: DriverResumed) -> None:
        growth.follow_max_t(
            self.state, self.search, self._asked.max_t, event.stop.get(self._settings.time_attr)
        )

    def may_go_on_after_ending(self, trial_id: str) -> bool:
        entry, former = self.state.entries[trial_id], self.state.former_max_ts
        # In a rebuilt journal, a trial can have scores at rungs that it has yet to be promoted to.
        highest_rung = max(entry.rung, len(entry.scores) - 1)
        return bool(former) and entry.bracket.spec.times[highest_rung] >= former[0]

    def _without_former_ends(self, log: TrialLog) -> TrialLog:
        """Ray logged a finalist's result at a former `max_t` as `done`, but the trial goes on."""
        rows, times = list(log.rows), [self.search.position(row)[1] for row in log.rows]
        for max_t in self.state.former_max_ts:
            if reached := [index for index, time in enumerate(times) if time is not None and time >= max_t]:
                rows[reached[0]] = {**rows[reached[0]], "done": False}
        return replace(log, rows=rows)

    def replay_logs(self, event: LogsRead) -> None:
        event = replace(event, logs={t: self._without_former_ends(log) for t, log in event.logs.items()})
        last_results = []
        for trial_id, log in event.logs.items():
            results = self._results_so_far(trial_id, log)
            if results and results[-1].get("done"):
                last_results.append((trial_id, results.pop()))
            for result in results:
                self._replay_result(trial_id, result)
        for trial_id, result in last_results:  # after the others, which show why each was the last
            if self._must_have_met_stop_condition(trial_id, result):
                self._end_with_checkpoint(trial_id, result)
            self._replay_result(trial_id, result)
        for trial_id in event.logs:
            if self.search.trials[trial_id].status is Status.ERROR:
                self.state.end(trial_id, "failed", UNKNOWN_FAILURE)
        self.state.decide_promotions()
        for trial_id, log in event.logs.items():
            if not log.rows:
                continue
            entry, last = self.state.entries[trial_id], log.rows[-1]
            if entry.dropped and last["training_iteration"] > entry.scores[entry.rung].iteration:
                raise self._cannot_rebuild(trial_id, "trained on past a rung at which it should have stopped")
            if last.get("done") and not entry.dropped:
                self._end_with_checkpoint(trial_id, last)

    def _results_so_far(self, trial_id: str, log: TrialLog) -> list[Result]:
        """A power cut can lose rows that the journal has, and a cut journal scores that the log has."""
        results = {int(row["training_iteration"]): row for row in [*self._ranked_rows(trial_id), *log.rows]}
        self._check_log_is_complete(trial_id, log, results)
        return [{"config": log.config, **results[iteration]} for iteration in sorted(results)]

    def _replay_result(self, trial_id: str, result: Result) -> None:
        self.search.restarts.mark_seen(trial_id, *self.search.position(result))
        self._record_result(trial_id, result)

    def _must_have_met_stop_condition(self, trial_id: str, result: Result) -> bool:
        """Ray logs `done` for that and for a drop alike. Such a trial must not take a promotion.

        At the last rung there is none to take. A result that passes several rungs may have taken one.
        """
        entry, (_, time) = self.state.entries[trial_id], self.search.position(result)
        rungs = [] if time is None else self.state.new_rungs(trial_id, time)
        if len(rungs) != 1 or rungs[0] == len(entry.bracket.rungs) - 1:
            return False
        return not entry.bracket.would_lose(entry, rungs[0], as_number(result.get(self._settings.metric)))

    def _ranked_rows(self, trial_id: str) -> list[Result]:
        """The trial's scores in the journal, as results."""
        if self.state.trials[trial_id].ranked_iteration < 0:
            return []  # any scores that it has are those of the trial that it replaced
        metric, time_attr = self._settings.metric, self._settings.time_attr
        return [
            {"training_iteration": score.iteration, metric: _as_reported(score), time_attr: score.time}
            for score in self.state.entries[trial_id].scores
        ]

    def _check_log_is_complete(self, trial_id: str, log: TrialLog, results: dict[int, Result]) -> None:
        """A rung that the journal lacks must be in the log, or a later result would be ranked there."""
        entry = self.state.entries[trial_id]
        reported = log.last_result.get("training_iteration", 0)
        unranked = entry.bracket.spec.times[len(entry.scores) :]
        lacks_a_rung = any(time <= reported and time not in results for time in unranked)
        # Iterations may have gaps in a function, which alone reports `checkpoint_dir_name`, and in a
        # class that numbers its own.
        is_function = any("checkpoint_dir_name" in result for result in results.values())
        counts_in_ones = any(iteration + 1 in results for iteration in results)
        has_no_gaps = self._settings.time_attr == "training_iteration" and counts_in_ones and not is_function
        if (lacks_a_rung and has_no_gaps) or (reported and not results):
            raise self._cannot_rebuild(trial_id, f"reached iteration {reported}, but its log lacks rows")

    def _cannot_rebuild(self, trial_id: str, found: str) -> CannotResume:
        return CannotResume(
            f"The journal of {self.search.options.experiment} is incomplete, and it cannot be rebuilt from "
            f"result.json: trial {trial_id} {found}. Bring back the journal or that log from a copy, or "
            "start a new search."
        )


def _as_reported(score: Score) -> float:
    return math.nan if score.value is None else score.value
