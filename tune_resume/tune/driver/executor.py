"""Carries out the coordinator's commands, on Ray and on storage. It decides nothing."""

from typing import Any

from ray.tune.experiment import Trial
from ray.tune.logger import TBXLoggerCallback
from ray.tune.schedulers import TrialScheduler
from ray.tune.utils import flatten_dict

from tune_resume.errors import StorageUnavailable
from tune_resume.experiment.lease import Lease
from tune_resume.search import commands
from tune_resume.search.journal import Journal, archive_journal
from tune_resume.search.saved_state import SavedSearcher
from tune_resume.search.tune_events import LogsRead, SearcherLoaded, TrialLog
from tune_resume.storage.layout import SCHEDULER_STATE, SEARCHER_STATE
from tune_resume.tune.driver import checkpoint_records
from tune_resume.tune.driver.file_syncer import DriverFileSyncer
from tune_resume.tune.driver.inner_scheduler import InnerScheduler
from tune_resume.tune.driver.searcher import Searcher
from tune_resume.tune.driver.suggester import restore_sampled_values
from tune_resume.tune.driver.tensorboard import complete_curves
from tune_resume.tune.driver.trials import apply_logged_results, describe, last_result
from tune_resume.tune.private import searchers, time_budget
from tune_resume.tune.private.controller import Controller


class Executor:
    _journal: Journal  # from `OpenJournal` on

    def __init__(
        self, controller: Controller, lease: Lease, syncer: DriverFileSyncer, searcher: Searcher, inner: Any
    ) -> None:
        """`inner` is the scheduler inside a `SafeScheduler`, or None."""
        self._controller, self._lease, self._syncer = controller, lease, syncer
        self.trials: dict[str, Trial] = {}
        self.searcher = searcher
        self.inner = None if inner is None else InnerScheduler(inner, controller, self.trials)
        self._resources: set[Any] = set()  # the kinds of worker that trials have asked for
        # During a resume:
        self._newer_than_snapshot: dict[str, Trial] = {}
        self._logs: dict[str, tuple[list[dict[str, Any]], list[str]]] = {}  # results, and names in the folder

    def add_trial(self, trial: Trial) -> None:
        self.trials[trial.trial_id] = trial
        self._resources.add(trial.placement_group_factory)

    def execute(self, command: commands.Command) -> Any:
        """Returns the event or the answer for Ray that the command leads to, if any."""
        controller, trials = self._controller, self.trials
        match command:
            # Storage
            case commands.CheckLease():
                self._lease.check()
            case commands.PublishLogs():
                self._syncer.publish_logs(command.folder)
            case commands.WriteJournal():
                self._journal.append(command.events)
            case commands.SaveSearcher():
                self.searcher.save(command)
            case commands.TakeSnapshot():
                self._take_snapshot()
            # The controller
            case commands.KeepIdleWorkers():
                self._keep_idle_workers(command.count)
            case commands.Decide():
                return getattr(TrialScheduler, command.decision.name)
            case commands.StartTrial():
                return trials[command.trial_id]
            case commands.RetryUncounted():
                return True
            case commands.KillWorker():
                controller.workers.kill(trials[command.trial_id])
            case commands.EndLoop():
                time_budget.end_loop()
            case commands.SaveTrial():
                controller.save(trials[command.trial_id])
            case commands.PauseWithoutSaving():
                controller.tune_controller.pause_trial(trials[command.trial_id], should_checkpoint=False)
            case commands.SetStatus():
                controller.set_status(trials[command.trial_id], getattr(Trial, command.status.name))
            case commands.StopTrial():
                self._stop(command)
            case commands.ForgetMissingCheckpoints():
                checkpoint_records.forget_all_missing(trials[command.trial_id])
            case commands.Abort():
                raise command.error
            # The searcher
            case commands.TellSearcher():
                self.searcher.tell(command.searcher_id, command.result)
            case commands.CompleteInSearcher():
                self.searcher.complete(command.searcher_id, command.result)
            case commands.ReopenInSearcher():
                self.searcher.reopen(trials[command.trial_id])
            case commands.FinishSearcher():
                self.searcher.algorithm.set_finished()
            # Starting and resuming
            case commands.ArchiveJournal():
                archive_journal(controller.experiment, command.name)
            case commands.RemoveSavedState():
                (controller.experiment / SEARCHER_STATE).remove()
                (controller.experiment / SCHEDULER_STATE).remove()
            case commands.OpenJournal():
                self._journal = Journal(controller.experiment, command.records)
            case commands.LoadSearcher():
                saved = self._load_searcher()
                self.searcher.follow_arguments()
                return SearcherLoaded(saved, self.searcher.can_reopen, self.searcher.num_samples)
            case commands.RaiseStop():
                self._raise_stop(command)
            case commands.AddTrial():
                trial = self._newer_than_snapshot.pop(command.trial_id)
                controller.tune_controller.add_trial(trial)
                restore_sampled_values(trial)
                self.add_trial(trial)
            case commands.ReadLogs():
                logs = {trial_id: self._read_log(trials[trial_id]) for trial_id in command.trial_ids}
                return LogsRead(logs, self.inner.load() if self.inner else None)
            case commands.RegisterCheckpoints():
                self._register_checkpoints(command)
            case _:
                return self._execute_on_inner_scheduler(command)
        return None

    def _execute_on_inner_scheduler(self, command: commands.Command) -> Any:
        assert self.inner, command
        match command:
            case commands.AskScheduler():
                return self.inner.ask(command)
            case commands.AskSchedulerForTrial():
                return self.inner.choose_trial()
            case commands.SaveScheduler():
                self.inner.save(command.saved)
            case commands.AddToScheduler():
                self.inner.add(self.trials[command.trial_id])
            case commands.CompleteInScheduler():
                self.inner.complete(self.trials[command.trial_id], command.result)
            case commands.RedoExploit():
                self.inner.redo_exploit(self.trials[command.trial_id], command.with_checkpoint)
            case _:
                raise TypeError(f"The executor does not know the command {command!r}.")
        return None

    def _take_snapshot(self) -> None:
        before = self._syncer.snapshots_stored
        self._controller.tune_controller.checkpoint(force=True, wait=True)
        if self._syncer.snapshots_stored == before:  # Ray only logs an error of its syncer
            raise StorageUnavailable(
                f"Ray's snapshot could not be stored in {self._controller.experiment} (the error is above). "
                "Check the storage's space, permissions and connection, then resume."
            )

    def _keep_idle_workers(self, count: int) -> None:
        if self._resources:
            # An idle worker of one size would keep a trial of another size waiting.
            count = count if len(self._resources) == 1 else 0
            self._controller.idle_workers.keep(next(iter(self._resources)), count)

    def _stop(self, command: commands.StopTrial) -> None:
        trial = self.trials[command.trial_id]
        trial.export_formats = None  # Ray would ask a worker that the trial no longer has
        if command.tell_callbacks:
            self._controller.tune_controller.stop_trial(trial)
        self._controller.set_status(trial, getattr(Trial, command.status.name))

    def _load_searcher(self) -> SavedSearcher | None:
        if (loaded := self.searcher.load()) is None:
            return None
        stored_forms: dict[str, Any] = loaded.new_trials
        for trial_id in sorted(stored_forms.keys() - self.trials.keys()):
            state, run_metadata = stored_forms[trial_id]
            trial = self._newer_than_snapshot[trial_id] = Trial.from_json_state(state)
            trial.restore_run_metadata(run_metadata)
            self._controller.assign_storage(trial)
        new_trials = [describe(trial) for trial in self._newer_than_snapshot.values()]
        return SavedSearcher(loaded.open_trials, new_trials, loaded.settings)

    def _raise_stop(self, command: commands.RaiseStop) -> None:
        if command.takes_todays_stopper:
            time_budget.use_todays_stopper(self._controller.tune_controller)
        of_new_trials = searchers.spec_of(self.searcher.algorithm).get("stop") or {}
        for stop in (of_new_trials, *(trial.stopping_criterion for trial in self.trials.values())):
            if command.key in stop:
                stop[command.key] = max(stop[command.key], command.value)

    def _read_log(self, trial: Trial) -> TrialLog:
        rows = apply_logged_results(trial, self._syncer.fetch_logs(trial.relative_logdir))
        stored_names = checkpoint_records.stored_names(trial)
        self._logs[trial.trial_id] = rows, stored_names
        flat_rows = [flatten_dict(row) for row in rows]
        if rows and any(isinstance(callback, TBXLoggerCallback) for callback in self._controller.callbacks):
            complete_curves(trial, checkpoint_records.folder_of(trial), flat_rows)
        return TrialLog(
            rows=flat_rows,
            config=trial.config,
            last_result=flatten_dict(last_result(trial)),
            known_checkpoints=checkpoint_records.known_iterations(trial),
            stored_names=stored_names,
        )

    def _register_checkpoints(self, command: commands.RegisterCheckpoints) -> None:
        rows, stored_names = self._logs.pop(command.trial_id)
        by_iteration = {row["training_iteration"]: row for row in rows}
        results = {
            name: {**by_iteration.get(iteration, {}), "training_iteration": iteration}
            for name, iteration in command.iterations.items()
        }
        checkpoint_records.register(self.trials[command.trial_id], results, stored_names)
