"""Lists, tuples, dicts, sets and deques, with their subclasses."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tune_resume.state import values
from tune_resume.state.format.document import Node
from tune_resume.state.kinds.base import ABSENT, Kind, Parts, dotted, undotted

if TYPE_CHECKING:
    from tune_resume.state.build import Builder

Columns = Sequence[list[Any]]
KEY = ":key"  # ends the label of a dict's key, unless the key is a string


class Container(Kind):
    """Its items are parts one by one, or, when there are many, whole columns. Labels with ":" are extras."""

    is_container = True

    def __init__(self, base: Any) -> None:
        super().__init__(base.__name__)
        self.base = base
        self.immutable = base in (tuple, frozenset)

    def columns(self, obj: Any) -> Columns:
        return [list(self.base.__iter__(obj))]

    def extras(self, obj: Any) -> Parts:
        extras = dotted(getattr(obj, "__dict__", {}), ":")
        return {":maxlen": obj.maxlen, **extras} if self.base is deque else extras

    def parts(self, obj: Any) -> Parts:
        return {f"[{i}]": item for i, item in enumerate(self.columns(obj)[0])} | self.extras(obj)

    def split(self, parts: Parts) -> Columns:
        return [[item for label, item in parts.items() if label[0] != ":"]]

    def empty(self, cls: Any) -> Any:
        return self.base.__new__(cls)

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        self.put(obj, self.split(parts), undotted(parts, ":"))

    def put(self, obj: Any, columns: Columns, extras: dict[str, Any]) -> None:
        if self.base is deque:
            deque.__init__(obj, columns[0], extras.pop("maxlen", None))
        else:
            self.base.__init__(obj, columns[0])
        if extras:
            vars(obj).update(extras)

    def make(self, live: Any, number: int, parts: Parts, builder: Builder) -> Any:
        (items,) = builder.columns(number) or self.split(parts)
        if live is not ABSENT and list(map(id, items)) == list(map(id, self.columns(live)[0])):
            return live
        obj = self.base.__new__(builder.plan.class_of(number), items)
        if extras := undotted(parts, ":"):
            vars(obj).update(extras)
        return obj


class Set(Container):
    def columns(self, obj: Any) -> Columns:
        # The order of strings in a set differs from process to process.
        return [sorted(self.base.__iter__(obj), key=_text)]


def _text(item: Any) -> str:
    if isinstance(item, frozenset):
        return repr(sorted(map(_text, item)))
    return "" if values.encode(item) is values.NOT_PLAIN else repr(item)


class Dict(Container):
    def columns(self, obj: Any) -> Columns:
        return [list(self.base.keys(obj)), list(self.base.values(obj))]

    def extras(self, obj: Any) -> Parts:
        attributes = getattr(obj, "__dict__", {})
        extras = {":__dict__": obj} if attributes is obj else dotted(attributes, ":")
        return {":default_factory": obj.default_factory, **extras} if self.base is defaultdict else extras

    def parts(self, obj: Any) -> Parts:
        parts = {}
        for position, (key, value) in enumerate(self.base.items(obj)):
            if type(key) is str:
                parts["." + key] = value
                continue
            label = f"[{key!r}]" if values.encode(key) is not values.NOT_PLAIN else None
            if label is None or label in parts:
                label = f"[#{position}]"
            parts[label + KEY], parts[label] = key, value
        return parts | self.extras(obj)

    def split(self, parts: Parts) -> Columns:
        labels = [label for label in parts if label[0] == "." or label + KEY in parts]
        keys = [label[1:] if label[0] == "." else parts[label + KEY] for label in labels]
        return [keys, [parts[label] for label in labels]]

    def put(self, obj: Any, columns: Columns, extras: dict[str, Any]) -> None:
        self.base.clear(obj)
        for key, value in zip(*columns, strict=True):
            self.base.__setitem__(obj, key, value)
        for name, value in extras.items():
            object.__setattr__(obj, name, value)


# Subclasses come before their bases.
CONTAINERS = (
    Dict(OrderedDict),
    Dict(defaultdict),
    Dict(dict),
    Container(list),
    Container(tuple),
    Container(deque),
    Set(set),
    Set(frozenset),
)
