"""Walk live objects into a flat list of nodes. There is no recursion, so depth has no limit."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection
from typing import Any

from tune_resume.state import names, rows, values
from tune_resume.state.arrays import Array
from tune_resume.state.format.document import Node, join
from tune_resume.state.kinds import kind_of
from tune_resume.state.kinds.base import Kind, Parts, Refusal, class_name
from tune_resume.state.kinds.containers import Container
from tune_resume.state.kinds.objects import PICKLE
from tune_resume.state.kinds.process import LEFT_OUT, NAMED, OWNER
from tune_resume.state.remote import Remote
from tune_resume.state.views import mark_views

MODELS = frozenset({"module", "wrapper", "keras", "keras_variable"})
_NEVER_IN_A_PICKLE = frozenset({"module", "optimizer", "keras", "actor", "lock"})


class Walk:
    """Node 0 is `roots` and node 1 is `generators`. Without `setup`, this is the walk of what setup built."""

    def __init__(
        self,
        roots: dict[str, Any],
        generators: dict[str, Any],
        setup: Walk | None = None,
        not_saved: Collection[str] = (),
        remote: Remote | None = None,
        owner: Any = None,
    ) -> None:
        self.nodes: list[Node] = []
        self.objects: list[Any] = []
        self.arrays: dict[int, list[Array]] = {}
        self.numbers: dict[int, int] = {}  # by id
        self.refusals: dict[str, str] = {}
        self.at_setup, self.remote = setup is None, remote
        self.origins: dict[int, int] = setup.numbers if setup else {}
        self.memory: dict[int, Any] = setup.memory if setup else {}  # for kinds, from walk to walk
        self.packer = rows.Packer(self)
        self._not_saved = not_saved
        self._special: dict[int, Kind] = dict.fromkeys(names.singletons(), NAMED)
        if owner is not None:
            self._special[id(owner)] = OWNER
        self._models: deque[tuple[int, Kind]] = deque()  # go first, so that a weight is named by its model
        self._queue: deque[tuple[int, Kind]] = deque()
        # Columns and pickles go last, when it is known which of their contents something else holds.
        self._last: deque[tuple[int, Kind]] = deque()
        self.value(roots, "")
        self.value(generators, "<generators>")
        if setup:
            self.nodes[0]["origin"] = 0
        while waiting := self._models or self._queue or self._last:
            self._expand(*waiting.popleft())
        mark_views(self.nodes, self.arrays)

    def value(self, obj: Any, path: str, in_model: bool = False) -> Any:
        """What stands for `obj` in its parent: a plain value, `[node]` or `{"row": n}`."""
        if (number := self.numbers.get(id(obj))) is not None:
            return [number]
        if (plain := values.encode(obj)) is not values.NOT_PLAIN:
            return plain
        if id(obj) in self.packer.rows:
            return {"row": self.packer.rows[id(obj)]}
        number = self.numbers[id(obj)] = len(self.nodes)
        node: Node = {"path": path}
        if id(obj) in self.origins:
            node["origin"] = self.origins[id(obj)]
        self.nodes.append(node)
        self.objects.append(obj)
        try:
            kind = self._special.get(id(obj)) or kind_of(type(obj)).refine(
                obj, self.at_setup or "origin" in node, self
            )
        except Refusal as refusal:
            self.refusals[path], kind = str(refusal), LEFT_OUT
        node["kind"] = kind.name
        if kind.has_class:
            node["class"] = class_name(type(obj))
        if in_model and kind.name in ("tensor", "array"):
            node["in_model"] = True
        if kind.name in MODELS:
            self._models.append((number, kind))
        elif kind is PICKLE or (number > 1 and isinstance(kind, Container) and rows.is_long(obj, kind)):
            self._last.append((number, kind))
        else:
            self._queue.append((number, kind))
        return [number]

    def kind_name(self, obj: Any) -> str:
        return kind_of(type(obj)).name

    def saves(self, node: Node, label: str) -> bool:
        return not self._not_saved or join(node["path"], label) not in self._not_saved

    def is_known(self, obj: Any) -> bool:
        return id(obj) in self.numbers or id(obj) in self.origins or id(obj) in self._special

    def has_identity(self, obj: Any) -> bool:
        """Whether a pickle must refer to `obj` instead of copying it."""
        kind = self.kind_name(obj)
        if isinstance(obj, type) and obj.__module__ == "__main__" and "<locals>" not in obj.__qualname__:
            return True  # cloudpickle would make a second class of that name
        if kind in ("named", "method", "tuple"):
            return id(obj) in self.origins and not names.name_of(obj) and kind != "tuple"
        trained = kind == "tensor" and obj.requires_grad
        return self.is_known(obj) or id(obj) in self.packer.rows or kind in _NEVER_IN_A_PICKLE or trained

    def _expand(self, number: int, kind: Kind) -> None:
        node, obj = self.nodes[number], self.objects[number]
        path, parts = node["path"], Parts()
        try:
            if number > 1 and isinstance(kind, Container) and self.packer.suits(obj, kind):
                parts, arrays = self.packer.pack(number, kind)
            else:
                parts, arrays = kind.describe(obj, node, self)
        except Refusal as refusal:
            self.refusals[path], node["kind"], arrays = str(refusal), LEFT_OUT.name, []
        if arrays:
            self.arrays[number] = arrays
        stored, in_model = node.setdefault("parts", {}), kind.name in MODELS
        for label, part in parts.items():
            if self.saves(node, label):
                stored[label] = self.value(part, join(path, label), in_model)
