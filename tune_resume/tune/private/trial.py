"""Ray's list of one trial's checkpoints."""

from collections.abc import Iterable
from typing import Any

from ray.tune.experiment import Trial


def known_checkpoints(trial: Trial) -> list[Any]:
    """Training results, each with a `checkpoint` and its `metrics`."""
    return list(trial.run_metadata.checkpoint_manager._checkpoint_results)


def restore_from(trial: Trial, checkpoint: Any) -> None:
    """Make a training result, or None, the one that the trial is restored from."""
    trial.run_metadata.checkpoint_manager._latest_checkpoint_result = checkpoint
    trial.run_metadata.invalidate_cache()


def forget_checkpoints(trial: Trial, gone: Iterable[Any]) -> None:
    manager, gone = trial.run_metadata.checkpoint_manager, list(gone)
    left = [known for known in known_checkpoints(trial) if known not in gone]
    manager._checkpoint_results = left
    latest = manager.latest_checkpoint_result
    if latest in gone:
        latest = max(left, key=lambda known: known.checkpoint.path, default=None)
    restore_from(trial, latest)
