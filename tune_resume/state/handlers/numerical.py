"""NumPy arrays, and the random generators of NumPy and Python."""

import random
from collections.abc import Iterable
from typing import Any

import numpy as np

from tune_resume.state.arrays.base import MAX_STACKED_BYTES, Array, extent
from tune_resume.state.arrays.numpy_arrays import NUMPY
from tune_resume.state.arrays.safetensors import fingerprint
from tune_resume.state.format.document import Node
from tune_resume.state.handlers.base import BuildContext, Handler, Parts, Registration, SaveContext
from tune_resume.state.handlers.objects import PICKLE
from tune_resume.state.handlers.process import LEFT_OUT
from tune_resume.state.names import ABSENT
from tune_resume.state.values import dtype_from_text, dtype_to_text, is_raw


class NumpyArrayHandler(Handler):
    array_library = NUMPY
    stores_class = False
    holds_weights = True
    releasable = True

    def refine(self, obj: Any, from_setup: bool, context: SaveContext) -> Handler:
        if type(obj) is np.memmap and from_setup and not obj.flags.writeable:
            return LEFT_OUT  # a read-only file
        if is_raw(obj.dtype):
            return self
        return OBJECT_ARRAY if obj.dtype == object else PICKLE

    def describe(self, obj: Any, node: Node, context: SaveContext) -> tuple[Parts, list[Array]]:
        node.update(dtype=dtype_to_text(obj.dtype), shape=list(obj.shape))
        if not obj.flags.c_contiguous:  # the layout decides which kernels run, and so the rounding
            node["strides"] = list(obj.strides)
        return {}, [obj]

    def column_key(self, obj: Any, context: SaveContext) -> tuple[Any, ...] | None:
        if type(obj) is not np.ndarray or obj.nbytes > MAX_STACKED_BYTES or not obj.flags.c_contiguous:
            return None
        if not is_raw(obj.dtype) or (obj.base is not None and context.is_known(obj.base)):
            return None
        return NUMPY.column_form, obj.dtype, obj.shape

    def create(self, context: BuildContext) -> Any:
        node, live = context.node, context.live
        dtype, shape = dtype_from_text(node["dtype"]), tuple(node["shape"])
        fits = live is not ABSENT and live.dtype == dtype and live.shape == shape  # it can be filled
        if "view" in node:
            memory = NUMPY.to_bytes(context.view_base())
            saved = np.ndarray(shape, dtype, memory, node["view"]["offset"], node["view"]["strides"])
            if not fits:
                return saved
            if live.ctypes.data != saved.ctypes.data and not context.mode.keeps_live_arrays:
                return saved
        elif fits and live.flags.writeable and not context.stopped_being_view():
            if live.flags.c_contiguous:
                context.read_later(NUMPY.to_bytes(live))
            else:
                context.read(live)
            return live
        elif fits and not live.flags.writeable and node.get("hashes") == [fingerprint(live, NUMPY).hash]:
            return live  # already equal, which shows without a copy
        else:
            saved = context.read(_zeros(shape, dtype, node.get("strides")))
        if not fits:
            return saved
        if live.flags.writeable:
            live[...] = saved
            return live
        return live if np.array_equal(NUMPY.to_bytes(live), NUMPY.to_bytes(saved)) else saved


def _zeros(shape: tuple[int, ...], dtype: np.dtype, strides: list[int] | None) -> np.ndarray:
    if not strides:
        return np.zeros(shape, dtype)
    lowest, highest = extent(shape, strides)
    return np.ndarray(shape, dtype, np.zeros(highest - lowest + dtype.itemsize, np.uint8), -lowest, strides)


class ObjectArrayHandler(Handler):
    stores_class = False

    def describe(self, obj: Any, node: Node, context: SaveContext) -> tuple[Parts, list[Array]]:
        node["sides"] = list(obj.shape)  # its shape; the key "shape" is for nodes that have bytes
        return {".flat": list(obj.flat)}, []

    def create(self, context: BuildContext) -> Any:
        live, shape = context.live, tuple(context.node["sides"])
        return live if live is not ABSENT and live.shape == shape else np.empty(shape, object)

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        for index, item in zip(np.ndindex(obj.shape), parts[".flat"], strict=False):
            obj[index] = item


class PythonRandomHandler(Handler):
    stores_class = False
    is_rng = True

    def parts(self, obj: Any) -> Parts:
        version, words, gauss = obj.getstate()
        return {":version": version, ":words": np.array(words, np.uint32), ":gauss": gauss}

    def create(self, context: BuildContext) -> Any:
        return random.Random(0) if context.live is ABSENT else context.live

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        obj.setstate((parts[":version"], tuple(parts[":words"].tolist()), parts[":gauss"]))


class BitGeneratorHandler(Handler):
    def parts(self, obj: Any) -> Parts:
        return {".state": obj.state, ":seed": getattr(obj.seed_seq, "state", None)}

    def safe_classes(self) -> Iterable[type]:
        return [np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64]

    def empty(self, cls: Any) -> Any:
        if not issubclass(cls, np.random.BitGenerator):
            raise TypeError(f"{cls} is not a bit generator")
        return cls(0)

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        if parts[":seed"]:  # `spawn` uses the seed sequence
            type(obj).__init__(obj, np.random.SeedSequence(**parts[":seed"]))
        obj.state = parts[".state"]


class NumpyGeneratorHandler(Handler):
    stores_class = False
    built_from_parts = True
    is_rng = True

    def parts(self, obj: Any) -> Parts:
        return {".bit_generator": obj.bit_generator}

    def construct(self, parts: Parts, context: BuildContext) -> Any:
        bit_generator = parts[".bit_generator"]
        if context.live is not ABSENT and context.live.bit_generator is bit_generator:
            return context.live
        return np.random.Generator(bit_generator)


class RandomStateHandler(Handler):
    stores_class = False
    is_rng = True

    def refine(self, obj: Any, from_setup: bool, context: SaveContext) -> Handler:
        # `create` can make a new one with the default algorithm only.
        return self if from_setup or str(obj) == "RandomState(MT19937)" else PICKLE

    def parts(self, obj: Any) -> Parts:
        return {":state": obj.get_state(legacy=False)}

    def create(self, context: BuildContext) -> Any:
        return np.random.RandomState(0) if context.live is ABSENT else context.live

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        obj.set_state(parts[":state"])


OBJECT_ARRAY = ObjectArrayHandler("object_array")

REGISTRATIONS = [
    Registration(NumpyArrayHandler("array"), exact_types=[np.ndarray, np.memmap]),
    Registration(OBJECT_ARRAY),
    Registration(PythonRandomHandler("random"), exact_types=[random.Random]),
    Registration(BitGeneratorHandler("bit_generator"), base_classes=[np.random.BitGenerator]),
    Registration(NumpyGeneratorHandler("numpy_generator"), exact_types=[np.random.Generator]),
    Registration(RandomStateHandler("random_state"), exact_types=[np.random.RandomState]),
]
