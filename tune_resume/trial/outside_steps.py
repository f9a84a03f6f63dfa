"""Notices code outside a `Loop`'s steps that a resumed run executes at another point than an unbroken one.

What it finds is only a warning, since the steps may not depend on it.
"""

import pickle
from collections.abc import Callable, Mapping
from typing import Any

from tune_resume.state.arrays.safetensors import fingerprint
from tune_resume.state.format.document import join, node_ref
from tune_resume.state.registry import library_of
from tune_resume.state.rng import get_rng_state
from tune_resume.state.save.walk import Walk
from tune_resume.trial.untracked_changes import is_batches, position_of

GENERATORS = "the global random generators"
MAX_NAMES_SHOWN = 3


class ChangesAfterRestore:
    """Finds `lr *= 0.1` between two calls of `steps`, which a resume in the second applies once more."""

    def __init__(self, walk: Callable[[], Walk]) -> None:
        self._walk = walk
        self._generators: bytes | None = None  # None unless a resumed run is yet to reach its step
        self._objects: dict[str, Any] | None = None

    def on_resumed(self) -> None:
        self._generators = _generators()

    def on_earlier_phase(self) -> None:
        """For a call of `steps` that ends before the restored step. The checkpoint has what follows it."""
        if self._generators is not None and self._objects is None:
            self._objects = values_by_path(self._walk())

    def forget(self) -> None:
        self._generators = self._objects = None

    def warning(self, step: int) -> str | None:
        """Call it when the run has reached the restored step."""
        changed = []
        if self._objects is not None:
            now = values_by_path(self._walk())
            changed = [path for path in self._objects | now if self._objects.get(path) != now.get(path)]
        if self._generators not in (None, _generators()):
            changed.insert(0, GENERATORS)
        self.forget()
        if not changed:
            return None
        return (
            f"Code between the restore and step {step} has changed {', '.join(changed[:MAX_NAMES_SHOWN])}. "
            "An unbroken run ran that code at an earlier step, so this run may give other numbers. Run it "
            "only at its own step, as in `if loop.iteration == 0:`, or before the restore."
        )


def _generators() -> bytes:
    state = get_rng_state()
    # A pickled tensor holds its address, so equal ones would differ.
    tensors = [state.pop("torch"), *state.pop("cuda", ())] if "torch" in state else []
    return pickle.dumps([state, [tensor.numpy().tobytes() for tensor in tensors]])


def values_by_path(walk: Walk) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for number, node in enumerate(walk.nodes):
        for label, value in node.get("parts", {}).items():
            # Steps call `model.train()` themselves, after an evaluation's `model.eval()`.
            if node_ref(value) is None and label != ".training":
                values[join(node["path"], label)] = repr(value)
        if arrays := walk.arrays.get(number):
            values[node["path"]] = [fingerprint(array, library_of(array)) for array in arrays]
    return values


def early_batch_warnings(objects: Mapping[str, Any]) -> list[str]:
    """Call it just before the restore."""
    return [
        f"A batch was taken from {name} before the restore, so it is an epoch's first at every start. If a "
        f"step trains on it, as with zip({name}, loop.steps()) or a prefetch, this run gives other numbers "
        f"than an unbroken one. Call next({name}) inside the step that uses the batch."
        for name, value in objects.items()
        if is_batches(value) and position_of(value)
    ]
