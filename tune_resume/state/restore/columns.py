"""Read back a long container that `save/columns.py` stored column by column."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from tune_resume.state import values
from tune_resume.state.arrays.numpy_arrays import NUMPY
from tune_resume.state.arrays.torch_devices import DeviceChoice
from tune_resume.state.format.document import Column
from tune_resume.state.handlers.containers import ContainerHandler
from tune_resume.state.registry import REGISTRY, handler_for_node

CONTAINER_FORMS = ("records", "sequences")  # their rows are made empty, and filled from inner columns


def all_columns(columns: list[Column]) -> Iterator[Column]:
    """These and the columns inside them, in the order in which they were packed."""
    for column in columns:
        yield column
        yield from all_columns(column.get("columns", []))


class ColumnUnpacker:
    """`read(index, memory)` reads one of the container's arrays; `part` and `row` resolve references."""

    def __init__(
        self,
        classes: dict[str, Any],
        read: Callable[[int, np.ndarray], object],
        part: Callable[[str], Any],
        row: Callable[[int], Any],
        choose_device: DeviceChoice,
    ) -> None:
        self._choose_device = choose_device
        self._classes, self._read, self._part, self._row = classes, read, part, row
        self._rows_by_column: dict[int, list[Any]] = {}  # by the column's id

    def create_rows(self, columns: list[Column], first_row: int, live_rows: dict[int, Any]) -> Iterator[Any]:
        """The mutable items, by row number. Call this first, since any column may refer to them."""
        for column in all_columns(columns):
            if library := REGISTRY.library_for_column(column["form"]):
                placed = {"device": self._choose_device(column["device"])} if "device" in column else {}
                rows = library.unstack(column | placed, partial(self._read, column["data"]))
            elif column["form"] in CONTAINER_FORMS:
                handler, cls = handler_for_node(column), self._classes[column["class"]]
                rows = [handler.empty(cls) for _ in range(column["count"])]
            else:
                continue
            for index, row in enumerate(rows if live_rows else ()):
                live = live_rows.get(first_row + index)
                if type(live) is type(row) and (library is None or library.copy_into(live, row)):
                    rows[index] = live
            first_row += len(rows)
            self._rows_by_column[id(column)] = rows
            yield from rows

    def items(self, column: Column) -> list[Any]:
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
        if form == "mixed":
            groups = [iter(self.items(group)) for group in column["columns"]]
            return [next(groups[index]) for index in self._array(column["which"]).tolist()]
        if form == "tuples":
            cls = self._classes[column["class"]]
            return [tuple.__new__(cls, fields) for fields in self._fields_of_each_item(column)]
        rows = self._rows_by_column[id(column)]
        if form == "records":
            handler = handler_for_node(column)
            for row, fields in zip(rows, self._fields_of_each_item(column), strict=True):
                handler.fill(row, dict(zip(column["labels"], fields, strict=True)), column)
        elif form == "sequences":
            self._fill_sequences(rows, column)
        return rows

    def _fill_sequences(self, rows: list[Any], column: Column) -> None:
        handler, joined = handler_for_node(column), iter(self.items(column["columns"][0]))
        assert isinstance(handler, ContainerHandler)
        extras = {} if column["maxlen"] is None else {"maxlen": column["maxlen"]}
        for row, length in zip(rows, self._array(column["lengths"]).tolist(), strict=True):
            handler.set_items(row, [list(islice(joined, length))], dict(extras))

    def _fields_of_each_item(self, column: Column) -> Iterator[tuple[Any, ...]]:
        if not column["columns"]:
            return iter([()] * column["count"])
        return zip(*map(self.items, column["columns"]), strict=True)

    def _array(self, stored: Column) -> np.ndarray:
        array = np.empty(stored["shape"], values.dtype_from_text(stored["dtype"]))
        self._read(stored["data"], NUMPY.to_bytes(array))
        return array
