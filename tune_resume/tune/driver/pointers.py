"""Keeps Ray's list of a trial's checkpoints true to the journal and to the folder."""

from collections.abc import Iterable, Mapping
from typing import Any

from ray.tune.experiment import Trial

from tune_resume.checkpoint.history import checkpoint_number
from tune_resume.search.state import SearchState
from tune_resume.storage.path import StoragePath
from tune_resume.tune.private import internals


def folder_of(trial: Trial) -> StoragePath:
    return StoragePath(trial.storage.storage_filesystem, trial.path)


def own_pointer(trial: Trial) -> StoragePath | None:
    """The checkpoint that Ray would restore, unless it is another trial's."""
    pointer = trial.checkpoint and internals.path_of(trial.checkpoint)
    return pointer if pointer and pointer.parent.path == folder_of(trial).path else None


def ray_saves(trial: Trial, result: Mapping[str, Any], stopping: bool) -> bool:
    """Whether Ray saves after this result of its own accord."""
    on_schedule = trial.checkpoint_freq and result["training_iteration"] % trial.checkpoint_freq == 0
    return bool(on_schedule or result.get("should_checkpoint") or (stopping and trial.checkpoint_at_end))


def record_save(ledger: SearchState, trial: Trial, checkpoint: Any) -> None:
    """`checkpoint` is None for a function that has reported none."""
    iteration = int(internals.last_result(trial)["training_iteration"])
    if checkpoint or ledger.trials[trial.trial_id].saved_iteration != iteration:
        name = checkpoint and internals.path_of(checkpoint).name
        ledger.record("saved", trial=trial.trial_id, checkpoint=name, iteration=iteration)


def complete_pointer(ledger: SearchState, trial: Trial, keys: Iterable[str]) -> None:
    """Ray restores the counters from it, and TUNE_ONLY_STORE_CHECKPOINT_SCORE_ATTRIBUTE drops them."""
    result, pointer = internals.last_result(trial), own_pointer(trial)
    if pointer and ledger.trials[trial.trial_id].saved.get(pointer.name) == result["training_iteration"]:
        for key in result.keys() & {"training_iteration", *internals.COUNTERS, *keys}:
            trial.latest_checkpoint_result.metrics.setdefault(key, result[key])
        _count_from(trial, pointer.name)


def forget_if_missing(trial: Trial) -> str | None:
    """Ray would fail the trial on a checkpoint that is gone. Says what was done instead."""
    pointer = trial.checkpoint and internals.path_of(trial.checkpoint)
    if not pointer or trial.checkpoint.path == trial.restore_path or pointer.exists():
        return None
    name = pointer.name if own_pointer(trial) else f"{pointer.parent.name}/{pointer.name}, to be taken over,"
    internals.forget_checkpoints(trial, [trial.latest_checkpoint_result])
    forget_all_missing(trial)
    return f"{name} is missing, so it resumes from the newest of its own that is left, if any"


def forget_all_missing(trial: Trial) -> None:
    present = set(folder_of(trial).names())
    known = internals.known_checkpoints(trial)
    internals.forget_checkpoints(trial, [k for k in known if internals.path_of(k).name not in present])


def adopt(ledger: SearchState, trial: Trial, results: Mapping[int, dict[str, Any]]) -> None:
    """Tell a stale snapshot of the saves since, and a rebuilt journal of the saves that Ray knows."""
    record, folder = ledger.trials[trial.trial_id], folder_of(trial)
    known = {internals.path_of(k).name: k for k in internals.known_checkpoints(trial)}
    newest, present = max(known, default=""), folder.names()
    for name in sorted(known):
        if name > max(record.saved, default=""):
            iteration = int(known[name].metrics.get("training_iteration", 0))
            ledger.record("saved", trial=trial.trial_id, checkpoint=name, iteration=iteration)
    if news := [name for name in record.saved if name > newest and name in present]:
        forget_all_missing(trial)  # or `num_to_keep` would count them
    for name in news:
        metrics = {**results.get(record.saved[name], {}), "training_iteration": record.saved[name]}
        trial.on_checkpoint(internals.training_result(folder / name, metrics))
    for name in present:
        _count_from(trial, name)


def _count_from(trial: Trial, name: str) -> None:
    """So that a plain trainable does not write over a checkpoint that Ray had not heard of."""
    if (number := checkpoint_number(name)) is not None:
        trial.storage.current_checkpoint_index = max(trial.storage.current_checkpoint_index, number)
