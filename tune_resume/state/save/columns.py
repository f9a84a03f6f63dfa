"""Store a long container column by column, so that a million small transitions become a few arrays.

Items of the same form share a column; tuples and records get one more column for each field, and inner
lists such as episodes are joined in one. Mutable items ("rows") are numbered as they are met. One that is
met again is stored as its number, so the `next_obs` of one transition is still the `obs` of the next.
`restore/columns.py` reads them back.
"""

import json
from collections import defaultdict, deque
from contextlib import suppress
from itertools import chain, repeat
from operator import itemgetter
from typing import Any

import numpy as np

from tune_resume.state import values
from tune_resume.state.arrays.base import Array
from tune_resume.state.format.document import Column, Node
from tune_resume.state.handlers.base import Parts, SaveContext
from tune_resume.state.handlers.containers import MAX_RECORD_FIELDS, ContainerHandler
from tune_resume.state.names import class_name
from tune_resume.state.registry import REGISTRY, handler_for_type

MIN_LENGTH = 256
MIN_SEQUENCE_LENGTH = 8  # a shorter inner list is more likely a record, with a meaning for each position
MIN_NESTED_ITEMS = 1024  # in the inner lists of a short list, for it to be stored as a long one is
MAX_DEPTH = 4

ColumnKey = tuple[Any, ...]  # the stored name of the column's form, then whatever its items have in common
_SCALAR_DTYPES = {bool: "bool", int: "int64", float: "float64"}
_REPEATED = ("again",)


def should_pack(obj: Any, handler: ContainerHandler) -> bool:
    return handler.length(obj) >= MIN_LENGTH and not _is_parameter(handler.first_item(obj))


def _is_parameter(obj: Any) -> bool:
    """An optimizer's parameters and their moments have to be matched one by one."""
    return type(obj).__name__ == "Parameter"


def _itself_or_fields(item: Any) -> list[Any]:
    """An episode is a list of steps, or a record with a list for each field of a step."""
    if type(item) in (list, deque):
        return [item]
    if type(item) in (bool, int, float, str):
        return []
    handler = handler_for_type(type(item))
    is_record = handler.is_plain_object or (handler.is_container and len(item) <= MAX_RECORD_FIELDS)
    return handler.children(item) if is_record else []


class ColumnPacker:
    def __init__(self, context: SaveContext, setup_rows: dict[int, int]) -> None:
        """`setup_rows` is the `rows` of the walk right after `setup`."""
        self._context, self._setup_rows = context, setup_rows
        self.rows: dict[int, int] = {}  # row numbers, by object id
        self.classes: set[type] = set()  # of the tuples and records
        self.row_objects: list[Any] = []  # by row number; this also keeps the ids in `rows` from being reused
        self._parts: Parts = {}  # of the container that is being packed
        self._arrays: list[Array] = []

    def release(self) -> None:
        """Call this when the walk ends. A cycle with it would keep every array until a full collection."""
        del self._context
        self._parts, self._arrays = {}, []

    def holds_many_in_sequences(self, obj: Any) -> bool:
        """Whether a short list is worth packing too, as one of 100 episodes with 200 steps each is."""
        if self._context.at_setup or type(obj) not in (list, deque):
            return False
        if len(obj) * MIN_LENGTH <= MIN_NESTED_ITEMS or any(map(self._context.is_from_setup, obj)):
            return False
        inner = [part for item in obj for part in _itself_or_fields(item) if self._is_sequence(part)]
        return sum(len(part) for part in inner if len(part) < MIN_LENGTH) >= MIN_NESTED_ITEMS

    def _is_sequence(self, obj: Any) -> bool:
        """Never one that `setup` built, since format 1 checkpoints must still match those one by one."""
        if type(obj) not in (list, deque) or len(obj) < MIN_SEQUENCE_LENGTH or _is_parameter(obj[0]):
            return False
        return not (self._context.at_setup or self._context.is_known(obj) or id(obj) in self._setup_rows)

    def pack(self, obj: Any, node: Node, handler: ContainerHandler) -> tuple[Parts, list[Array]]:
        """Takes the place of `handler.describe`."""
        self._parts, self._arrays = handler.extras(obj), []
        node.update(length=handler.length(obj), first_row=len(self.rows))
        node["columns"] = [self._column(items, 0) for items in handler.columns(obj)]
        if self._setup_rows and (runs := self._rows_from_setup(node["first_row"])):
            node["origin_rows"] = runs
        return self._parts, self._arrays

    def _rows_from_setup(self, first_row: int) -> list[list[int]]:
        """Runs of [row, its number after `setup`, count], so that a restore can fill those very objects."""
        ids = map(id, self.row_objects[first_row:])
        origins = np.fromiter(map(self._setup_rows.get, ids, repeat(-1)), np.int64)
        positions = np.flatnonzero(origins >= 0)
        origins = origins[positions]
        continues = (np.diff(positions, prepend=-2) == 1) & (np.diff(origins, prepend=-2) == 1)
        starts = np.flatnonzero(~continues)
        counts = np.diff(starts, append=len(positions))
        return np.stack([positions[starts] + first_row, origins[starts], counts], axis=1).tolist()

    def _column(self, items: list[Any], depth: int) -> Column:
        types = set(map(type, items))
        if len(types) == 1 and types <= {bool, int, float, str}:
            with suppress(OverflowError):  # an int of more than 64 bits
                return self._uniform_column(("scalars", types.pop()), items, depth)
        positions: dict[ColumnKey, list[int]] = defaultdict(list)
        seen: set[int] = set()
        for position, item in enumerate(items):
            positions[self._key(item, depth, seen)].append(position)
        if len(positions) == 1:
            return self._uniform_column(next(iter(positions)), items, depth)

        keys = [key for key in positions if key != _REPEATED]
        if _REPEATED in positions:
            keys.append(_REPEATED)  # after the rows that it refers to
        column_of_item = np.empty(len(items), np.min_scalar_type(len(keys)))
        columns = []
        for index, key in enumerate(keys):
            column_of_item[positions[key]] = index
            columns.append(self._uniform_column(key, [items[position] for position in positions[key]], depth))
        return {"form": "mixed", "which": self._store_numpy(column_of_item), "columns": columns}

    def _key(self, item: Any, depth: int, seen: set[int]) -> ColumnKey:
        """Equal for items that can share a column. `seen` has the ids of this column's mutable items."""
        cls = type(item)
        if cls is float or cls is bool or cls is str or (cls is int and item.bit_length() < 64):
            return "scalars", cls
        if item is None:
            return ("none",)
        if issubclass(cls, np.generic) and item.dtype.kind in values.NUMERIC_DTYPE_KINDS:
            return "numpy_scalars", item.dtype
        if id(item) in seen or id(item) in self.rows:
            return _REPEATED
        handler = handler_for_type(cls)
        if depth > MAX_DEPTH or (not handler.is_tuple and self._context.is_known(item)):
            return ("parts",)
        if handler.is_tuple and len(item) <= MAX_RECORD_FIELDS and not getattr(item, "__dict__", None):
            return "tuples", cls, len(item)
        key: ColumnKey | None
        if self._is_sequence(item):
            key = "sequences", cls, getattr(item, "maxlen", None)
        else:
            key = handler.column_key(item, self._context)
        if key is None:
            return ("parts",) if values.encode(item) is values.NOT_PLAIN else ("values",)
        seen.add(id(item))
        return key

    def _uniform_column(self, key: ColumnKey, items: list[Any], depth: int) -> Column:
        form = key[0]
        library = REGISTRY.library_for_column(form)
        if library or form in ("records", "sequences"):
            if any(id(item) in self.rows for item in items):  # met since, inside another column
                return self._column(items, depth)
            self._number_rows(items)
        if library:
            stacked, dtype, fields = library.stack(items)
            return {"form": form, **fields, **self._store(stacked, dtype)}
        if form == "none":
            return {"form": form, "count": len(items)}
        if form == "values":
            return self._json_column([values.encode(item) for item in items])
        if key == ("scalars", str):
            return self._json_column(items)
        if form == "scalars":
            return {"form": form, **self._store_numpy(np.array(items, _SCALAR_DTYPES[key[1]]))}
        if form == "numpy_scalars":
            return {"form": form, **self._store_numpy(np.array(items, key[1]))}
        if form == "again":
            row_numbers = np.array([self.rows[id(item)] for item in items], np.int64)
            return {"form": form, **self._store_numpy(row_numbers)}
        if form == "parts":  # each item gets a node of its own
            labels = [f"[#{len(self._parts) + index}]" for index in range(len(items))]
            self._parts.update(zip(labels, items, strict=True))
            return {"form": form, "labels": labels}
        if form == "sequences":
            return self._column_of_sequences(key, items, depth)
        return self._column_of_fields(key, items, depth)

    def _column_of_sequences(self, key: ColumnKey, items: list[Any], depth: int) -> Column:
        form, cls, maxlen = key
        return {
            "form": form,
            "class": class_name(cls),
            "kind": handler_for_type(cls).kind,
            "count": len(items),
            "maxlen": maxlen,
            "lengths": self._store_numpy(np.array(list(map(len, items)), np.int64)),
            "columns": [self._column(list(chain.from_iterable(items)), depth + 1)],
        }

    def _column_of_fields(self, key: ColumnKey, items: list[Any], depth: int) -> Column:
        form, cls, fields = key
        column = {"form": form, "class": class_name(cls), "count": len(items)}
        self.classes.add(cls)
        if form == "tuples":
            fields = range(fields)
        else:
            handler = handler_for_type(cls)
            column.update(kind=handler.kind, labels=list(fields))
            items = list(map(handler.parts, items))
        column["columns"] = [self._column(list(map(itemgetter(field), items)), depth + 1) for field in fields]
        return column

    def _number_rows(self, items: list[Any]) -> None:
        first = len(self.rows)
        self.rows.update(zip(map(id, items), range(first, first + len(items)), strict=True))
        self.row_objects += items

    def _json_column(self, encoded: list[Any]) -> Column:
        return {"form": "values", **self._store_numpy(np.frombuffer(json.dumps(encoded).encode(), np.uint8))}

    def _store_numpy(self, array: np.ndarray) -> dict[str, Any]:
        return self._store(array, values.dtype_to_text(array.dtype))

    def _store(self, array: Array, dtype: str) -> dict[str, Any]:
        self._arrays.append(array)
        return {"data": len(self._arrays) - 1, "dtype": dtype, "shape": list(array.shape)}
