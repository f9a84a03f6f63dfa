"""The driver's state machine: `Coordinator.handle(event)` returns the commands that follow from it.

It reads no clock and no file, and calls nothing of Ray's. `tune/driver/session.py` connects it to Ray,
and tests/search/simulator.py to a simulated cluster.
"""

import posixpath

from tune_resume.errors import TrialRestarted
from tune_resume.search import commands, tune_events
from tune_resume.search.commands import Command
from tune_resume.search.failures import Failures
from tune_resume.search.history import LoggedHistory
from tune_resume.search.journal_events import Closed, Paused, Recovered, Requeued, Running, Saved, events_in
from tune_resume.search.messages import log_grace_expired
from tune_resume.search.numbering import IterationNumbering
from tune_resume.search.policy import Policy
from tune_resume.search.recovery import Recovery, start_new_search
from tune_resume.search.replays import ReplayComparer
from tune_resume.search.restarts import ResultKind
from tune_resume.search.resume_check import ResumeCheck
from tune_resume.search.saved_state import Exploit
from tune_resume.search.state import Action
from tune_resume.search.time_budget import TimeBudget
from tune_resume.search.trials import Decision, Result, Status, TrialInfo
from tune_resume.search.watchdog import Watchdog


class Coordinator:
    _recovery: Recovery

    def __init__(self, policy: Policy) -> None:
        self.policy, self.search, self.state = policy, policy.search, policy.search.state
        self._emit = self.search.emit
        self._check, self._replays = ResumeCheck(self.search), ReplayComparer(self.search)
        self._failures, self._watchdog = Failures(self.search), Watchdog(self.search)
        self._budget = TimeBudget(self.search)
        self.numbering = IterationNumbering(self.search.settings["time_attr"])
        self.history = LoggedHistory()
        self._ready: dict[str, None] = {}  # an ordered set of paused trials that should run
        self._started: set[str] = set()  # under this driver
        self._unpublished: dict[str, None] = {}  # an ordered set of trials whose logs in storage are behind
        self._restored_again: set[str] = set()  # paths of checkpoints
        self._has_snapshot = False  # whether this driver has stored one
        self._error: TrialRestarted | None = None

    def handle(self, event: tune_events.TuneEvent) -> list[Command]:
        match event:
            case tune_events.Tick():
                self._on_tick(event)
            case tune_events.StatusChanged():
                self._on_status_changed(event)
            case tune_events.TrialWanted():
                self._choose_trial()
            case tune_events.SuggestionWanted():
                if not self._check.leaves_room:
                    self._check.poll()  # with no trial left, Ray asks in a loop that has no ticks
                elif self.search.has_room and not self._ready and not self.search.is_preempted:
                    self.policy.ask_searcher()
            case tune_events.NoSuggestion():
                self.policy.on_no_suggestion(event.now, event.searcher_finished)
            case tune_events.StepEnded():
                self._on_step_ended(event)
            case tune_events.ResultReceived():
                if decision := self._decide(event):
                    self._answer(event.trial_id, event.result, decision)
            case tune_events.SchedulerDecided():
                decision = self.policy.on_scheduler_decided(event)
                self._on_exploits(event.exploits)
                self._answer(event.trial_id, event.result, self._unless_preempted(decision))
            case tune_events.PopulationPerturbed():
                self._on_exploits(event.exploits)
                self._commit()
            case tune_events.FinalResultReceived():
                is_new = self._observe(event.trial_id, event.result) is ResultKind.NEW
                self.policy.on_final_result(event.trial_id, event.result, is_new)
            case tune_events.ResultLogged():
                if event.final_result:
                    self.search.trials[event.trial_id].last_result = event.final_result
                self._unpublished[event.trial_id] = None
                self._commit()
            case tune_events.CheckpointSaved():
                self._on_checkpoint_saved(event)
            case tune_events.TrialAdded():
                self._on_trial_added(event)
            case tune_events.TrialStarted():
                self._started.add(event.trial_id)
                if event.note:
                    self.state.record(Recovered(event.trial_id, event.note))
            case tune_events.TrialFailed():
                if self._failures.add(self._watchdog.explain(event)):
                    self._emit(commands.RetryUncounted())
            case tune_events.TrialRetried():
                self._failures.on_retried(event.trial_id)
            case tune_events.SnapshotStored():
                self._on_snapshot()
            case tune_events.Preempted():
                self.search.is_preempted = True
            case tune_events.DriverStarted():
                start_new_search(self.search, event)
            case tune_events.DriverResumed():
                self._recovery = Recovery(self.policy, event)
                self._recovery.begin()
                self._budget.on_resumed(events_in(event.journal.records))
            case tune_events.SearcherLoaded():
                self._recovery.on_searcher_loaded(event)
            case tune_events.LogsRead():
                self._recovery.on_logs_read(event)
                self._replays.remember_logs(event)
                self.history.remember_logs(event)
                self.numbering.remember_logs(event)
            case tune_events.CheckEnded():
                self._check.on_ended(event.verdict)
                self._commit()
            case tune_events.SearchEnding():
                self._on_search_ending(event.is_complete)
            case _:
                raise TypeError(f"The coordinator does not know the event {event!r}.")
        emitted = self.search.commands.copy()
        self.search.commands.clear()
        return emitted

    # From a result to a decision

    def _decide(self, event: tune_events.ResultReceived) -> Decision | None:
        trial_id, result = event.trial_id, event.result
        kind = self._observe(trial_id, result)
        if trial_id not in self.state.unfinished:
            return self._decide_for_ended_trial(trial_id, result)
        if self._error or (kind is ResultKind.RESTART and self._force_restore(event)):
            return Decision.NOOP
        decision = self.policy.decide(trial_id, result, is_new=kind is ResultKind.NEW)
        return self._unless_preempted(decision) if decision else None

    def _answer(self, trial_id: str, result: Result, decision: Decision) -> None:
        if decision is Decision.PAUSE or self.search.trials[trial_id].ray_saves_after(result, stopping=False):
            self.search.save_follows = True
        self._emit(commands.Decide(decision))

    def _unless_preempted(self, decision: Decision) -> Decision:
        return Decision.PAUSE if decision is Decision.CONTINUE and self.search.is_preempted else decision

    def _observe(self, trial_id: str, result: Result) -> ResultKind:
        search = self.search
        if note := result.get("resume_note"):
            self.state.record(Recovered(trial_id, note))
            self._emit(commands.ForgetMissingCheckpoints(trial_id))
        kind = search.restarts.observe(trial_id, *search.position(result), bool(result.get("redelivered")))
        self._check.on_result(result)
        self._watchdog.on_result(trial_id, result)
        self._replays.observe(trial_id, result, kind)
        self.history.observe(trial_id, result)
        if result.get("save_follows"):  # the worker's timer will save before the next step
            search.save_follows = True
        if kind is ResultKind.RESTART and search.options.on_restart == "raise":
            self._error = TrialRestarted(
                f"Trial {trial_id} {self.state.trials[trial_id].recoveries[-1]}, and on_restart is "
                f'"raise". Run `python -m tune_resume audit` on {search.options.experiment} for the cause, '
                'or resume with on_restart="restore".'
            )
        return kind

    def _decide_for_ended_trial(self, trial_id: str, result: Result) -> Decision:
        """One that died in its last save runs again, until it has that checkpoint."""
        if self.state.action(trial_id) is Action.RUN:
            if result["training_iteration"] < self.state.trials[trial_id].save_at:
                return Decision.CONTINUE
            self.search.ensure_save(trial_id, result, stopping=True)
        return Decision.STOP

    def _force_restore(self, event: tune_events.ResultReceived) -> bool:
        """If a plain Trainable restarted without loading its checkpoint, pause it once so that Ray does."""
        path = event.checkpoint
        # Only a ResumableTrainable or a Loop reports `resume_note`. It has tried all its checkpoints.
        if not path or "resume_note" in event.result or path in self._restored_again:
            return False
        name = posixpath.basename(path)
        if self.state.trials[event.trial_id].saved.get(name, -1) < event.result["training_iteration"]:
            return False
        self._restored_again.add(path)
        self.state.record(Recovered(event.trial_id, f"it is restored again from {name}"))
        self._emit(commands.PauseWithoutSaving(event.trial_id))
        return True

    def _commit(self) -> None:
        """Make durable, in this order: snapshot, searcher, logs, scheduler, journal. Ray acts only after.

        A resume can then trust each of them to have all that the later ones refer to.
        """
        search = self.search
        if not self._check.is_running:
            self._replays.record_mismatches()
        self._emit(commands.CheckLease())
        if not self._has_snapshot:
            self._emit(commands.TakeSnapshot())
            self._on_snapshot()
            search.searcher.needs_save = True
        if self.policy.needs_save and not search.options.storage_can_append:
            search.searcher.needs_save = True  # the logs may lack results that the scheduler has seen
        search.searcher.save_if_needed()
        # An object store cannot append, so there a log is uploaded only before an event that refers to it,
        # and before a save, since the steps up to a checkpoint are not run again.
        if search.options.storage_can_append or search.unwritten or search.save_follows:
            search.save_follows = False
            while self._unpublished:
                trial_id, _ = self._unpublished.popitem()
                self._emit(commands.PublishLogs(self.state.trials[trial_id].folder))
        if self.policy.needs_save:
            self.policy.save()
        if search.unwritten:
            self._emit(commands.WriteJournal(search.unwritten))
            search.unwritten = []

    def _on_snapshot(self) -> None:
        self._has_snapshot = True
        self.search.searcher.on_snapshot()

    # Other events of a trial

    def _on_exploits(self, exploits: dict[str, Exploit]) -> None:
        self.policy.on_exploits(exploits)
        for trial_id, exploit in exploits.items():
            self._replays.forget(trial_id)
            self.history.on_exploit(trial_id, exploit.iteration)

    def _on_trial_added(self, event: tune_events.TrialAdded) -> None:
        trial = event.trial
        self.search.add_trial(trial)
        self.state.admit(trial.trial_id, trial.tag, trial.folder)
        self.search.searcher.add(trial.trial_id, event.stored_form)
        self.policy.on_trial_added(trial.trial_id)

    def _on_checkpoint_saved(self, event: tune_events.CheckpointSaved) -> None:
        self._watchdog.on_answer(event.trial_id)
        if event.name or self.state.trials[event.trial_id].saved_iteration != event.iteration:
            self.state.record(Saved(event.trial_id, event.name, event.iteration))
        self._commit()  # before `num_to_keep` deletes the checkpoint that this one replaces

    def _on_status_changed(self, event: tune_events.StatusChanged) -> None:
        trial = self.search.trials[event.trial_id]
        self.search.note_status(trial, event.status)
        self._watchdog.on_status_changed(trial.trial_id, event.status)
        trial.last_result = event.last_result
        self.search.changed[trial.trial_id] = None
        if event.status is Status.PAUSED and trial.trial_id in self._started:
            self.state.record(Paused(trial.trial_id, int(event.last_result.get("training_iteration", 0))))
        elif event.status is Status.RUNNING:
            self.state.record(Running(trial.trial_id))
        elif event.status is Status.PENDING and self.state.trials[trial.trial_id].status is Status.RUNNING:
            self.state.record(Requeued(trial.trial_id))

    # Ray's loop

    def _choose_trial(self) -> None:
        if self.search.is_preempted or not (self.search.has_room and self._check.leaves_room):
            return
        if trial_id := self.policy.choose_trial(self._ready):
            del self._ready[trial_id]
            self._emit(commands.StartTrial(trial_id))

    def _on_step_ended(self, event: tune_events.StepEnded) -> None:
        grace_expired = event.grace_expired or self._budget.grace_expired
        if self._error:
            self._emit(commands.Abort(self._error))
        elif self.search.is_preempted and (grace_expired or not self.search.status_counts[Status.RUNNING]):
            if running := [t.trial_id for t in self.search.trials.values() if t.status is Status.RUNNING]:
                log_grace_expired(running, self.search.options.grace_s)
            self._emit(commands.TakeSnapshot())
            self._emit(commands.EndLoop() if self._budget.has_run_out else commands.Exit())

    def _on_search_ending(self, is_complete: bool) -> None:
        self._check.on_search_ending(is_complete)
        if is_complete:
            self.policy.on_search_complete()
        if self._has_snapshot:  # otherwise the journal is still empty
            cut_short = Closed("out_of_time" if self._budget.has_run_out else "interrupted")
            # Not a commit: what Ray's clean-up has done to the trials is not to be stored.
            self._emit(commands.CheckLease())
            self._emit(commands.WriteJournal([Closed("finished") if is_complete else cut_short]))

    def _on_tick(self, tick: tune_events.Tick) -> None:
        """Bring Ray's statuses in line with the journal. Costs as much as has changed since the last tick."""
        search = self.search
        if tick.halted and not tick.failed_fast and not tick.searcher_finished:
            self._emit(commands.FinishSearcher())
            search.searcher.needs_save = True
        if not tick.halted:
            self._watchdog.on_tick(tick)
            if self.state.unfinished or not tick.searcher_finished:
                self._budget.on_tick(tick.now)
            self._check.start_if_due()
        while True:
            if not tick.halted:  # after `fail_fast`, rungs wait for the trials that a resume runs again
                self.policy.on_tick(tick)
            if not search.changed:
                break
            changed, search.changed = search.changed, {}
            for trial_id in changed:
                if trial_id in search.trials:
                    self._sync_status(search.trials[trial_id], tick)
        self._commit()
        self._check.poll()

    def _sync_status(self, trial: TrialInfo, tick: tune_events.Tick) -> None:
        if trial.status is Status.RUNNING:
            return  # it gets its decision at its next result
        trial_id, action = trial.trial_id, self.state.action(trial.trial_id)
        if trial_id in self._started:
            self._emit(commands.PublishLogs(trial.folder))
        if action is Action.STOP and not trial.is_finished:
            self._stop(trial)
        if trial.is_finished:
            self._ready.pop(trial_id, None)
            self._replays.forget(trial_id)
            self._record_end(trial, tick)
        elif action is Action.WAIT and trial.status is Status.PENDING:
            self.search.set_status(trial, Status.PAUSED)
        elif action is Action.RUN and trial.status is Status.PAUSED and self.policy.is_ready(trial_id):
            self._ready[trial_id] = None

    def _stop(self, trial: TrialInfo) -> None:
        has_failed = self.state.trials[trial.trial_id].outcome == "failed"
        status = Status.ERROR if has_failed else Status.TERMINATED
        self.search.note_status(trial, status)
        # Callbacks never saw `on_trial_start` for the trials of an earlier driver.
        self._emit(commands.StopTrial(trial.trial_id, status, tell_callbacks=trial.trial_id in self._started))

    def _record_end(self, trial: TrialInfo, tick: tune_events.Tick) -> None:
        """Ray skips a scheduler's callbacks for some endings, so they are read from the statuses."""
        trial_id, state = trial.trial_id, self.state
        if trial.status is Status.ERROR:
            self._failures.on_given_up(trial_id)
        elif not tick.halted or state.action(trial_id) is Action.STOP:
            state.end(trial_id, *self.policy.outcome(trial_id))
        elif not tick.failed_fast:
            state.end(trial_id, "stopped", "the whole search was stopped")
        if not tick.failed_fast:  # otherwise a resume may run it again
            ended_well = state.trials[trial_id].outcome in ("finished", "stopped")
            has_result = "training_iteration" in trial.last_result
            self.policy.on_trial_ended(trial_id, trial.last_result if ended_well and has_result else None)
