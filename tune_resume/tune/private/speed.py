"""Changes to Ray's controller that only save time. Each is left out if Ray lacks a name that it needs."""

from typing import Any

from ray.tune.experiment import Trial

from tune_resume.tune.private import names


def skip_forced_snapshots(snapshot_manager: Any) -> None:
    """Ray forces a snapshot before `num_to_keep` can outdate the last. The journal knows every save."""
    if names.has(names.SNAPSHOT_MANAGER, "_sync_every_n_trial_checkpoints"):
        snapshot_manager._sync_every_n_trial_checkpoints = None


class IdleWorkers:
    """Keeps idle workers for later rungs. Ray keeps only as many as there are trials ready to start."""

    def __init__(self, tune_controller: Any) -> None:
        self._controller = tune_controller
        self._resources: Any = None
        self._count = 0

    @property
    def are_reused(self) -> bool | None:
        """None if Ray does not say."""
        return bool(self._controller._reuse_actors) if names.has(names.CONTROLLER, "_reuse_actors") else None

    def keep(self, resources: Any, count: int) -> None:
        if (count, resources) == (self._count, self._resources):
            return
        if self.are_reused and names.has(names.CONTROLLER, "_actor_cache"):
            if self._count:
                self._controller._actor_cache.increase_max(self._resources, -self._count)
            self._controller._actor_cache.increase_max(resources, count)
        self._resources, self._count = resources, count


def keeping_starting_workers(base: type) -> type:
    """A subclass of the controller that lets a worker finish starting.

    Ray allows a searcher one pending trial, and discards that trial's starting process whenever another
    worker comes free. With steps shorter than a start-up, no second worker would ever start.
    """
    needed = [entry.name for entry in names.DRIVER_NAMES if entry.why == names.KEEP_STARTING]
    if not names.has(names.CONTROLLER, *needed):
        return base

    def is_starting(controller: Any, trial: Trial) -> bool:
        actor = controller._trial_to_actor.get(trial)
        return controller._actor_manager.is_actor_started(actor) and actor not in controller._started_actors

    class PatientController(base):
        def _maybe_reuse_cached_actor(self, trial: Trial) -> bool:
            return not is_starting(self, trial) and super()._maybe_reuse_cached_actor(trial)

        def _maybe_update_trial_queue(self) -> None:
            starting = sum(is_starting(self, trial) for trial in self._pending_trials)
            self._max_pending_trials += starting
            try:
                super()._maybe_update_trial_queue()
            finally:
                self._max_pending_trials -= starting

    return PatientController
