"""A dataset is left out, except for its generators, a split's indices, and what training has changed."""

from __future__ import annotations

from collections.abc import Sized
from typing import TYPE_CHECKING, Any

import numpy as np

from tune_resume.checkpoint.state_files import Node
from tune_resume.state import values
from tune_resume.state.arrays import Array, entry_alone
from tune_resume.state.kinds.base import Kind, Parts, class_name, undotted
from tune_resume.state.kinds.objects import OBJECT, attributes, set_attributes

if TYPE_CHECKING:
    from tune_resume.state.walk import Walk

LARGEST_HASHED = 16 << 20
_ALWAYS_SAVED = {"dataset", "random", "numpy_generator", "random_state", "torch_generator"}


def _mark(value: Any) -> Any:
    """Changes when the value does, as far as a quick look can tell."""
    if (plain := values.encode(value)) is not values.NOT_PLAIN:
        return plain
    if type(value) is np.ndarray and value.nbytes <= LARGEST_HASHED and values.is_raw(value.dtype):
        return id(value), entry_alone(value)
    if hasattr(type(value), "is_inference"):  # a tensor counts its own changes
        return id(value), value.is_inference() or value._version
    builtin = isinstance(value, Sized) and type(value).__module__ in ("builtins", "collections")
    return id(value), builtin and len(value)


class Dataset(Kind):
    def refine(self, obj: Any, from_setup: bool, walk: Walk) -> Kind:
        return self if from_setup else OBJECT

    def describe(self, obj: Any, node: Node, walk: Walk) -> tuple[Parts, list[Array]]:
        current = attributes(obj)
        # The values are kept with their marks, so that no other object can get their ids.
        at_setup = walk.memory.setdefault(id(obj), {})
        parts, is_split = {}, class_name(type(obj)) == "torch.utils.data.dataset:Subset"
        for name, value in current.items():
            if walk.kind_name(value) in _ALWAYS_SAVED or (name == "indices" and is_split):
                parts["." + name] = value
            elif walk.at_setup:
                at_setup[name] = (_mark(value), value)
            elif name not in at_setup or at_setup[name][0] != _mark(value):
                at_setup.pop(name, None)
                parts["." + name] = value
        return parts, []

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        set_attributes(obj, undotted(parts))


DATASET = Dataset("dataset")
