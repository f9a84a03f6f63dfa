"""Ray's record of one checkpoint: its folder, and the result that goes with it."""

from typing import Any

import ray
from ray import tune
from ray.train._internal.session import _FutureTrainingResult, _TrainingResult

from tune_resume.storage.path import StoragePath


def is_training_result(value: object) -> bool:
    return isinstance(value, _TrainingResult)


def training_result(checkpoint: StoragePath | None, metrics: dict[str, Any]) -> Any:
    return _TrainingResult(checkpoint and tune.Checkpoint(checkpoint.path, checkpoint.fs), metrics)


def path_of(checkpoint: Any) -> StoragePath:
    """From a path, a URI, a `Checkpoint`, or what `save` returned."""
    checkpoint = checkpoint.checkpoint if is_training_result(checkpoint) else checkpoint
    if not hasattr(checkpoint, "filesystem"):
        return StoragePath.at(checkpoint)
    path = StoragePath(checkpoint.filesystem, checkpoint.path)
    return StoragePath.at(path.path) if path.backend.has_os_paths else path


def is_pending_save(value: object) -> bool:
    return isinstance(value, _FutureTrainingResult)


def finished_save(pending: Any) -> Any:
    """The `Checkpoint` of a save that PBT asked for, or None while it is under way or if it failed."""
    try:
        return ray.get(pending.future, timeout=0).checkpoint
    except ray.exceptions.RayError:
        return None
