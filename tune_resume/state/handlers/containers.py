"""Lists, tuples, dicts, sets and deques, with their subclasses."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from typing import Any

from tune_resume.state import values
from tune_resume.state.format.document import KEY_SUFFIX, Node
from tune_resume.state.handlers.base import (
    BuildContext,
    Columns,
    Handler,
    Parts,
    Registration,
    SaveContext,
    from_parts,
    same_objects,
    to_parts,
)
from tune_resume.state.names import ABSENT

MAX_RECORD_FIELDS = 32  # a longer item of a long container is not split into one column for each field


class ContainerHandler(Handler):
    """Each item is a part, unless there are so many that they are stored as columns.

    "Extras" are whatever else the container has, such as a deque's `maxlen`. Their labels start with ":".
    The base class's methods are called directly, since a subclass may override them.
    """

    is_container = True

    def __init__(self, base: Any) -> None:
        super().__init__(base.__name__)
        self.base = base
        self.built_from_parts = base in (tuple, frozenset)
        self.releasable = base in (dict, OrderedDict, list, tuple, deque)
        self.is_tuple = base is tuple
        self.hashes_items = base is set

    def length(self, obj: Any) -> int:
        return self.base.__len__(obj)

    def first_item(self, obj: Any) -> Any:
        return next(self.base.__iter__(obj))

    def columns(self, obj: Any) -> Columns:
        return [list(self.base.__iter__(obj))]

    def extras(self, obj: Any) -> Parts:
        extras = to_parts(getattr(obj, "__dict__", {}), ":")
        return {":maxlen": obj.maxlen, **extras} if self.base is deque else extras

    def parts(self, obj: Any) -> Parts:
        (items,) = self.columns(obj)
        return {f"[{index}]": item for index, item in enumerate(items)} | self.extras(obj)

    def children(self, obj: Any) -> list[Any]:
        return [item for column in self.columns(obj) for item in column]

    def column_key(self, obj: Any, context: SaveContext) -> tuple[Any, ...] | None:
        if self.base not in (dict, list) or len(obj) > MAX_RECORD_FIELDS:
            return None
        labels = tuple(self.parts(obj))
        # Extras, and keys that are not strings, add labels.
        return ("records", type(obj), labels) if len(labels) == len(obj) else None

    def pickle_by_reference(self, obj: Any, context: SaveContext) -> bool:
        return not self.is_tuple and super().pickle_by_reference(obj, context)

    def safe_classes(self) -> Iterable[type]:
        return [dict, Counter] if self.base is dict else [self.base]

    def columns_from_parts(self, parts: Parts) -> Columns:
        return [[item for label, item in parts.items() if label[0] != ":"]]

    def empty(self, cls: Any) -> Any:
        return self.base.__new__(cls)

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        self.set_items(obj, self.columns_from_parts(parts), from_parts(parts, ":"))

    def set_items(self, obj: Any, columns: Columns, extras: dict[str, Any]) -> None:
        if self.base is deque:
            deque.__init__(obj, columns[0], extras.pop("maxlen", None))
        else:
            self.base.__init__(obj, columns[0])
        if extras:
            vars(obj).update(extras)

    def construct(self, parts: Parts, context: BuildContext) -> Any:
        (items,) = context.columns() or self.columns_from_parts(parts)
        if context.live is not ABSENT and same_objects(items, self.columns(context.live)[0]):
            return context.live
        obj = self.base.__new__(context.saved_class(), items)
        if extras := from_parts(parts, ":"):
            vars(obj).update(extras)
        return obj


class SetHandler(ContainerHandler):
    def columns(self, obj: Any) -> Columns:
        # Sorted, since the order of strings in a set differs from process to process.
        return [sorted(self.base.__iter__(obj), key=_sort_key)]

    def children(self, obj: Any) -> list[Any]:
        return []


def _sort_key(item: Any) -> str:
    if isinstance(item, frozenset):
        return repr(sorted(map(_sort_key, item)))
    return "" if values.encode(item) is values.NOT_PLAIN else repr(item)


class DictHandler(ContainerHandler):
    is_mapping = True

    def columns(self, obj: Any) -> Columns:
        return [list(self.base.keys(obj)), list(self.base.values(obj))]

    def extras(self, obj: Any) -> Parts:
        attributes = getattr(obj, "__dict__", {})
        # `self.__dict__ = self` is a common way to read a dict's items as attributes.
        extras = {":__dict__": obj} if attributes is obj else to_parts(attributes, ":")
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
            parts[label + KEY_SUFFIX] = key
            parts[label] = value
        return parts | self.extras(obj)

    def columns_from_parts(self, parts: Parts) -> Columns:
        labels = [label for label in parts if label[0] == "." or label + KEY_SUFFIX in parts]
        keys = [label[1:] if label[0] == "." else parts[label + KEY_SUFFIX] for label in labels]
        return [keys, [parts[label] for label in labels]]

    def set_items(self, obj: Any, columns: Columns, extras: dict[str, Any]) -> None:
        self.base.clear(obj)
        for key, value in zip(*columns, strict=True):
            self.base.__setitem__(obj, key, value)
        for name, value in extras.items():
            object.__setattr__(obj, name, value)


# Subclasses come before their bases.
CONTAINERS = (
    DictHandler(OrderedDict),
    DictHandler(defaultdict),
    DictHandler(dict),
    ContainerHandler(list),
    ContainerHandler(tuple),
    ContainerHandler(deque),
    SetHandler(set),
    SetHandler(frozenset),
)
# `fallback.py` matches their types, so that a handler for a subclass comes first.
REGISTRATIONS = [Registration(handler) for handler in CONTAINERS]
