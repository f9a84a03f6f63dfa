"""Load objects from a checkpoint, without Ray."""

import os
from typing import Any

from tune_resume.checkpoint.history import checkpoints, newest_if_trial_folder
from tune_resume.checkpoint.verify import open_verified
from tune_resume.errors import CheckpointDamaged, StateMismatch
from tune_resume.state.registry import can_restore_in_place
from tune_resume.state.sharded import ShardedState
from tune_resume.storage.path import StoragePath


def load(path: str | os.PathLike[str], *, allow_pickle: bool = False, **objects: Any) -> None:
    """Load saved attributes into existing objects, in place. Needs no Ray cluster.

    The objects keep their devices, dtypes, `training` flags and hooks. The global random generators
    are not changed. Of a `DistributedLoop`'s checkpoint it loads rank 0's objects, with sharded tensors
    put together, and needs no process group.

    Args:
        path: One checkpoint: a folder, a URI, or a Ray `Checkpoint`. A trial's or a `Loop`'s folder
            means its newest checkpoint.
        allow_pickle: Allow unpickling, and importing the classes that the checkpoint names. Without it
            no code from the checkpoint runs, so the checkpoint may come from someone else.
        **objects: The objects to load into, each under the name of the attribute that was saved. A dotted
            name reaches inside an attribute, as in `**{"agent.model": model}`.

    Raises:
        ValueError: No object was given.
        CheckpointDamaged: `path` is not a checkpoint, or its files are not the ones that were saved.
        StateMismatch: An object does not fit the saved one, cannot be changed in place, or needs
            `allow_pickle`.
        UnsupportedVersion: A newer release wrote the checkpoint.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> tune_resume.load(results.get_best_result().checkpoint, model=model)
    """
    if not objects:
        raise ValueError("load() was given nothing to fill. Name the objects, as in load(path, model=model).")
    folder = newest_if_trial_folder(_storage_path(path))
    immutable = [name for name, obj in objects.items() if not can_restore_in_place(obj)]
    if immutable:
        raise StateMismatch(
            f"load() cannot change {', '.join(immutable)} in place, so your variable would keep its value. "
            "Pass objects such as models, arrays, lists and dicts."
        )
    roots = dict(objects)
    try:
        with open_verified(folder) as verified:
            ShardedState().restore(roots, verified, only=tuple(objects), allow_pickle=allow_pickle)
    except CheckpointDamaged as error:
        raise CheckpointDamaged(f"{folder.parent}/{error}. Nothing was loaded. {_advice(folder)}") from None
    replaced = [name for name, obj in objects.items() if roots.get(name) is not obj]
    if replaced:
        raise StateMismatch(
            f"{', '.join(replaced)} in {folder} is another kind of object than the one given. "
            f"`tune-resume inspect {folder}` shows what it holds."
        )


def _advice(folder: StoragePath) -> str:
    if folder.exists() and not folder.info().is_file:
        if inside := checkpoints(folder):
            return f"Pass one checkpoint, such as {inside[0]}."
        for entry in folder.entries():
            trial = folder / entry.base_name
            if not entry.is_file and checkpoints(trial):
                return (
                    f"It holds trials: pass the folder of one, such as {trial}, or "
                    "results.get_best_result().checkpoint."
                )
    return "Load another checkpoint."


def _storage_path(path: Any) -> StoragePath:
    if hasattr(path, "filesystem"):  # a Ray Checkpoint
        return StoragePath(path.filesystem, path.path)
    return StoragePath.at(path)
