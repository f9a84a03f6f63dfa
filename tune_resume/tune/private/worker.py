"""What a trial's process needs of Ray: its folder, its counters, its session and its actors."""

from __future__ import annotations

import copy
from typing import Any

from ray import tune
from ray._private.state import actors
from ray.train._internal.session import get_session

from tune_resume.storage.layout import POOL
from tune_resume.storage.path import StoragePath
from tune_resume.trial.progress import Progress
from tune_resume.tune.private.checkpoints import is_training_result, path_of, training_result
from tune_resume.tune.private.frames import ray_frames

COUNTERS = {"time_total_s": "_time_total", "timesteps_total": "_timesteps_total"}
COUNTERS |= {"episodes_total": "_episodes_total"}
ACTOR_ATTRIBUTE_PREFIX = "__ray"
LATE_TRAINABLE_ATTRIBUTES = {"_monitor"}  # Ray sets these after `setup`


def trial_places(trainable: Any) -> tuple[StoragePath | None, StoragePath | None]:
    """The trial's folder and the experiment's pool. Neither exists for a trainable run by hand."""
    if not (storage := trainable._storage):
        return None, None
    folder = StoragePath(storage.storage_filesystem, storage.trial_fs_path)
    return folder, folder.parent / POOL


def highest_number(trainable: Any) -> int:
    return int(trainable._storage.current_checkpoint_index)


def persist_artifacts(trainable: Any) -> None:
    storage = trainable._storage
    storage.persist_artifacts(force=storage.sync_config.sync_artifacts_on_checkpoint)


def progress_of(trainable: Any) -> Progress:
    counters = {key: getattr(trainable, name) for key, name in COUNTERS.items()}
    return Progress(trainable._iteration, counters, trainable._last_result)


def progress_in(pointer: Any) -> Progress:
    """What Ray's records say of a checkpoint."""
    metrics = pointer.metrics if is_training_result(pointer) else {}
    return Progress(
        metrics.get("training_iteration", 0), {key: metrics.get(key) for key in COUNTERS}, metrics
    )


def set_progress(trainable: Any, progress: Progress) -> None:
    for key, name in COUNTERS.items():
        setattr(trainable, name, progress.counters.get(key))
    trainable._time_total = trainable._time_total or 0.0
    trainable._iteration, trainable._last_result = progress.iteration, progress.result
    trainable._time_since_restore = trainable._timesteps_since_restore = 0
    trainable._iterations_since_restore = 0


def reissue(trainable: Any, result: dict[str, Any]) -> dict[str, Any]:
    trainable._last_result = {**result, "config": trainable.config}
    return trainable._last_result


def is_own_actor(actor: Any) -> bool:
    """Whether this process made the actor, and did not detach it."""
    return bool(actor._ray_original_handle) and not actors(actor._actor_id.hex()).get("IsDetached")


def call_in_actor(actor: Any, function: Any, *arguments: Any) -> Any:
    """Runs `function(instance, *arguments)` in the actor's process."""
    return actor.__ray_call__.remote(function, *arguments)


class FunctionTrial:
    """The trial that the calling function trainable belongs to."""

    def __init__(self, trainable: Any) -> None:
        self._trainable, self._session = trainable, get_session()
        self.trial_id, self.config = trainable.trial_id, copy.deepcopy(trainable.config)
        self.folder, self.pool = trial_places(trainable)
        checkpoint = tune.get_checkpoint()
        self.pointer = checkpoint and path_of(checkpoint)
        self.highest_number = highest_number(trainable)

    @classmethod
    def current(cls) -> FunctionTrial | None:
        frame = next(ray_frames("_trainable_func"), None)
        return cls(frame.f_locals["self"]) if frame else None

    def report(self, result: dict[str, Any], checkpoint: StoragePath | None) -> None:
        """As `tune.report`, for a checkpoint that is in storage already."""
        vars(self._session).pop("report", None)  # see `report_later`
        if checkpoint:
            persist_artifacts(self._trainable)
        metrics = {**result, "checkpoint_dir_name": checkpoint and checkpoint.name}
        self._session._report_training_result(training_result(checkpoint, metrics))

    def report_later(self, result: dict[str, Any]) -> None:
        """Just before the function's next report, which Ray makes for it when it returns. Told now, Ray
        might stop the trial while an exception is still on its way out, and the error would be lost."""

        def report_both(*args: Any, **kwargs: Any) -> None:
            self.report(result, None)
            self._session.report(*args, **kwargs)

        self._session.report = report_both
