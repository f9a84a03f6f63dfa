"""Store a long container column by column, so that a million small transitions make a few arrays.

Mutable items are numbered as they are met. One that is met again is stored as that number, so the
`next_obs` of one transition is still the `obs` of the next.
"""

from __future__ import annotations

import json
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from tune_resume.state import values
from tune_resume.state.arrays import Array, bytes_of
from tune_resume.state.kinds import kind_named, kind_of
from tune_resume.state.kinds.base import Parts, class_name
from tune_resume.state.kinds.containers import Container

if TYPE_CHECKING:
    from tune_resume.state.walk import Walk

LONG = 256
WIDEST_RECORD = 32
DEEPEST = 4
LARGEST_ARRAY = 16 << 10  # larger ones are written from where they are, without a copy

Column = dict[str, Any]
_NUMBERS = {bool: "bool", int: "int64", float: "float64"}


def is_long(obj: Any, kind: Container) -> bool:
    return kind.base.__len__(obj) >= LONG


class Packer:
    def __init__(self, walk: Walk) -> None:
        self._walk = walk
        self.rows: dict[int, int] = {}  # by id
        self._alive: list[list[Any]] = []  # so that no id is used twice
        self.classes: set[type] = set()
        self._parts: Parts = {}
        self._arrays: list[Array] = []
        self._storages: set[int] | None = None

    def forget(self) -> None:
        """Let go of the items and their copies."""
        self.rows, self._alive, self._parts, self._arrays = {}, [], {}, []

    def suits(self, obj: Any, kind: Container) -> bool:
        """Not for an optimizer's parameters or their moments, which are matched one by one."""
        return is_long(obj, kind) and type(next(kind.base.__iter__(obj))).__name__ != "Parameter"

    def pack(self, number: int, kind: Container) -> tuple[Parts, list[Array]]:
        node, obj = self._walk.nodes[number], self._walk.objects[number]
        self._parts, self._arrays, self._storages = kind.extras(obj), [], None
        node.update(length=kind.base.__len__(obj), first_row=len(self.rows))
        node["columns"] = [self._column(items, 0) for items in kind.columns(obj)]
        return self._parts, self._arrays

    def _store(self, array: Array) -> dict[str, Any]:
        self._arrays.append(array)
        dtype = values.dtype_to_text(array.dtype) if isinstance(array, np.ndarray) else str(array.dtype)
        return {
            "data": len(self._arrays) - 1,
            "dtype": dtype.removeprefix("torch."),
            "shape": list(array.shape),
        }

    def _column(self, items: list[Any], depth: int) -> Column:
        groups: dict[Hashable, list[int]] = defaultdict(list)
        types = set(map(type, items))
        if len(types) == 1 and (cls := types.pop()) in (bool, int, float, str):
            with suppress(OverflowError):
                return self._uniform(("scalars", cls), items, depth)
        met: set[int] = set()
        for position, item in enumerate(items):
            groups[self._form(item, depth, met)].append(position)
        if len(groups) == 1:
            return self._uniform(next(iter(groups)), items, depth)
        forms = sorted(groups, key=lambda form: form == ("again",))  # after the rows that it refers to
        which = np.empty(len(items), np.min_scalar_type(len(forms)))
        for index, form in enumerate(forms):
            which[groups[form]] = index
        columns = [self._uniform(form, [items[i] for i in groups[form]], depth) for form in forms]
        return {"form": "mixed", "which": self._store(which), "columns": columns}

    def _form(self, item: Any, depth: int, met: set[int]) -> tuple[Any, ...]:
        """Equal for items that can share a column."""
        cls = type(item)
        if cls is float or cls is bool or cls is str or (cls is int and item.bit_length() < 64):
            return "scalars", cls
        if item is None:
            return ("none",)
        if issubclass(cls, np.generic) and item.dtype.kind in "biufc":
            return "numpy_scalars", item.dtype
        if id(item) in met or id(item) in self.rows:
            return ("again",)
        kind = kind_of(cls)
        if depth > DEEPEST or (kind.name != "tuple" and self._walk.is_known(item)):
            return ("parts",)
        if kind.name == "tuple" and len(item) <= WIDEST_RECORD and not getattr(item, "__dict__", None):
            return "tuples", cls, len(item)
        form = self._mutable_form(item, kind)
        if form is None:
            return ("parts",) if values.encode(item) is values.NOT_PLAIN else ("values",)
        met.add(id(item))
        return form

    def _mutable_form(self, item: Any, kind: Any) -> tuple[Any, ...] | None:
        cls = type(item)
        if cls is np.ndarray:
            simple = item.nbytes <= LARGEST_ARRAY and item.flags.c_contiguous and values.is_raw(item.dtype)
            return (
                ("arrays", item.dtype, item.shape) if simple and not self._walk.is_known(item.base) else None
            )
        if kind.name == "tensor" and cls is sys.modules["torch"].Tensor:
            return (
                ("tensors", item.dtype, item.shape, item.device)
                if self._is_simple_tensor(item, kind)
                else None
            )
        if kind.name == "object" and values.encode(item) is values.NOT_PLAIN:
            return "records", cls, tuple(kind.parts(item))
        if kind.name in ("dict", "list") and len(item) <= WIDEST_RECORD:
            labels = tuple(kind.parts(item))
            return ("records", cls, labels) if len(labels) == len(item) else None
        return None

    def _is_simple_tensor(self, item: Any, kind: Any) -> bool:
        if item.requires_grad or vars(item) or kind.refine(item, False, self._walk) is not kind:
            return False
        if self._storages is None:
            held = (arrays[0] for arrays in self._walk.arrays.values())
            self._storages = {t.untyped_storage().data_ptr() for t in held if not isinstance(t, np.ndarray)}
        small = item.nbytes <= LARGEST_ARRAY and item.is_contiguous()
        return small and item.untyped_storage().data_ptr() not in self._storages

    def _uniform(self, form: Any, items: list[Any], depth: int) -> Column:
        name = form[0]
        if name in ("arrays", "tensors", "records"):
            if any(id(item) in self.rows for item in items):  # met meanwhile, inside another group
                return self._column(items, depth)
            self.rows.update(
                zip(map(id, items), range(len(self.rows), len(self.rows) + len(items)), strict=True)
            )
            self._alive.append(items)
        if name == "none":
            return {"form": name, "count": len(items)}
        if name == "values" or form == ("scalars", str):
            text = json.dumps(list(map(values.encode, items)) if name == "values" else items)
            return {"form": "values", **self._store(np.frombuffer(text.encode(), np.uint8))}
        if name == "scalars":
            return {"form": name, **self._store(np.array(items, _NUMBERS[form[1]]))}
        if name == "again":
            return {"form": name, **self._store(np.array([self.rows[id(item)] for item in items], np.int64))}
        if name in ("numpy_scalars", "arrays"):
            return {"form": name, **self._store(np.array(items, form[1]))}
        if name == "tensors":
            stacked = sys.modules["torch"].stack(items)
            return {"form": name, "device": str(form[3]), **self._store(stacked)}
        if name == "parts":
            labels = [f"[#{len(self._parts) + i}]" for i in range(len(items))]
            self._parts.update(zip(labels, items, strict=True))
            return {"form": name, "labels": labels}
        column = {"form": name, "class": class_name(form[1]), "count": len(items)}
        self.classes.add(form[1])
        keys = range(form[2]) if name == "tuples" else form[2]
        if name == "records":
            kind = kind_of(form[1])
            column.update(kind=kind.name, labels=list(keys))
            items = list(map(kind.parts, items))
        column["columns"] = [self._column(list(map(itemgetter(key), items)), depth + 1) for key in keys]
        return column


def classes_in(columns: list[Column]) -> Iterator[str]:
    for column in columns:
        if "class" in column:
            yield column["class"]
        yield from classes_in(column.get("columns", []))


class Unpacker:
    """`read` fills memory from the holder's nth array; `part` and `row` give what a column refers to."""

    def __init__(
        self,
        classes: dict[str, Any],
        read: Callable[[np.ndarray, int], object],
        part: Callable[[str], Any],
        row: Callable[[int], Any],
    ) -> None:
        self._classes, self._read, self._part, self._row = classes, read, part, row
        self._made: dict[int, list[Any]] = {}  # by id of the column

    def make_rows(self, columns: list[Column]) -> Iterator[Any]:
        """The mutable items, in `Packer`'s order. They come first, since any column may refer to them."""
        for column in columns:
            items = []
            if column["form"] == "arrays":
                stacked = self._array(column)
                items = [stacked[i, ...].copy() for i in range(len(stacked))]
            elif column["form"] == "tensors":
                items = [row.clone() for row in self._tensor(column).unbind()]
            elif column["form"] == "records":
                kind, cls = kind_named(column["kind"]), self._classes[column["class"]]
                items = [kind.empty(cls) for _ in range(column["count"])]
            self._made[id(column)] = items
            yield from items
            yield from self.make_rows(column.get("columns", []))

    def column(self, column: Column) -> list[Any]:
        form = column["form"]
        if form == "none":
            return [None] * column["count"]
        if form == "values":
            return list(map(values.decode, json.loads(self._array(column).tobytes())))
        if form == "parts":
            return list(map(self._part, column["labels"]))
        if form == "scalars":
            return self._array(column).tolist()
        if form == "numpy_scalars":
            return list(self._array(column))
        if form == "again":
            return list(map(self._row, self._array(column).tolist()))
        if form in ("arrays", "tensors"):
            return self._made[id(column)]
        if form == "mixed":
            groups = [iter(self.column(group)) for group in column["columns"]]
            return [next(groups[index]) for index in self._array(column["which"]).tolist()]
        cls, count = self._classes[column["class"]], column["count"]
        if form == "tuples":
            fields = (
                zip(*map(self.column, column["columns"]), strict=True) if column["columns"] else [()] * count
            )
            return [tuple.__new__(cls, row) for row in fields]
        kind = kind_named(column["kind"])
        items = self._made[id(column)]
        for item, *row in zip(items, *map(self.column, column["columns"]), strict=True):
            kind.fill(item, dict(zip(column["labels"], row, strict=True)), column)
        return items

    def _array(self, stored: Column) -> np.ndarray:
        array = np.empty(stored["shape"], values.dtype_from_text(stored["dtype"]))
        self._read(bytes_of(array), stored["data"])
        return array

    def _tensor(self, stored: Column) -> Any:
        import torch

        from tune_resume.state.kinds.tensors import usable

        tensor = torch.empty(stored["shape"], dtype=values.torch_dtype(stored["dtype"]), device="cpu")
        self._read(bytes_of(tensor), stored["data"])
        return tensor.to(usable(stored["device"]))
