"""Ordinary objects, saved attribute by attribute; long strings and bytes; and pickle for everything else."""

import copy
import io
import pickle
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np

from tune_resume.state import values
from tune_resume.state.arrays.base import Array
from tune_resume.state.arrays.torch_devices import DeviceChoice, on_chosen_device
from tune_resume.state.format.document import Node
from tune_resume.state.handlers.attributes import get_attributes, set_attributes
from tune_resume.state.handlers.base import (
    BuildContext,
    CannotSave,
    Handler,
    Parts,
    PrepareContext,
    Registration,
    SaveContext,
    from_parts,
    same_objects,
    to_parts,
)
from tune_resume.state.handlers.in_place import move_state
from tune_resume.state.names import ABSENT

LIVE_ITERATOR = (
    "is a live iterator, whose position cannot be saved. For a data loader, use tune_resume.batches(loader). "
    "Otherwise keep it in a local variable of the step, or call tune_resume.register(cls, get_state, "
    "set_state) for the class that holds it"
)
USE_REGISTER = "Call tune_resume.register(cls, get_state, set_state) for its class, or for its holder's"
_PICKLE_PROTOCOL = 4


class AttributesHandler(Handler):
    """The base for objects whose whole state is their attributes."""

    releasable = True

    def parts(self, obj: Any) -> Parts:
        return to_parts(get_attributes(obj))

    def empty(self, cls: Any) -> Any:
        return SimpleNamespace() if cls is SimpleNamespace else object.__new__(cls)

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        deleted = [label[1:] for label in self.parts(obj) if label not in parts]
        set_attributes(obj, from_parts(parts), deleted)


class ObjectHandler(AttributesHandler):
    is_plain_object = True
    is_generic = True
    may_use_state_dict = True

    def children(self, obj: Any) -> list[Any]:
        return list(get_attributes(obj).values())

    def column_key(self, obj: Any, context: SaveContext) -> tuple[Any, ...] | None:
        if values.encode(obj) is not values.NOT_PLAIN:  # a path, for example
            return None
        return "records", type(obj), tuple(self.parts(obj))

    def safe_classes(self) -> Iterable[type]:
        return [SimpleNamespace, int, float]  # the last two as a defaultdict's factory


class StateFunctionsHandler(Handler):
    """An object whose state is read by one function and set by another."""

    # The state may hold the object's own list, which `items.clear(); items.extend(state)` would empty.
    copies_own_containers = True

    def __init__(
        self,
        kind: str,
        get_state: Callable[[Any], Any],
        set_state: Callable[[Any, Any], object],
        way_out: str = USE_REGISTER,
    ) -> None:
        super().__init__(kind)
        self._get_state, self._set_state, self._way_out = get_state, set_state, way_out

    def parts(self, obj: Any) -> Parts:
        try:
            state = self._get_state(obj)
        except Exception as error:  # a class may forbid copying with any exception
            raise _cannot_save(obj, error, self._way_out) from None
        if type(state) is dict and all(type(key) is str for key in state):
            return to_parts(state)
        return {":state": state}

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        own = {id(value) for value in get_attributes(obj).values()} if self.copies_own_containers else ()
        copies = {
            label: copy.copy(part)
            for label, part in parts.items()
            if id(part) in own and isinstance(part, (list, dict, set, deque))
        }
        given = parts | copies
        state = given.get(":state", from_parts(given))
        if state is not None:
            self._set_state(obj, state)
        # Where a copy was simply assigned, others may hold the original.
        originals = {id(copies[label]): parts[label] for label in copies}
        for name, value in get_attributes(obj).items():
            if id(value) in originals and _same_items(value, originals[id(value)]):
                set_attributes(obj, {name: originals[id(value)]})


def _same_items(first: Any, second: Any) -> bool:
    same_values = not isinstance(first, dict) or same_objects(first.values(), second.values())
    return same_values and same_objects(first, second)


class StateMethodsHandler(StateFunctionsHandler):
    """An object with a pair of methods for its state. If it lacks one, its attributes are used instead."""

    def __init__(self, kind: str, getter: str, setter: str) -> None:
        super().__init__(kind, self._call_getter, self._call_setter)
        self._getter, self._setter = getter, setter

    def _call_getter(self, obj: Any) -> Any:
        return getattr(type(obj), self._getter, get_attributes)(obj)

    def _call_setter(self, obj: Any, state: Any) -> None:
        if hasattr(type(obj), self._setter):
            getattr(obj, self._setter)(state)
        elif isinstance(state, tuple):  # (`__dict__`, slots), as in pickle
            for attributes in state:
                set_attributes(obj, attributes or {})
        else:
            set_attributes(obj, state or {})


class StateDictHandler(StateMethodsHandler):
    is_generic = True

    def refine(self, obj: Any, from_setup: bool, context: SaveContext) -> Handler:
        return self if from_setup else PICKLE  # `load_state_dict` needs an object to load into


def _cannot_save(obj: Any, error: Exception, way_out: str = USE_REGISTER) -> CannotSave:
    if isinstance(obj, Iterator) and way_out == USE_REGISTER:
        return CannotSave(LIVE_ITERATOR)
    return CannotSave(
        f"is a {type(obj).__qualname__}, which cannot be saved ({type(error).__name__}: {error}). {way_out}"
    )


# Not made inside the methods that use them: a class is a reference cycle, and would keep its closure's
# tensors until a full collection.
class _Pickler(cloudpickle.Pickler):
    def __init__(self, stream: io.BytesIO, label_of: Callable[[Any], str | None]) -> None:
        self._label_of = label_of
        super().__init__(stream, _PICKLE_PROTOCOL)

    def persistent_id(self, part: Any) -> str | None:
        return self._label_of(part)


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, parts: Parts, choose_device: DeviceChoice) -> None:
        super().__init__(stream)
        self._parts, self._choose_device = parts, choose_device

    def persistent_load(self, label: str) -> Any:
        return self._parts.get(label)

    def find_class(self, module: str, name: str) -> Any:
        return on_chosen_device(module, name, super().find_class(module, name), self._choose_device)


def _device_choice(context: BuildContext) -> DeviceChoice:
    """A sparse or other pickled tensor takes the live one's device, unless training may have moved it."""
    torch, live = sys.modules.get("torch"), context.live
    if torch and torch.is_tensor(live) and (context.mode.keeps_live_arrays or "hashes" in context.node):
        return lambda _: str(live.device)
    return context.device_for


class PickleHandler(Handler):
    """Objects inside that are also held elsewhere stay out of the pickle, and become its parts."""

    is_pickle = True
    is_generic = True
    built_from_parts = True
    restores_in_place = False

    def describe(self, obj: Any, node: Node, context: SaveContext) -> tuple[Parts, list[Array]]:
        parts: Parts = {}
        labels: dict[int, str] = {}  # by id
        is_code = context.handler_for(obj).is_code

        def label_of(part: Any) -> str | None:
            if part is obj:
                return None
            handler = context.handler_for(part)
            is_tensor_in_closure = is_code and handler.tied_to_device
            if not (is_tensor_in_closure or handler.pickle_by_reference(part, context)):
                return None
            label = labels.setdefault(id(part), f":{len(labels)}")
            parts[label] = part
            return label

        stream = io.BytesIO()
        try:
            _Pickler(stream, label_of).dump(obj)
        except Exception as error:  # `__reduce__` may raise anything
            raise _cannot_save(obj, error) from None
        return parts, [np.frombuffer(stream.getbuffer(), np.uint8)]

    def safe_name(self, obj: Any, node: Node) -> None:
        return None

    def prepare(self, context: PrepareContext) -> None:
        context.require_trust("is pickled")

    def construct(self, parts: Parts, context: BuildContext) -> Any:
        saved, live = context.read().data, context.live
        if live is not ABSENT and _pickles_as(live, parts, saved):
            return live
        unpickled = [_Unpickler(io.BytesIO(saved), parts, _device_choice(context)).load()]
        # An object that training never changed may be immutable, and shared with the rest of the program.
        is_mutable = self.restores_in_place or ("origin" in context.node and "hashes" not in context.node)
        if live is not ABSENT and is_mutable and move_state(unpickled, live):
            return live
        return unpickled[0]


def _pickles_as(obj: Any, parts: Parts, saved: memoryview) -> bool:
    labels = {id(part): label for label, part in parts.items()}
    stream = io.BytesIO()
    try:
        _Pickler(stream, lambda part: labels.get(id(part))).dump(obj)
    except Exception:  # it holds something that the saved one did not, so the two differ
        return False
    return stream.getbuffer() == saved


class CopyregHandler(PickleHandler):
    """An instance of a Python class that has a reducer in `copyreg`."""

    restores_in_place = True


class BytesHandler(Handler):
    stores_class = False

    def __init__(self, base: type) -> None:
        super().__init__(base.__name__)
        self._base = base
        self.restores_in_place = base is bytearray

    def describe(self, obj: Any, node: Node, context: SaveContext) -> tuple[Parts, list[Array]]:
        return {}, [np.frombuffer(bytes(obj), np.uint8)]

    def create(self, context: BuildContext) -> Any:
        if context.live is ABSENT or not self.restores_in_place:
            return self._base(context.read().data)
        context.live[:] = context.read().data
        return context.live


class LongStringHandler(Handler):
    """A string too long for the JSON, such as a corpus."""

    stores_class = False
    restores_in_place = False

    def describe(self, obj: Any, node: Node, context: SaveContext) -> tuple[Parts, list[Array]]:
        return {}, [np.frombuffer(obj.encode(errors="surrogatepass"), np.uint8)]

    def create(self, context: BuildContext) -> Any:
        return str(context.read().data, errors="surrogatepass")


OBJECT = ObjectHandler("object")
STATE_DICT = StateDictHandler("state_dict", "state_dict", "load_state_dict")
PICKLE = PickleHandler("pickle")
COPYREG = CopyregHandler("copyreg")

REGISTRATIONS = [
    Registration(OBJECT, exact_types=[SimpleNamespace]),
    Registration(STATE_DICT),
    Registration(COPYREG),
    Registration(PICKLE, exact_types=[io.BytesIO]),
    Registration(LongStringHandler("str"), exact_types=[str]),
    Registration(BytesHandler(bytes), exact_types=[bytes]),
    Registration(BytesHandler(bytearray), exact_types=[bytearray]),
]
