"""An attribute that a dataset leaves out: how to notice that training changed it, and which objects it had.

Its objects are not in the walk after `setup`, so they have no `origin`. They are numbered here instead, in
the same way in every process, so that a restore can fill the ones that the user's variables hold.
"""

import array
import re
import sys
import zlib
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tune_resume.state import values
from tune_resume.state.arrays.base import Array, ArrayLibrary
from tune_resume.state.arrays.numpy_arrays import NUMPY
from tune_resume.state.arrays.safetensors import fingerprint
from tune_resume.state.arrays.torch_arrays import TORCH
from tune_resume.state.handlers.base import SaveContext, same_objects
from tune_resume.state.handlers.sampling import children, sample_reachable
from tune_resume.state.handlers.torch_tensors import TENSOR
from tune_resume.state.names import class_name

MAX_HASHED_BYTES = 16 << 20
MAX_CHECKED_CELLS = 1 << 14  # of strings and other objects, which cost more than numbers
MAX_CHECKED_TABLES = 16  # in all datasets together; even a small one takes milliseconds
_FOLDER_IN_QUOTES = re.compile(r"(?<=['\"])[^'\"]*/")


class _Snapshot(NamedTuple):
    obj: Any
    held: list[Any]
    mark: tuple[Any, ...]


class Input:
    """Remembers an attribute as `setup` built it."""

    def __init__(self, value: Any, reachable: list[Any], context: SaveContext) -> None:
        self.is_saved = False  # once it is, it must be in every later checkpoint too
        self.objects: list[Any] = []  # by number, once it is saved; None for one that training has dropped
        self._value = value
        self._snapshots: list[_Snapshot] = []
        # First, since reading a pandas table adds caches to it. Older checkpoints have this digest too.
        self.digest = _checksum([_for_digest(obj, context) for obj in reachable])
        tables = context.memo.setdefault(id(Input), {})  # the position of each, by id
        for table in filter(_is_table, reachable):
            tables.setdefault(id(table), len(tables))
        self._unchecked = {id(obj) for obj in reachable if tables.get(id(obj), 0) >= MAX_CHECKED_TABLES}
        cells: list[Any] = []
        for obj in reachable:
            if values.encode(obj) is values.NOT_PLAIN:
                held, own_cells, mark = children(obj, context), self._cells(obj), self._mark(obj, context)
                self._snapshots.append(_Snapshot(obj, held + own_cells, mark))
                cells += own_cells
        # A file keeps what was written after the last save.
        mapped = [mark[1] for obj, _, mark in self._snapshots if isinstance(obj, np.memmap) and mark[1]]
        self.digest_of_files = _checksum(mapped) if mapped else None

        for obj in sample_reachable([cells], context)[1:]:
            if values.encode(obj) is values.NOT_PLAIN:
                self._snapshots.append(_Snapshot(obj, self._held(obj, context), self._mark(obj, context)))
        self._marks = [snapshot.mark for snapshot in self._snapshots]
        self.layout = _checksum([(type(obj).__name__, len(held)) for obj, held, _ in self._snapshots])
        code = [obj for obj, _, _ in self._snapshots if context.handler_for(obj).is_code]
        found = sample_reachable(code, context)
        self.held_by_code = {id(obj) for obj in found if values.encode(obj) is values.NOT_PLAIN}

    def is_unchanged(self, value: Any, context: SaveContext) -> bool:
        encoded = values.encode(value)
        if encoded is not values.NOT_PLAIN:
            return repr(encoded) == repr(values.encode(self._value))
        for obj, held, mark in self._snapshots:
            if context.is_from_setup(obj):  # something else holds it too, and saves it
                continue
            if self._mark(obj, context) != mark or not same_objects(self._held(obj, context), held):
                return False
        return value is self._value

    def numbered(self) -> list[Any]:
        """The sampled objects, then all that they held. The attribute's own value comes first."""
        if self.is_saved:
            return self.objects
        objects = [snapshot.obj for snapshot in self._snapshots]
        held = [item for snapshot in self._snapshots for item in snapshot.held]
        return objects + held + [field for item in held if type(item) is tuple for field in item]

    def start_saving(self) -> None:
        self.objects, self.is_saved = self.numbered(), True
        self._value, self._snapshots = None, []

    def was_written_to(self, index: int, context: SaveContext) -> bool:
        """Whether the sample shows other contents in an array, or other variables in a closure."""
        return index < len(self._marks) and self._mark(self.objects[index], context) != self._marks[index]

    def _cells(self, obj: Any) -> list[Any]:
        return [] if id(obj) in self._unchecked else _cells(obj)

    def _held(self, obj: Any, context: SaveContext) -> list[Any]:
        return children(obj, context) + self._cells(obj)

    def _mark(self, obj: Any, context: SaveContext) -> tuple[Any, ...]:
        """Changes with what `_held` does not cover."""
        local = None if id(obj) in self._unchecked else _local_summary(obj, context)
        return _portable_summary(obj, context), local, _write_count(obj)


def _checksum(items: list[Any]) -> int:
    return zlib.crc32(ascii(items).encode())


def _for_digest(obj: Any, context: SaveContext) -> Any:
    encoded = values.encode(obj)
    if encoded is values.NOT_PLAIN:
        return len(children(obj, context)), _portable_summary(obj, context)
    return _FOLDER_IN_QUOTES.sub("", repr(encoded))  # the data's folder may move


def _portable_summary(obj: Any, context: SaveContext) -> str | int | None:
    """An array's hash or a set's length. The same in any process."""
    if type(obj) is np.ndarray and values.is_raw(obj.dtype):
        return _hash_of_sample(obj, NUMPY)
    is_plain_tensor = class_name(type(obj)) == "torch:Tensor" and not obj.requires_grad
    if is_plain_tensor and TENSOR.refine(obj, True, context) is TENSOR:
        return _hash_of_sample(obj, TORCH)
    return len(obj) if context.handler_for(obj).hashes_items else None


def _local_summary(obj: Any, context: SaveContext) -> Any:
    """For other kinds of contents. It may differ from one process to the next."""
    if isinstance(obj, np.memmap) and (obj.nbytes > MAX_HASHED_BYTES or not obj.flags.writeable):
        return None  # even a sample could read the whole file
    if isinstance(obj, np.ndarray):
        if type(obj) is np.ndarray or not values.is_raw(obj.dtype):
            return None
        return [_hash_of_sample(np.asarray(part), NUMPY) for part in (obj, getattr(obj, "mask", False))]
    if isinstance(obj, bytearray | array.array):
        return _hash_of_sample(np.frombuffer(obj, np.uint8), NUMPY)
    if isinstance(obj, set):
        return hash(frozenset(obj))
    if _is_table(obj):
        return [(str(dtype), _hash_of_columns(dtype, columns)) for dtype, columns in _by_dtype(obj)]
    if context.handler_for(obj).is_code:
        encoded = [(values.encode(item), id(item)) for item in children(obj, context)]
        return [key if plain is values.NOT_PLAIN else repr(plain) for plain, key in encoded]
    return None


def _cells(obj: Any) -> list[Any]:
    """A sample of the objects in an array or a pandas table, which `children` does not list."""
    if isinstance(obj, np.ndarray) and obj.dtype == object:
        return list(np.asarray(obj).flat[:: obj.size // MAX_CHECKED_CELLS + 1])
    if not _is_table(obj):
        return []
    cells = list(obj.axes)  # they are immutable
    for dtype, columns in _by_dtype(obj):
        if isinstance(dtype, np.dtype) and dtype.hasobject:
            cells += _cells(_some_rows(columns, MAX_CHECKED_CELLS).to_numpy())
    return cells


def _is_table(obj: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(obj, pandas.DataFrame | pandas.Series)


def _by_dtype(table: Any) -> list[tuple[Any, Any]]:
    """Each dtype, with a sample of its columns' rows. Column by column, a wide table would be slow."""
    sample = _some_rows(table, MAX_HASHED_BYTES // 8)
    if table.ndim == 1:
        return [(table.dtype, sample)]
    positions: dict[Any, list[int]] = {}
    for position, dtype in enumerate(table.dtypes):
        positions.setdefault(dtype, []).append(position)
    return [(dtype, sample.iloc[:, columns]) for dtype, columns in positions.items()]


def _some_rows(table: Any, max_cells: int) -> Any:
    return table.iloc[:: table.size // max_cells + 1]


def _hash_of_columns(dtype: Any, columns: Any) -> str | None:
    if isinstance(dtype, np.dtype):
        return None if dtype.hasobject else _hash_of_sample(columns.to_numpy(), NUMPY)
    with suppress(TypeError, ValueError, NotImplementedError):  # pandas cannot hash nested values
        sample = _some_rows(columns, MAX_CHECKED_CELLS)
        hashes = sys.modules["pandas"].util.hash_pandas_object(sample, index=False)
        return _hash_of_sample(hashes.to_numpy(), NUMPY)
    return None


def _hash_of_sample(data: Array, library: ArrayLibrary) -> str:
    """Of a large array, only evenly spaced rows are read."""
    step = data.nbytes // MAX_HASHED_BYTES + 1
    return fingerprint(data[::step] if data.ndim else data, library).hash


def _write_count(obj: Any) -> int:
    """A tensor counts the in-place changes made to it."""
    return obj._version if hasattr(type(obj), "is_inference") and not obj.is_inference() else 0
