"""One driver's part of a search: turns Ray's calls into events, and has the commands carried out."""

import threading
import time
from contextlib import ExitStack
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.utils import flatten_dict

from tune_resume.experiment.lease import Lease
from tune_resume.experiment.ray_files import SNAPSHOT_PREFIX
from tune_resume.log import logger
from tune_resume.search import commands, tune_events
from tune_resume.search.coordinator import Coordinator
from tune_resume.search.journal import read_journal
from tune_resume.search.messages import log_summary
from tune_resume.search.policy import Policy
from tune_resume.search.trials import Status
from tune_resume.search.watchdog import FIRST_OVERDUE_S
from tune_resume.trial.results import make_numbers_plain
from tune_resume.tune.driver import checkpoint_records
from tune_resume.tune.driver.check_runner import CheckRunner
from tune_resume.tune.driver.cluster import WantedWorkers
from tune_resume.tune.driver.executor import Executor
from tune_resume.tune.driver.file_syncer import DriverFileSyncer
from tune_resume.tune.driver.fresh_start import FreshStart, how_to_resume
from tune_resume.tune.driver.searcher import SearchAlgorithmProxy, Searcher
from tune_resume.tune.driver.sigterm import SigtermHandler
from tune_resume.tune.driver.startup_hint import StartupHint
from tune_resume.tune.driver.suggester import Suggester, restore_sampled_values
from tune_resume.tune.driver.trials import describe, describe_failure, last_result
from tune_resume.tune.private.checkpoints import path_of
from tune_resume.tune.private.controller import Controller
from tune_resume.tune.private.run_arguments import RunArguments, current_arguments
from tune_resume.tune.private.worker import WORKERS_KEY, call_in_actor, free_workers

_last_session = threading.local()


def open_session(
    controller: Controller, policy: Policy, suggester: Suggester, inner: Any = None
) -> "DriverSession":
    """Take the lease, and start or resume the search. `inner` is the scheduler inside a `SafeScheduler`."""
    # A second Ctrl-C skips Ray's clean-up, which leaves a notebook holding the lease.
    if previous := getattr(_last_session, "resources", None):
        previous.close()
    arguments = current_arguments()
    if arguments.experiments > 1:
        raise ValueError(
            f"tune.run got {arguments.experiments} experiments; this scheduler keeps the journal of one. "
            "Nothing was started. Call tune.run once for each."
        )
    resources = _last_session.resources = ExitStack()
    try:
        lease = _take_lease(controller, arguments, resources)
        searcher = Searcher(suggester, controller.experiment, policy.search.settings, arguments)
        session = DriverSession(controller, policy, searcher, inner, resources, lease)
        session.start(arguments)
    except BaseException:
        resources.close()
        raise
    return session


def _take_lease(controller: Controller, arguments: RunArguments, resources: ExitStack) -> Lease:
    if arguments.resume:
        return resources.enter_context(Lease(controller.experiment))
    return FreshStart(controller.experiment, controller.name, arguments.by_tuner).take_folder(resources)


class DriverSession:
    def __init__(
        self,
        controller: Controller,
        policy: Policy,
        searcher: Searcher,
        inner: Any,
        resources: ExitStack,
        lease: Lease,
    ) -> None:
        self.controller, self.coordinator = controller, Coordinator(policy)
        self.is_open = False
        self._resources = resources
        syncer = DriverFileSyncer(
            controller.staging_folder,
            controller.experiment,
            controller.tune_controller.experiment_state_file_name,
            on_snapshot=lambda: self._send(tune_events.SnapshotStored()),
        )
        controller.replace_syncer(syncer)
        self._executor = Executor(controller, lease, syncer, searcher, inner)
        self._searcher, self._algorithm = searcher, searcher.algorithm
        self._wanted_workers = WantedWorkers()
        self._proxy = SearchAlgorithmProxy(
            self._algorithm,
            next_trial=lambda: self._send(tune_events.SuggestionWanted()),
            has_unfinished=lambda: bool(self.coordinator.state.unfinished),
        )
        self._check = CheckRunner(controller.experiment, policy.search.settings["metric"])
        resources.callback(self._check.stop)
        self._sigterm = SigtermHandler(policy.search.options.grace_s)
        self._startup_hint = StartupHint(enabled=controller.idle_workers.are_reused is False)
        self._decided: Trial | None = None  # the trial whose current result Ray has asked about
        self._failure: Exception | None = None

    def _send(self, event: tune_events.TuneEvent) -> Any:
        """Carry out all that follows from the event. Returns the answer for Ray, if there is one."""
        if self._failure:
            return None
        if self._sigterm.was_received and not self.coordinator.search.is_preempted:
            self.coordinator.handle(tune_events.Preempted())
        answer = None
        for command in self.coordinator.handle(event):
            try:
                outcome = self._execute(command)
            except Exception as error:
                # Ray swallows errors in `on_checkpoint`. The commands after this one are lost, so from
                # here on the driver acts as if it had died, and raises again where Ray lets it.
                self._failure = error
                raise
            if isinstance(outcome, tune_events.TuneEvent):
                outcome = self._send(outcome)
            answer = outcome or answer
        return answer

    def _execute(self, command: commands.Command) -> Any:
        match command:
            case commands.AskSearcher():
                trial = self._searcher.next_trial(command)
                return trial or tune_events.NoSuggestion(time.monotonic(), self._algorithm.is_finished())
            case commands.Exit():
                return self.close()
            case commands.StartCheck():
                return self._check.start(self.trials[command.trial_id])
            case commands.PollCheck():
                return self._check.poll(command.limit_s)
            case commands.WaitForCheck():
                return self._check.wait(command.limit_s, lambda: self._sigterm.was_received)
            case commands.StopCheck():
                return self._check.stop()
        return self._executor.execute(command)

    # Opening and closing

    def start(self, arguments: RunArguments) -> None:
        controller = self.controller
        if controller.tune_controller.resumed:
            self._resume(arguments)
        else:
            self._start_new(arguments)
        controller.replace_search_algorithm(self._proxy)
        controller.listen(self)
        self._resources.enter_context(self._sigterm)
        self.is_open = True
        if controller.tune_controller.resumed:
            self._tick()
        else:
            how = how_to_resume(controller.experiment, controller.name, arguments.by_tuner)
            logger.info("This search is in %s. To resume it, %s.", controller.experiment, how)

    def _start_new(self, arguments: RunArguments) -> None:
        experiment = self.controller.experiment
        has_snapshot = any(name.startswith(f"{SNAPSHOT_PREFIX}-") for name in experiment.names())
        journal = read_journal(experiment)
        self._send(
            tune_events.DriverStarted(
                journal, has_snapshot, arguments.resume, arguments.may_start_new, self._searcher.num_samples
            )
        )
        for trial in self.controller.tune_controller.get_trials():
            self.on_trial_added(trial)

    def _resume(self, arguments: RunArguments) -> None:
        controller = self.controller
        for trial in controller.tune_controller.get_trials():
            trial.init_local_path()  # one that Ray has just restarted has no folder yet
            restore_sampled_values(trial)
            self._executor.add_trial(trial)
        resumed = tune_events.DriverResumed(
            read_journal(controller.experiment),
            [describe(trial) for trial in self.trials.values()],
            retries_errored=arguments.retries_errored,
            skips_unfinished=arguments.skips_unfinished,
            failed_fast=controller.failed_fast,
            stop=arguments.stop,
        )
        controller.forget_last_driver()
        self._send(resumed)

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            with self._resources:
                is_complete = (
                    self.controller.tune_controller.is_finished() and not self.controller.failed_fast
                )
                self._send(tune_events.SearchEnding(is_complete))
                log_summary(self.coordinator.state)
                if self.coordinator.search.is_preempted:
                    self._show_unfinished_as_paused()
            if self._sigterm.was_received:
                self._sigterm.exit()

    def _show_unfinished_as_paused(self) -> None:
        """Ray's clean-up has terminated each trial that had a worker, and `tune.run` returns these trials."""
        for trial_id in self.coordinator.state.unfinished:
            if self.trials[trial_id].status == Trial.TERMINATED:
                self.trials[trial_id].set_status(Trial.PAUSED)

    @property
    def trials(self) -> dict[str, Trial]:
        return self._executor.trials

    # Ray's calls, in the order of a trial's life

    def on_trial_added(self, trial: Trial) -> None:
        self._searcher.suggester.on_trial_added(trial)
        if self._executor.inner:
            self._executor.inner.add(trial)  # first, since PBT fills in the config
        self.controller.assign_storage(trial)
        self._executor.add_trial(trial)
        self._send(tune_events.TrialAdded(describe(trial), trial.get_json_state()))

    def choose_trial(self) -> Trial | None:
        self._tick()
        return self._send(tune_events.TrialWanted())

    def on_trial_started(self, trial: Trial) -> None:
        self._startup_hint.on_trial_start(self.coordinator.search.status_counts[Status.RUNNING] + 1)
        self._send(
            tune_events.TrialStarted(trial.trial_id, checkpoint_records.forget_latest_if_missing(trial))
        )

    def on_status_changed(self, trial: Trial) -> None:
        result = flatten_dict(last_result(trial))
        self._send(tune_events.StatusChanged(trial.trial_id, Status(trial.status), result))
        # Ray pauses a trial by way of this status, too.
        if trial.status == Trial.TERMINATED and WORKERS_KEY in result and trial.temporary_state.ray_actor:
            call_in_actor(trial.temporary_state.ray_actor, free_workers)

    def on_result_arriving(self, trial: Trial, result: dict[str, Any]) -> None:
        make_numbers_plain(result)  # Ray 2.44 keeps this dict, and gives the callbacks a copy
        self.coordinator.numbering.renumber(trial.trial_id, result)

    def wants_metric_check(self) -> bool:
        return self.coordinator.policy.wants_metric_check()

    def on_result(self, trial: Trial, result: dict[str, Any]) -> str:
        self._decided = trial
        make_numbers_plain(result)  # a flat copy; `on_result_arriving` needs a name that Ray may lack
        checkpoint = trial.checkpoint.path.rstrip("/") if trial.checkpoint else None
        return str(self._send(tune_events.ResultReceived(trial.trial_id, result, checkpoint)))

    def should_log(self, trial: Trial, result: dict[str, Any]) -> bool:
        if self._decided is not trial:  # Ray asks no scheduler about a result that meets `stop=`
            self._send(tune_events.FinalResultReceived(trial.trial_id, flatten_dict(result)))
        self._decided = None
        return self.coordinator.history.should_log

    def on_result_logged(self, trial: Trial, result: dict[str, Any]) -> None:
        self._startup_hint.on_result(result.get("time_this_iter_s") or 0.0)
        final = flatten_dict(result) if trial.is_finished() else None
        self._send(tune_events.ResultLogged(trial.trial_id, final))

    def on_checkpoint(self, trial: Trial, checkpoint: Any) -> None:
        """Comes before Ray adds the checkpoint to its list."""
        name = path_of(checkpoint).name if checkpoint else None
        iteration = int(last_result(trial)["training_iteration"])
        self._send(tune_events.CheckpointSaved(trial.trial_id, name, iteration))

    def on_save_ended(self, trial: Trial) -> None:
        if self._failure:  # before Ray acts on the decision that it held back for the save
            raise self._failure
        settings, saved = (
            self.coordinator.search.settings,
            self.coordinator.state.trials[trial.trial_id].saved,
        )
        checkpoint_records.complete_latest(trial, saved, keys=(settings["metric"], settings["time_attr"]))
        self.on_checkpoint(trial, None)

    def on_task_failed(self, trial: Trial, error: Exception) -> bool:
        is_uncounted = self._send(describe_failure(trial, error, self.controller.fails_fast))
        return not (is_uncounted or self._sigterm.was_received)  # a preemption signals the workers too

    def save_limit_s(self) -> float:
        return self.coordinator.search.options.step_timeout_s or FIRST_OVERDUE_S

    def on_trial_retried(self, trial: Trial) -> None:
        self._send(tune_events.TrialRetried(trial.trial_id))

    def on_step_end(self) -> None:
        if self._failure:
            raise self._failure
        if not self.coordinator.search.active_trials:
            self._check.wait_briefly()  # with no worker to wait for, Ray's loop would take a whole core
        self._tick()
        self._send(tune_events.StepEnded(self._sigterm.grace_expired))

    def _tick(self) -> None:
        finished, halted = self._algorithm.is_finished(), self._proxy.halted
        failed_fast, in_setup = self.controller.failed_fast, self.controller.workers.in_setup()
        workers = self._wanted_workers.count(next(iter(self.trials.values()), None))
        self._send(tune_events.Tick(time.monotonic(), finished, halted, failed_fast, in_setup, workers))
