"""Keeps Ray's list of a trial's checkpoints true to the journal and to the trial's folder."""

from collections.abc import Iterable, Mapping
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.result import EPISODES_TOTAL, TIME_TOTAL_S, TIMESTEPS_TOTAL, TRAINING_ITERATION

from tune_resume.checkpoint.history import checkpoint_number, has_damage_note
from tune_resume.storage.path import StoragePath
from tune_resume.tune.driver.trials import last_result
from tune_resume.tune.private.checkpoints import path_of, training_result
from tune_resume.tune.private.trial import forget_checkpoints, known_checkpoints

_COUNTERS = (TRAINING_ITERATION, TIME_TOTAL_S, TIMESTEPS_TOTAL, EPISODES_TOTAL)


def folder_of(trial: Trial) -> StoragePath:
    return StoragePath(trial.storage.storage_filesystem, trial.path)


def latest(trial: Trial) -> StoragePath | None:
    """The checkpoint that Ray would restore."""
    return path_of(trial.checkpoint) if trial.checkpoint else None


def latest_if_own(trial: Trial) -> StoragePath | None:
    """The same, unless it is another trial's."""
    checkpoint = latest(trial)
    return checkpoint if checkpoint and checkpoint.parent.path == folder_of(trial).path else None


def known_iterations(trial: Trial) -> dict[str, int]:
    """The iteration of each checkpoint in Ray's list, by name."""
    return {path_of(k).name: int(k.metrics.get(TRAINING_ITERATION, 0)) for k in known_checkpoints(trial)}


def complete_latest(trial: Trial, saved: Mapping[str, int], keys: Iterable[str]) -> None:
    """Ray restores the counters from here, and TUNE_ONLY_STORE_CHECKPOINT_SCORE_ATTRIBUTE drops them."""
    result, checkpoint = last_result(trial), latest_if_own(trial)
    if checkpoint and saved.get(checkpoint.name) == result[TRAINING_ITERATION]:
        for key in result.keys() & {*_COUNTERS, *keys}:
            trial.latest_checkpoint_result.metrics.setdefault(key, result[key])
        _number_next_after(trial, checkpoint.name)


def forget_latest_if_missing(trial: Trial) -> str | None:
    """Ray would fail the trial on a checkpoint that is gone. Returns a note of what was done instead."""
    checkpoint = latest(trial)
    if not checkpoint or trial.checkpoint.path == trial.restore_path or checkpoint.exists():
        return None
    name = checkpoint.name
    if not latest_if_own(trial):
        name = f"{checkpoint.parent.name}/{name}, which it was to copy,"
    forget_checkpoints(trial, [trial.latest_checkpoint_result])
    forget_all_missing(trial)
    return f"{name} is missing, so it resumes from the newest of its own that is left, if any"


def stored_names(trial: Trial) -> list[str]:
    """What the trial's folder holds, but for checkpoints that were set aside as damaged."""
    names = set(folder_of(trial).names())
    return sorted(name for name in names if not has_damage_note(name, names))


def forget_all_missing(trial: Trial) -> None:
    present = set(stored_names(trial))
    forget_checkpoints(
        trial, [known for known in known_checkpoints(trial) if path_of(known).name not in present]
    )


def register(trial: Trial, results: Mapping[str, dict[str, Any]], names: Iterable[str]) -> None:
    """Tell Ray of checkpoints that its snapshot lacks, given the result of each by name."""
    if results:
        forget_all_missing(trial)  # or `num_to_keep` would count them
    for name, result in results.items():
        trial.on_checkpoint(training_result(folder_of(trial) / name, result))
    for name in names:
        _number_next_after(trial, name)


def _number_next_after(trial: Trial, name: str) -> None:
    """So that a plain Trainable does not write over a checkpoint that Ray had not heard of."""
    if (number := checkpoint_number(name)) is not None:
        trial.storage.current_checkpoint_index = max(trial.storage.current_checkpoint_index, number)
