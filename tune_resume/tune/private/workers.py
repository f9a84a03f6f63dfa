"""The processes of a controller's trials."""

from typing import Any

import ray
from ray.tune.experiment import Trial

from tune_resume.tune.private import names


class Workers:
    def __init__(self, tune_controller: Any) -> None:
        self._controller = tune_controller
        self._sees_new_workers = names.has(
            names.CONTROLLER, "_trial_to_actor", "_actor_manager"
        ) and names.has(names.ACTOR_MANAGER, "_live_actors_to_ray_actors_resources")

    def in_setup(self) -> list[str]:
        """The trials whose worker has its resources, and is starting or being reused."""
        trials = (
            self._controller._trial_to_actor if self._sees_new_workers else self._controller._resetting_trials
        )
        return [trial.trial_id for trial in trials if trial.status == Trial.PENDING and self._actor_of(trial)]

    def kill(self, trial: Trial) -> None:
        """Ray then reports a dead worker, and frees its resources."""
        if actor := self._actor_of(trial):
            ray.kill(actor)

    def _actor_of(self, trial: Trial) -> Any:
        if not self._sees_new_workers:
            return trial.temporary_state.ray_actor  # a new worker is here only once its setup has ended
        live = self._controller._actor_manager._live_actors_to_ray_actors_resources
        actor, _resources = live.get(self._controller._trial_to_actor.get(trial), (None, None))
        return actor
