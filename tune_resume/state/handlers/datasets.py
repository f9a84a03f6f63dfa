"""A dataset is not saved, except for its random generators, a split's indices, and what training changed."""

import re
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tune_resume.state import values
from tune_resume.state.arrays.base import Array, ArrayLibrary
from tune_resume.state.arrays.numpy_arrays import NUMPY
from tune_resume.state.arrays.safetensors import fingerprint
from tune_resume.state.arrays.torch_arrays import TORCH
from tune_resume.state.format.document import Node
from tune_resume.state.handlers.attributes import get_attributes, set_attributes
from tune_resume.state.handlers.base import (
    BuildContext,
    Handler,
    Parts,
    PrepareContext,
    Registration,
    SaveContext,
    from_parts,
    same_objects,
)
from tune_resume.state.handlers.objects import OBJECT
from tune_resume.state.handlers.process import LEFT_OUT
from tune_resume.state.handlers.sampling import children, sample_reachable
from tune_resume.state.handlers.torch_tensors import TENSOR
from tune_resume.state.names import ABSENT, class_name

MAX_HASHED_BYTES = 16 << 20
_FOLDER_IN_QUOTES = re.compile(r"(?<=['\"])[^'\"]*/")


def _has_state(obj: Any, context: SaveContext) -> bool:
    handler = context.handler_for(obj)
    return handler.is_rng or handler.is_dataset or (isinstance(obj, Iterator) and handler is not LEFT_OUT)


def _content_summary(obj: Any, context: SaveContext) -> str | int | None:
    """An array's hash or a set's length, which `children` does not cover. The same in any process."""
    if type(obj) is np.ndarray and values.is_raw(obj.dtype):
        return _hash_of_sample(obj, NUMPY)
    is_plain_tensor = class_name(type(obj)) == "torch:Tensor" and not obj.requires_grad
    if is_plain_tensor and TENSOR.refine(obj, True, context) is TENSOR:
        return _hash_of_sample(obj, TORCH)
    return len(obj) if context.handler_for(obj).hashes_items else None


def _hash_of_sample(array: Array, library: ArrayLibrary) -> str:
    """Of a large array, only evenly spaced rows are read."""
    step = array.nbytes // MAX_HASHED_BYTES + 1
    return fingerprint(array[::step] if array.ndim else array, library).hash


def _write_count(obj: Any) -> int:
    """A tensor counts the in-place changes made to it."""
    return obj._version if hasattr(type(obj), "is_inference") and not obj.is_inference() else 0


class _Snapshot(NamedTuple):
    obj: Any
    children: list[Any]
    summary: str | int | None
    write_count: int


class _UnsavedAttribute:
    """Remembers an attribute as `setup` built it, to notice when training changes it."""

    def __init__(self, value: Any, reachable: list[Any], context: SaveContext) -> None:
        self._value = value
        self._snapshots: list[_Snapshot] = []
        digested: list[Any] = []
        for obj in reachable:
            encoded = values.encode(obj)
            if encoded is values.NOT_PLAIN:
                held, summary = children(obj, context), _content_summary(obj, context)
                self._snapshots.append(_Snapshot(obj, held, summary, _write_count(obj)))
                digested.append((len(held), summary))
            else:
                digested.append(_FOLDER_IN_QUOTES.sub("", repr(encoded)))  # the data's folder may move
        self.digest = zlib.crc32(ascii(digested).encode())

    def is_unchanged(self, value: Any, context: SaveContext) -> bool:
        encoded = values.encode(value)
        if encoded is not values.NOT_PLAIN:
            return repr(encoded) == repr(values.encode(self._value))
        for obj, held, summary, write_count in self._snapshots:
            if context.is_from_setup(obj):  # something else holds it too, and saves it
                continue
            if _write_count(obj) != write_count or _content_summary(obj, context) != summary:
                return False
            if not same_objects(children(obj, context), held):
                return False
        return value is self._value


class DatasetHandler(Handler):
    is_dataset = True
    may_use_state_dict = True

    def refine(self, obj: Any, from_setup: bool, context: SaveContext) -> Handler:
        return self if from_setup else OBJECT

    def describe(self, obj: Any, node: Node, context: SaveContext) -> tuple[Parts, list[Array]]:
        unsaved: dict[str, _UnsavedAttribute] = context.memo.setdefault(id(obj), {})
        is_subset = class_name(type(obj)) == "torch.utils.data.dataset:Subset"
        parts = {}
        for name, value in get_attributes(obj).items():
            is_split_indices = is_subset and name == "indices"
            if context.at_setup and not is_split_indices and context.is_saved(node, "." + name):
                reachable = sample_reachable([value], context)
                if not any(_has_state(item, context) for item in [value, *reachable]):
                    unsaved[name] = _UnsavedAttribute(value, reachable, context)
                    node.setdefault("inputs", {})[name] = unsaved[name].digest
            elif name in unsaved and not unsaved[name].is_unchanged(value, context):
                del unsaved[name]
            if name not in unsaved:
                parts["." + name] = value
        return parts, []

    def prepare(self, context: PrepareContext) -> None:
        super().prepare(context)
        if context.live is ABSENT or not context.mode.expects_same_setup:
            return
        saved_setup, current_setup = context.setup_nodes()
        current_digests = current_setup.get("inputs", {})
        for name, digest in saved_setup.get("inputs", {}).items():
            differs = name in current_digests and current_digests[name] != digest
            if differs and "." + name not in context.node["parts"]:
                context.add_warning(
                    f"{context.node['path']}.{name} is not what setup made before, and a dataset is not "
                    "saved, so training continues with different data. Seed its randomness, and sort sets "
                    "and lists of files."
                )

    def create(self, context: BuildContext) -> Any:
        if context.live is not ABSENT:
            # An attribute that was saved once must be in every later checkpoint too.
            unsaved = context.memo.get(id(context.live), {})
            for name in from_parts(context.node["parts"]):
                unsaved.pop(name, None)
        return super().create(context)

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        set_attributes(obj, from_parts(parts))


REGISTRATIONS = [Registration(DatasetHandler("dataset"), class_names=["torch.Dataset", "keras.PyDataset"])]
