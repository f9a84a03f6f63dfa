"""NumPy arrays, and the generators of NumPy and Python."""

from __future__ import annotations

import random
from typing import TYPE_CHECKING, Any

import numpy as np

from tune_resume.state.arrays import Array, bytes_of, memory_of, reach
from tune_resume.state.format.document import Node
from tune_resume.state.kinds.base import ABSENT, Kind, Parts
from tune_resume.state.kinds.objects import PICKLE
from tune_resume.state.kinds.process import LEFT_OUT
from tune_resume.state.values import dtype_from_text, dtype_to_text, is_raw

if TYPE_CHECKING:
    from tune_resume.state.build import Builder
    from tune_resume.state.walk import Walk


class NumpyArray(Kind):
    has_class = False

    def refine(self, obj: Any, from_setup: bool, walk: Walk) -> Kind:
        if type(obj) is np.memmap and from_setup and not obj.flags.writeable:
            return LEFT_OUT  # a file
        return self if is_raw(obj.dtype) else OBJECT_ARRAY if obj.dtype == object else PICKLE

    def describe(self, obj: Any, node: Node, walk: Walk) -> tuple[Parts, list[Array]]:
        node.update(dtype=dtype_to_text(obj.dtype), shape=list(obj.shape))
        if not obj.flags.c_contiguous:  # layout picks kernels, and so the last bits
            node["strides"] = list(obj.strides)
        return {}, [obj]

    def create(self, live: Any, number: int, builder: Builder) -> Any:
        node = builder.nodes[number]
        dtype, shape = dtype_from_text(node["dtype"]), tuple(node["shape"])
        fits = live is not ABSENT and (live.dtype, live.shape) == (dtype, shape)
        if "view" in node:
            memory = bytes_of(builder.object(node["view"]["of"]))
            saved = np.ndarray(shape, dtype, memory, node["view"]["offset"], node["view"]["strides"])
            if not fits or (not builder.plan.request.filling and live.ctypes.data != saved.ctypes.data):
                return saved
        elif (
            fits
            and live.flags.writeable
            and live.flags.c_contiguous
            and not builder.plan.left_its_base(number)
        ):
            builder.reader.read_soon(number, memory_of(live))
            return live
        else:
            saved = np.empty(shape, dtype)
            builder.reader.read(number, bytes_of(saved))
            if strides := node.get("strides"):
                lowest, highest = reach(shape, strides)
                memory = np.zeros(highest - lowest + dtype.itemsize, np.uint8)
                dense, saved = saved, np.ndarray(shape, dtype, memory, -lowest, strides)
                saved[...] = dense
        if fits and live.flags.writeable:
            live[...] = saved
            return live
        return live if fits and np.array_equal(bytes_of(live), bytes_of(saved)) else saved


class ObjectArray(Kind):
    has_class = False

    def describe(self, obj: Any, node: Node, walk: Walk) -> tuple[Parts, list[Array]]:
        node["sides"] = list(obj.shape)
        return {".flat": list(obj.flat)}, []

    def create(self, live: Any, number: int, builder: Builder) -> Any:
        shape = tuple(builder.nodes[number]["sides"])
        return live if live is not ABSENT and live.shape == shape else np.empty(shape, object)

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        for index, item in zip(np.ndindex(obj.shape), parts[".flat"], strict=False):
            obj[index] = item


class PythonRandom(Kind):
    has_class = False

    def parts(self, obj: Any) -> Parts:
        version, words, gauss = obj.getstate()
        return {":version": version, ":words": np.array(words, np.uint32), ":gauss": gauss}

    def create(self, live: Any, number: int, builder: Builder) -> Any:
        return random.Random(0) if live is ABSENT else live

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        obj.setstate((parts[":version"], tuple(parts[":words"].tolist()), parts[":gauss"]))


class BitGenerator(Kind):
    def parts(self, obj: Any) -> Parts:
        return {".state": obj.state, ":seed": getattr(obj.seed_seq, "state", None)}

    def empty(self, cls: Any) -> Any:
        if not issubclass(cls, np.random.BitGenerator):
            raise TypeError(f"{cls} is not a bit generator")
        return cls(0)

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        if parts[":seed"]:  # `spawn` draws on it
            type(obj).__init__(obj, np.random.SeedSequence(**parts[":seed"]))
        obj.state = parts[".state"]


class NumpyGenerator(Kind):
    immutable, has_class = True, False

    def parts(self, obj: Any) -> Parts:
        return {".bit_generator": obj.bit_generator}

    def make(self, live: Any, number: int, parts: Parts, builder: Builder) -> Any:
        bits = parts[".bit_generator"]
        return live if live is not ABSENT and live.bit_generator is bits else np.random.Generator(bits)


class LegacyGenerator(Kind):
    has_class = False

    def refine(self, obj: Any, from_setup: bool, walk: Walk) -> Kind:
        return self if from_setup or str(obj) == "RandomState(MT19937)" else PICKLE

    def parts(self, obj: Any) -> Parts:
        return {":state": obj.get_state(legacy=False)}

    def create(self, live: Any, number: int, builder: Builder) -> Any:
        return np.random.RandomState(0) if live is ABSENT else live

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        obj.set_state(parts[":state"])


ARRAY, OBJECT_ARRAY = NumpyArray("array"), ObjectArray("object_array")
RANDOM, BIT_GENERATOR = PythonRandom("random"), BitGenerator("bit_generator")
GENERATOR, RANDOM_STATE = NumpyGenerator("numpy_generator"), LegacyGenerator("random_state")
