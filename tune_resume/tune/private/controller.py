"""Ray's `TuneController`, as far as the driver needs more of it than Ray offers to a scheduler."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Protocol

import ray
from ray import tune
from ray.tune.callback import CallbackList
from ray.tune.experiment import Trial

from tune_resume.log import logger
from tune_resume.storage.path import StoragePath
from tune_resume.tune.private import names, speed
from tune_resume.tune.private.workers import Workers


class Listener(Protocol):
    def on_status_changed(self, trial: Trial) -> None: ...

    def on_task_failed(self, trial: Trial, error: Exception) -> bool:
        """Returns whether it counts against `max_failures`."""

    def on_result_arriving(self, trial: Trial, result: dict[str, Any]) -> None:
        """Nothing has seen the result yet, so it may be changed."""

    def wants_metric_check(self) -> bool: ...

    def save_limit_s(self) -> float:
        """How long the driver may stand still for a save that it has to wait for."""


def unwrap(given: Any) -> Any:
    """The `TuneController` behind the wrapper that Ray passes to a scheduler."""
    return given.get_trials.__self__


class Controller:
    def __init__(self, given: Any) -> None:
        names.warn_if_untested()
        names.check(names.DRIVER_NAMES)
        self.for_scheduler = given
        self.tune_controller = unwrap(given)
        self.idle_workers = speed.IdleWorkers(self.tune_controller)
        self.workers = Workers(self.tune_controller)
        self.name: str = self._storage.experiment_dir_name
        self.experiment = StoragePath(self._storage.storage_filesystem, self._storage.experiment_fs_path)

    @property
    def _storage(self) -> Any:
        return self.tune_controller._checkpoint_manager._storage

    @property
    def staging_folder(self) -> Path:
        """Where the driver writes its files before they are copied to storage."""
        return Path(self._storage.experiment_driver_staging_path)

    @property
    def fails_fast(self) -> bool:
        return bool(self.tune_controller._fail_fast)

    @property
    def failed_fast(self) -> bool:
        return self.fails_fast and self.tune_controller._has_errored

    @property
    def callbacks(self) -> list[tune.Callback]:
        return list(self.tune_controller._callbacks._callbacks)

    def replace_callbacks(self, callbacks: CallbackList) -> None:
        self.tune_controller._callbacks = callbacks

    def replace_search_algorithm(self, search_algorithm: Any) -> None:
        self.tune_controller._search_alg = search_algorithm

    def replace_syncer(self, syncer: Any) -> None:
        manager = self.tune_controller._checkpoint_manager
        self._workers_syncer = manager._storage.syncer
        manager._storage = copy.copy(manager._storage)  # the original goes to the workers
        manager._storage.syncer = syncer
        speed.skip_forced_snapshots(manager)

    def listen(self, listener: Listener) -> None:
        """By a subclass, because an attribute that is set on the controller would go into the snapshot."""
        controller = self.tune_controller
        controller.__class__ = _with_listener(speed.keeping_starting_workers(type(controller)), listener)

    def forget_last_driver(self) -> None:
        """Its queued PAUSE would fire mid-rung, and its error would trip `fail_fast` again."""
        self.tune_controller._queued_trial_decisions.clear()
        self.tune_controller._cached_trial_decisions.clear()
        self.tune_controller._has_errored = False

    def set_status(self, trial: Trial, status: str) -> None:
        """For a trial that has no worker."""
        controller = self.tune_controller
        controller._set_trial_status(trial, status)
        if trial.is_finished():
            controller.get_live_trials().discard(trial)
        else:
            controller.get_live_trials().add(trial)
        controller._mark_trial_to_checkpoint(trial)

    def save(self, trial: Trial) -> None:
        self.tune_controller._schedule_trial_save(trial)

    def assign_storage(self, trial: Trial) -> None:
        """Put a trial in today's folder. A restored searcher makes its trials where the search began."""
        storage = copy.copy(self._storage)
        storage.syncer = self._workers_syncer
        storage.trial_dir_name = trial.storage.trial_dir_name
        trial.storage = storage  # it has no checkpoints to move yet
        trial.init_local_path()  # fixes the name of its folder, which holds the time


@contextmanager
def _uncounted(trial: Trial) -> Iterator[None]:
    """Ray retries a failure that it handles in this block, and the trial's count stays as it is."""
    allowed, used = trial.max_failures, trial.run_metadata.num_failures
    trial.max_failures = -1
    try:
        yield
    finally:
        trial.max_failures, trial.run_metadata.num_failures = allowed, used


def _with_listener(base: type, listener: Listener) -> type:
    class ListeningController(base):
        def _set_trial_status(self, trial: Trial, status: str) -> None:
            super()._set_trial_status(trial, status)
            listener.on_status_changed(trial)

        def _trial_task_failure(self, trial: Trial, exception: Exception) -> None:
            # A worker that dies during a reset is reported twice, and Ray retries neither that nor an
            # exception in a reset.
            if getattr(trial.temporary_state, "last_failure", None) is exception:
                return
            trial.temporary_state.last_failure = exception
            if trial in self._resetting_trials:
                self._resetting_trials.remove(trial)
                if trial.status == Trial.PENDING:
                    self._set_trial_status(trial, Trial.RUNNING)
                    self._unstage_trial_with_resources(trial)
            counts = listener.on_task_failed(trial, exception)
            self._queued_trial_decisions.pop(trial.trial_id, None)
            with nullcontext() if counts else _uncounted(trial):
                super()._trial_task_failure(trial, exception)

        def _schedule_trial_pause(self, trial: Trial, should_checkpoint: bool = True) -> None:
            # Synchronous PBT pauses a trial that may be saving. Ray would then stop it for good after its
            # next save, and the abandoned save could be written after the exploit.
            if trial.is_saving and not should_checkpoint:
                self._wait_for_save(trial, listener.save_limit_s())
                trial.temporary_state.saving_to = None
                self._cached_trial_decisions.pop(trial.trial_id, None)
            super()._schedule_trial_pause(trial, should_checkpoint)

        def _process_trial_result(self, trial: Trial, result: dict[str, Any]) -> Any:
            listener.on_result_arriving(trial, result)
            return super()._process_trial_result(trial, result)

        def _wait_for_save(self, trial: Trial, limit_s: float) -> None:
            timeout_s = limit_s if math.isfinite(limit_s) else None
            if not ray.wait([trial.temporary_state.saving_to.future], timeout=timeout_s)[0]:
                logger.warning(
                    "Trial %s did not end its save within %g s, and the scheduler is pausing it, so its "
                    "worker is killed.",
                    trial.trial_id,
                    limit_s,
                )
                Workers(self).kill(trial)

        def _validate_result_metrics(self, result: dict[str, Any]) -> None:
            if listener.wants_metric_check():
                super()._validate_result_metrics(result)

    return ListeningController
