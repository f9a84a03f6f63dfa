"""Fill objects from a checkpoint, without Ray."""

import os
from typing import Any

from tune_resume.checkpoint.history import checkpoints
from tune_resume.checkpoint.verify import open_verified
from tune_resume.errors import CheckpointDamaged, StateMismatch
from tune_resume.state.kinds import can_be_filled
from tune_resume.state.tracker import LiveState
from tune_resume.storage.path import StoragePath


def load(path: str | os.PathLike[str], *, allow_pickle: bool = False, **objects: Any) -> None:
    """Fill each object in place from the saved attribute of its name, as in `load(path, model=model)`.

    Tensors stay on the devices where they are. Without `allow_pickle`, nothing that the checkpoint
    names is imported or called, so it may come from someone else.
    """
    if not objects:
        raise ValueError("load() was given nothing to fill. Name the objects, as in load(path, model=model).")
    place = StoragePath(path.filesystem, path.path) if hasattr(path, "filesystem") else StoragePath.at(path)  # type: ignore[union-attr]
    state, roots = LiveState(), dict(objects)
    if fixed := [name for name, obj in objects.items() if not can_be_filled(obj)]:
        raise StateMismatch(
            f"load() cannot change {', '.join(fixed)} in place, so your variable would keep its value. "
            "Pass objects such as models, arrays, lists and dicts."
        )
    try:
        with open_verified(place) as verified:
            state.restore(roots, verified, only=tuple(objects), allow_pickle=allow_pickle)
    except CheckpointDamaged as error:
        inside = checkpoints(place) if place.exists() and not place.info().is_file else []
        advice = f"Pass one checkpoint, such as {inside[0]}." if inside else "Load another checkpoint."
        raise CheckpointDamaged(f"{place.parent}/{error}. Nothing was loaded. {advice}") from None
    if stale := [name for name, obj in objects.items() if roots.get(name) is not obj]:
        raise StateMismatch(
            f"{', '.join(stale)} in {place} is another kind of object than the one given. "
            f"`python -m tune_resume inspect {place}` shows what it holds."
        )
