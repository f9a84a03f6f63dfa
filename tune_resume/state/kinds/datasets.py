"""A dataset is left out, except for its generators, a split's indices, and what training has changed."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator
from operator import is_
from typing import TYPE_CHECKING, Any

import numpy as np

from tune_resume.state import values
from tune_resume.state.arrays import Array, entry_alone
from tune_resume.state.format.document import Node
from tune_resume.state.kinds import kind_of
from tune_resume.state.kinds.base import ABSENT, Kind, Parts, class_name, undotted
from tune_resume.state.kinds.glance import GENERATORS, glance, held_by
from tune_resume.state.kinds.objects import OBJECT, attributes, set_attributes

if TYPE_CHECKING:
    from tune_resume.state.build import Builder
    from tune_resume.state.plan import Plan
    from tune_resume.state.walk import Walk

LARGEST_HASHED = 16 << 20
_FOLDERS = re.compile(r"(?<=['\"])[^'\"]*/")


def _has_state(obj: Any, walk: Walk) -> bool:
    kind = walk.kind_name(obj)
    return kind in GENERATORS or kind == "dataset" or (isinstance(obj, Iterator) and kind != "left_out")


def _mark(obj: Any, walk: Walk) -> Any:
    """Equal for equal contents, in any process. Of a large array only some rows are read."""
    kind = kind_of(type(obj))
    is_tensor = class_name(type(obj)) == "torch:Tensor" and not obj.requires_grad
    is_array = type(obj) is np.ndarray and values.is_raw(obj.dtype)
    if is_array or (is_tensor and kind.refine(obj, True, walk) is kind):
        return entry_alone(obj[:: obj.nbytes // LARGEST_HASHED + 1] if obj.ndim else obj).hash
    return len(obj) if kind.name == "set" else None


class _Input:
    """An attribute as `setup` made it."""

    def __init__(self, value: Any, inside: list[Any], walk: Walk) -> None:
        self._value, self._looks, shown = value, [], list[Any]()
        for obj in inside:
            if (plain := values.encode(obj)) is values.NOT_PLAIN:
                self._looks.append((obj, held := held_by(obj, walk), mark := _mark(obj, walk), _writes(obj)))
                shown.append((len(held), mark))
            else:
                shown.append(_FOLDERS.sub("", repr(plain)))  # the data may move
        self.digest = zlib.crc32(ascii(shown).encode())

    def is_still(self, value: Any, walk: Walk) -> bool:
        if (plain := values.encode(value)) is not values.NOT_PLAIN:
            return repr(plain) == repr(values.encode(self._value))
        for obj, held, mark, writes in self._looks:
            if id(obj) in walk.origins:  # something else holds it too, and saves it
                continue
            now = held_by(obj, walk)
            if (len(now), _writes(obj), _mark(obj, walk)) != (len(held), writes, mark):
                return False
            if not all(map(is_, now, held)):
                return False
        return value is self._value


def _writes(obj: Any) -> int:
    """A tensor counts its own changes."""
    return obj._version if hasattr(type(obj), "is_inference") and not obj.is_inference() else 0


class Dataset(Kind):
    def refine(self, obj: Any, from_setup: bool, walk: Walk) -> Kind:
        return self if from_setup else OBJECT

    def describe(self, obj: Any, node: Node, walk: Walk) -> tuple[Parts, list[Array]]:
        inputs: dict[str, _Input] = walk.memory.setdefault(id(obj), {})
        parts, is_split = {}, class_name(type(obj)) == "torch.utils.data.dataset:Subset"
        for name, value in attributes(obj).items():
            if walk.at_setup and not (name == "indices" and is_split) and walk.saves(node, "." + name):
                inside = glance([value], walk)
                if not any(_has_state(item, walk) for item in [value, *inside]):
                    inputs[name] = _Input(value, inside, walk)
                    node.setdefault("inputs", {})[name] = inputs[name].digest
            elif name in inputs and not inputs[name].is_still(value, walk):
                del inputs[name]
            if name not in inputs:
                parts["." + name] = value
        return parts, []

    def prepare(self, number: int, plan: Plan) -> None:
        super().prepare(number, plan)
        node = plan.nodes[number]
        if number in plan.live and not (plan.request.filling or plan.request.adapting):
            now = plan.now_node(number).get("inputs", {})
            for name, digest in plan.then[node["origin"]].get("inputs", {}).items():
                if now.get(name, digest) != digest and "." + name not in node["parts"]:
                    plan.notes.append(
                        f"{node['path']}.{name} is not what setup made before, and a dataset is not saved, "
                        "so training goes on with other data. Seed its randomness, and sort sets and "
                        "lists of files."
                    )

    def create(self, live: Any, number: int, builder: Builder) -> Any:
        for name in undotted(builder.nodes[number]["parts"]) if live is not ABSENT else ():
            builder.plan.now.memory.get(id(live), {}).pop(name, None)  # once saved, always saved
        return super().create(live, number, builder)

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        set_attributes(obj, undotted(parts))


DATASET = Dataset("dataset")
