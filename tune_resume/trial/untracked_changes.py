"""Notices a random generator, a `batches` or a torch module that steps change and a `Loop` does not save.

It is only a warning, since the user's code may save it in some other way, or reset it in each step.
"""

import pickle
import random
import sys
import weakref
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np

from tune_resume.state.names import class_name
from tune_resume.state.rng import is_global_generator
from tune_resume.trial.frames import Variable, callers_variables

Mark = Callable[
    [], object
]  # gives a value that changes when its object does, or None if that does not matter


class UntrackedChanges:
    def __init__(self) -> None:
        self._suspects: dict[str, tuple[Mark, object]] = {}  # by variable, with the first mark

    def watch(self, saved_ids: Callable[[], Collection[int]], not_saved: Collection[str]) -> None:
        """Call it before the first step: one that a step makes for itself carries nothing over."""
        variables = callers_variables()
        found = [pair for pair in variables if or_none(partial(is_watched, *pair))]
        saved = saved_ids() if found else ()
        # A saved object may hold one inside its pickle or its `state_dict`.
        owners = {
            variable.name
            for variable, value in variables
            if variable.attribute is None and (id(value) in saved or variable.name in not_saved)
        }
        passed = {id(value) for each, value in found if each.name in owners or str(each) in not_saved}
        self._suspects = {}
        for variable, value in sorted(found, key=lambda pair: len(str(pair[0]))):
            if id(value) not in saved and id(value) not in passed:
                passed.add(id(value))
                if mark := or_none(partial(mark_of, value, saved)):
                    self._suspects[str(variable)] = (mark, or_none(mark))

    def new_warnings(self) -> list[str]:
        marks = {name: (first, or_none(mark)) for name, (mark, first) in self._suspects.items()}
        changed = [name for name, (first, now) in marks.items() if now not in (first, None)]
        for name in changed:
            del self._suspects[name]
        return [warning_about(name) for name in changed]


def warning_about(name: str) -> str:
    keyword = name.rpartition(".")[2]
    keyword = {"self": "trainer", "state": "train_state"}.get(keyword, keyword)  # `track` refuses these
    return (
        f"A step has changed {name}, which is not tracked, so a resume starts it anew and may give other "
        f"numbers. Add loop.track({keyword}={name}), or if each step resets it or it does not matter, list "
        f"{name!r} in not_saved."
    )


def or_none(look: Callable[[], Any]) -> Any:
    """The user did not give these objects to the `Loop`, so no oddity of theirs may stop the training."""
    try:
        return look()
    except Exception:
        return None


def is_watched(variable: Variable, value: Any) -> bool:
    if variable.name.startswith("_") or (variable.attribute or "").startswith("_"):
        return False  # a library's own, or a notebook's earlier output
    return has_mark(value)


def has_mark(value: Any) -> bool:
    if type(value) in (random.Random, np.random.RandomState):
        return not is_global_generator(value)
    if type(value) is np.random.Generator or is_batches(value):
        return True
    torch = sys.modules.get("torch")
    if torch and type(value) is torch.Generator:
        return value is not torch.default_generator
    return is_module(value)


def is_module(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(type(value), torch.nn.Module)


def mark_of(value: Any, saved_ids: Collection[int]) -> Mark:
    if type(value) in (random.Random, np.random.RandomState, np.random.Generator):
        return partial(pickle.dumps, value)
    if is_batches(value):
        reference = weakref.ref(value)
        return lambda: reference() and position_of(reference())
    if type(value) is sys.modules["torch"].Generator:
        seed = value.initial_seed()  # a step that seeds it anew carries nothing over in it
        return lambda: value.get_state().numpy().tobytes() if value.initial_seed() == seed else None
    # A wrapper, such as `torch.compile`'s, has only the saved model's weights.
    weights = (weight for weight in (*value.parameters(), *value.buffers()) if id(weight) not in saved_ids)
    is_lazy = sys.modules["torch"].nn.parameter.is_lazy
    return partial(_versions, [weakref.ref(w) for w in weights if not is_lazy(w) and not w.is_inference()])


def is_batches(value: Any) -> bool:
    return class_name(type(value)) == "tune_resume.data.endless:Batches"


def position_of(batches: Any) -> tuple[int, ...]:
    """Its epoch and its batch in that. Empty before the first batch."""
    cursor = batches.__getstate__()["cursor"]
    return (cursor["epoch"], cursor["position"]) if cursor else ()


def _versions(references: "list[weakref.ref[Any]]") -> object:
    """torch counts the changes that are made to a tensor in place."""
    weights = [reference() for reference in references]
    versions = [weight._version for weight in weights if weight is not None]
    return versions if len(versions) == len(weights) else None
