"""One driver's part of a search: turns Ray's events into facts, and brings Ray in line with them."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import TrialScheduler
from ray.tune.utils import flatten_dict

from tune_resume.errors import TrialRestarted, TuneResumeError
from tune_resume.experiment.lease import Lease
from tune_resume.search.hyperband.state import as_number
from tune_resume.search.journal import Fact, Journal
from tune_resume.search.restarts import Guard, Sighting
from tune_resume.search.state import Action, SearchState
from tune_resume.tune.driver import pointers, telling
from tune_resume.tune.driver.file_syncer import DriverFileSyncer
from tune_resume.tune.driver.sigterm import Preemption
from tune_resume.tune.driver.teacher import SearchProxy, Teacher
from tune_resume.tune.private import internals

Result = dict[str, Any]


class Run:
    """`resume.start` opens it. Subclasses decide what happens to trials, in the methods at the end."""

    journal: Journal
    lease: Lease
    preemption: Preemption
    publisher: DriverFileSyncer

    def __init__(self, ray: internals.Controller, settings: dict[str, Any], on_restart: str) -> None:
        self.ray, self.settings, self._on_restart = ray, settings, on_restart
        self.ledger = self.new_ledger(())
        self.guard = Guard(self.ledger, on_restart)
        self.teacher = Teacher(ray.raw.search_alg, ray.experiment)
        self.proxy = SearchProxy(self.teacher.search, self._suggest, lambda: bool(self.ledger.unfinished))
        self.trials: dict[str, Trial] = {}
        self.ready: dict[str, Trial] = {}  # paused by this run, and due to go on
        self.is_open = False
        self.on_close = ExitStack()
        self._started: set[str] = set()  # under this driver
        self._unlogged: set[str] = set()  # trials whose logs in storage are behind
        self._failures: dict[str, Exception] = {}
        self._sent_back: set[str] = set()
        self._judged: Trial | None = None
        self._memory_is_stale = False
        self._fatal: TuneResumeError | None = None
        self._pace = telling.Pace(ray.reuses_actors)

    def replay(self, facts: list[Fact]) -> None:
        self.ledger = self.new_ledger(facts)
        self.guard = Guard(self.ledger, self._on_restart)

    def write(self, fact: Fact) -> None:
        self.journal.add(fact)
        telling.announce(fact, self._on_restart)

    def commit(self) -> None:
        """Make everything durable, each thing after what it rests on. Ray acts only after this."""
        self.lease.check()
        if not self.publisher.has_snapshot:
            self.ray.raw.checkpoint(force=True, wait=True)
            self._memory_is_stale = True
        if self._memory_is_stale:
            self.teacher.remember()
            self._memory_is_stale = False
        # An object store cannot append, so there a log waits for a fact that rests on it.
        if self.ray.experiment.is_local or self.journal.has_unwritten:
            while self._unlogged:
                self.publisher.publish_logs(self.ledger.trials[self._unlogged.pop()].folder)
        self.remember()
        self.journal.flush()

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            with self.on_close:
                telling.summarize(self.ledger)
            if self.preemption.under_way:
                self.preemption.leave()

    # Ray's events

    def admit(self, trial: Trial) -> None:
        self.ray.house(trial)
        self.trials[trial.trial_id] = trial
        self.ledger.admit(trial.trial_id, trial.experiment_tag, trial.relative_logdir)
        self.teacher.admit(trial)
        self._memory_is_stale = True

    def on_start(self, trial: Trial) -> None:
        self._started.add(trial.trial_id)
        self._pace.started(self.ray.running + 1)
        if note := pointers.forget_if_missing(trial):
            self.ledger.record("recovered", trial=trial.trial_id, message=note)

    def on_result(self, trial: Trial, result: Result) -> str:
        self._judged = trial
        sighting = self._observe(trial, result)
        if trial.trial_id not in self.ledger.unfinished:
            if self.ledger.action(trial.trial_id) is Action.RUN:  # it died in its last save
                if result["training_iteration"] < self.ledger.trials[trial.trial_id].save_at:
                    return TrialScheduler.CONTINUE
                self.save(trial, result, stopping=True)
            return TrialScheduler.STOP
        if self._fatal or (sighting is Sighting.RESTART and self._send_back(trial, result)):
            return TrialScheduler.NOOP
        decision = self.judge(trial, result, sighting is Sighting.FRESH)
        if decision == TrialScheduler.CONTINUE and self.preemption.under_way:
            return TrialScheduler.PAUSE
        return decision

    def on_logged(self, trial: Trial, result: Result) -> None:
        if self._judged is not trial:  # it met `stop=` or is `done`, so Ray did not ask
            flat = flatten_dict(result)
            self.hear_last(trial, flat, self._observe(trial, flat) is Sighting.FRESH)
        self._judged = None
        self._unlogged.add(trial.trial_id)
        self.commit()

    def on_checkpoint(self, trial: Trial, checkpoint: Any) -> None:
        """Durable before `num_to_keep` deletes the one that it replaces."""
        pointers.record_save(self.ledger, trial, checkpoint)
        self.commit()

    def on_saved(self, trial: Trial) -> None:
        pointers.complete_pointer(self.ledger, trial, (self.settings["metric"], self.settings["time_attr"]))
        self.on_checkpoint(trial, None)

    def on_retry(self, trial: Trial) -> None:
        error = self._failures.pop(trial.trial_id, None)
        what = telling.describe_failure(error)
        self.ledger.record("recovered", trial=trial.trial_id, message=f"{what}; it is tried again")
        if trial.max_failures < 0 and not telling.is_death(error):  # it would be retried for ever
            self.guard.setback(trial.trial_id, what)

    def on_step_end(self) -> None:
        self.reconcile()
        if self._fatal:
            raise self._fatal
        if self.preemption.under_way and (self.preemption.out_of_time or not self.ray.running):
            self.ray.raw.checkpoint(force=True, wait=True)
            self.close()

    def status_changed(self, trial: Trial) -> None:
        self.ledger.changed[trial.trial_id] = None
        if trial.status == Trial.PAUSED and trial.trial_id in self._started:
            iteration = internals.last_result(trial).get("training_iteration", 0)
            self.ledger.record("paused", trial=trial.trial_id, iteration=int(iteration))

    def task_failed(self, trial: Trial, error: Exception) -> bool:
        """Whether it counts against `max_failures`. Preemption signals the workers too."""
        self._failures[trial.trial_id] = error
        return not self.preemption.under_way

    def choose(self) -> Trial | None:
        self.reconcile()
        if self.preemption.under_way:
            return None
        if self.ready and self.has_room():
            return self.ready.pop(next(iter(self.ready)))
        return self.choose_other()

    def _suggest(self) -> Trial | None:
        if self.ready or self.preemption.under_way or not self.has_room():
            return None
        return self.ask_searcher()

    def _observe(self, trial: Trial, result: Result) -> Sighting:
        trial_id = trial.trial_id
        self._pace.trained(result.get("time_this_iter_s") or 0.0)
        if note := result.get("resume_note"):
            self.ledger.record("recovered", trial=trial_id, message=note)
            pointers.forget_all_missing(trial)
        sighting = self.guard.observe(trial_id, *self.position(result), bool(result.get("redelivered")))
        if sighting is Sighting.RESTART and self._on_restart == "raise":
            self._fatal = TrialRestarted(
                f"Trial {trial_id} {self.ledger.trials[trial_id].recoveries[-1]}, and on_restart is "
                f'"raise". Run `python -m tune_resume audit` on {self.ray.experiment} for the cause, or '
                'resume with on_restart="restore".'
            )
        return sighting

    def save(self, trial: Trial, result: Result, stopping: bool) -> None:
        if not pointers.ray_saves(trial, result, stopping):
            self.ray.save(trial)

    def end_on(self, trial: Trial, result: Result, must_save: bool = False) -> None:
        """This result is the trial's last. If a checkpoint goes with it, a kill must not lose that."""
        saves = must_save or pointers.ray_saves(trial, result, stopping=True)
        self.ledger.end(trial.trial_id, *self.outcome(trial), saves * int(result["training_iteration"]))

    def position(self, result: Result) -> tuple[int, float | None]:
        return int(result["training_iteration"]), as_number(result.get(self.settings["time_attr"]))

    def _send_back(self, trial: Trial, result: Result) -> bool:
        """Once, for a trial that skipped a checkpoint. One with a ladder has tried them all already."""
        pointer = trial.checkpoint and internals.path_of(trial.checkpoint)
        if not pointer or "resume_note" in result or pointer.path in self._sent_back:
            return False
        if self.ledger.trials[trial.trial_id].saved.get(pointer.name, -1) < result["training_iteration"]:
            return False
        self._sent_back.add(pointer.path)
        self.ledger.record("recovered", trial=trial.trial_id, message=f"it is sent back to {pointer.name}")
        self.ray.raw.pause_trial(trial, should_checkpoint=False)
        return True

    # Facts against statuses

    def reconcile(self) -> None:
        """Costs as much as has changed since the last call."""
        ledger = self.ledger
        if self.proxy.halted and not self.ray.failed_fast and not self.teacher.search.is_finished():
            self.teacher.search.set_finished()
            self._memory_is_stale = True
        while True:
            if not self.proxy.halted:  # after `fail_fast`, rungs wait for the trials that a resume revives
                self.settle()
            if not ledger.changed:
                break
            changed, ledger.changed = ledger.changed, {}
            for trial in (self.trials[trial_id] for trial_id in changed if trial_id in self.trials):
                self._mend(trial)
        self.commit()

    def _mend(self, trial: Trial) -> None:
        trial_id, action = trial.trial_id, self.ledger.action(trial.trial_id)
        if trial.status == Trial.RUNNING:
            return  # it hears at its next result
        if trial_id in self._started:
            self.publisher.publish_logs(trial.relative_logdir)
        if action is Action.STOP and not trial.is_finished():
            self._stop(trial)
        if trial.is_finished():
            self.ready.pop(trial_id, None)
            self._record_end(trial)
        elif action is Action.WAIT and trial.status == Trial.PENDING:
            self.ray.set_status(trial, Trial.PAUSED)
        elif action is Action.RUN and trial.status == Trial.PAUSED and self.may_go_on(trial):
            self.ready[trial_id] = trial

    def _stop(self, trial: Trial) -> None:
        trial.export_formats = None  # Ray would ask a worker that the trial no longer has
        if trial.trial_id in self._started:  # other trials are strangers to the user's callbacks
            self.ray.raw.stop_trial(trial)
        failed = self.ledger.trials[trial.trial_id].outcome == "failed"
        self.ray.set_status(trial, Trial.ERROR if failed else Trial.TERMINATED)

    def _record_end(self, trial: Trial) -> None:
        trial_id, ledger = trial.trial_id, self.ledger
        if trial.status == Trial.ERROR:
            ledger.end(trial_id, "failed", telling.describe_failure(self._failures.pop(trial_id, None)))
        elif self.proxy.halted and ledger.action(trial_id) is not Action.STOP:
            if not self.ray.failed_fast:
                ledger.end(trial_id, "stopped", "the whole search was stopped")
        else:
            ledger.end(trial_id, *self.outcome(trial))
        if not self.ray.failed_fast:
            result = flatten_dict(internals.last_result(trial))
            ended_well = ledger.trials[trial_id].outcome in ("finished", "stopped")
            last = self.last_lesson(trial, result) if ended_well and "training_iteration" in result else None
            self.teacher.close(trial_id, last)
            self.ended(trial, last)

    # For subclasses

    def new_ledger(self, facts: Iterable[Fact]) -> SearchState:
        return SearchState(facts, self.write)

    def judge(self, trial: Trial, result: Result, fresh: bool) -> str:
        raise NotImplementedError

    def hear_last(self, trial: Trial, result: Result, fresh: bool) -> None:
        """Ray stops the trial on this result."""
        raise NotImplementedError

    def recall(self, logs: dict[str, list[Result]]) -> None:
        """Catch up with earlier drivers, given the first result that each trial logged for each iteration."""
        raise NotImplementedError

    def outcome(self, trial: Trial) -> tuple[str, str]:
        raise NotImplementedError

    def opened(self) -> None:
        pass

    def last_lesson(self, trial: Trial, result: Result) -> Result:
        return result

    def ended(self, trial: Trial, result: Result | None) -> None:
        pass

    def settle(self) -> None:
        pass

    def remember(self) -> None:
        pass

    def wants_metric_check(self) -> bool:
        return True

    def has_room(self) -> bool:
        return True

    def may_go_on(self, trial: Trial) -> bool:
        return True

    def choose_other(self) -> Trial | None:
        return None

    def ask_searcher(self) -> Trial | None:
        return self.teacher.search.next_trial()
