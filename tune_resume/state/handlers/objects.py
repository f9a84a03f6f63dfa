"""Ordinary objects, saved attribute by attribute; long strings and bytes; and pickle for everything else."""

import copyreg
import io
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np

from tune_resume.state import values
from tune_resume.state.arrays.base import Array
from tune_resume.state.format.document import Node
from tune_resume.state.handlers.base import (
    BuildContext,
    CannotSave,
    Handler,
    Parts,
    PrepareContext,
    Registration,
    SaveContext,
    from_parts,
    to_parts,
)
from tune_resume.state.names import ABSENT

LIVE_ITERATOR = (
    "is a live iterator, whose position cannot be saved. For a data loader, use tune_resume.batches(loader). "
    "Otherwise create it again in each step"
)
USE_REGISTER = "Call tune_resume.register(cls, get_state, set_state) for its class, or for its holder's"
_PICKLE_PROTOCOL = 4


def slot_names(cls: type) -> list[str]:
    return copyreg._slotnames(cls)  # type: ignore[attr-defined]


def get_attributes(obj: Any) -> dict[str, Any]:
    attributes = dict(getattr(obj, "__dict__", ()))
    for name in slot_names(type(obj)):
        with suppress(AttributeError):  # a slot that is not set
            attributes[name] = object.__getattribute__(obj, name)
    return attributes


def set_attributes(obj: Any, attributes: dict[str, Any], delete: Iterable[str] = ()) -> None:
    """Bypasses `__setattr__`, with which frozen dataclasses and data loaders forbid changes."""
    slots = slot_names(type(obj))
    for name in delete:
        if name in slots:
            object.__delattr__(obj, name)
        else:
            del vars(obj)[name]
    for name, value in attributes.items():
        if name in slots:
            object.__setattr__(obj, name, value)
        else:
            vars(obj)[name] = value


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
        state = parts.get(":state", from_parts(parts))
        if state is not None:
            self._set_state(obj, state)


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


class GetStateHandler(StateMethodsHandler):
    def children(self, obj: Any) -> list[Any]:
        return list(get_attributes(obj).values())


class StateDictHandler(StateMethodsHandler):
    def refine(self, obj: Any, from_setup: bool, context: SaveContext) -> Handler:
        return self if from_setup else PICKLE  # `load_state_dict` needs an object to load into


def _cannot_save(obj: Any, error: Exception, way_out: str = USE_REGISTER) -> CannotSave:
    if isinstance(obj, Iterator) and way_out == USE_REGISTER:
        return CannotSave(LIVE_ITERATOR)
    return CannotSave(
        f"is a {type(obj).__qualname__}, which cannot be saved ({type(error).__name__}: {error}). {way_out}"
    )


class PickleHandler(Handler):
    """Objects inside that are also held elsewhere stay out of the pickle, and become its parts."""

    is_pickle = True
    built_from_parts = True
    restores_in_place = False

    def describe(self, obj: Any, node: Node, context: SaveContext) -> tuple[Parts, list[Array]]:
        parts: Parts = {}
        labels: dict[int, str] = {}  # by id
        is_code = context.handler_for(obj).is_code

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, part: Any) -> str | None:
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
            Pickler(stream, _PICKLE_PROTOCOL).dump(obj)
        except Exception as error:  # `__reduce__` may raise anything
            raise _cannot_save(obj, error) from None
        return parts, [np.frombuffer(stream.getbuffer(), np.uint8)]

    def safe_name(self, obj: Any, node: Node) -> None:
        return None

    def prepare(self, context: PrepareContext) -> None:
        context.require_trust("is pickled")

    def construct(self, parts: Parts, context: BuildContext) -> Any:
        class Unpickler(pickle.Unpickler):
            def persistent_load(self, label: str) -> Any:
                return parts.get(label)

        saved, live = context.read().data, context.live
        if live is not ABSENT and not parts and cloudpickle.dumps(live, _PICKLE_PROTOCOL) == saved:
            return live  # unchanged, and a closure may hold it too
        return Unpickler(io.BytesIO(saved)).load()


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
GETSTATE = GetStateHandler("getstate", "__getstate__", "__setstate__")
STATE_DICT = StateDictHandler("state_dict", "state_dict", "load_state_dict")
PICKLE = PickleHandler("pickle")

REGISTRATIONS = [
    Registration(
        OBJECT,
        exact_types=[SimpleNamespace],
        # Their own way of being pickled drops state, raises, or is not needed.
        class_names=[
            "torch.GradScaler",
            "sklearn.BaseEstimator",
            "keras.Loss",
            "gymnasium.EzPickle",
            "gym.EzPickle",
        ],
    ),
    Registration(GETSTATE),
    Registration(STATE_DICT),
    Registration(PICKLE, exact_types=[io.BytesIO]),
    Registration(LongStringHandler("str"), exact_types=[str]),
    Registration(BytesHandler(bytes), exact_types=[bytes]),
    Registration(BytesHandler(bytearray), exact_types=[bytearray]),
]
