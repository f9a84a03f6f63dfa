"""Ordinary objects, saved attribute by attribute, and the pickle for what has no other form."""

from __future__ import annotations

import copyreg
import io
import pickle
from collections.abc import Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import cloudpickle
import numpy as np

from tune_resume.state.arrays import Array
from tune_resume.state.format.document import Node
from tune_resume.state.kinds.base import ABSENT, Kind, Parts, Refusal, dotted, undotted

if TYPE_CHECKING:
    from tune_resume.state.build import Builder
    from tune_resume.state.plan import Plan
    from tune_resume.state.walk import Walk

LIVE_ITERATOR = "is a live iterator, whose position cannot be saved. Start it afresh in each step"


def slots(cls: type) -> list[str]:
    return copyreg._slotnames(cls)  # type: ignore[attr-defined]


def attributes(obj: Any) -> dict[str, Any]:
    found = dict(getattr(obj, "__dict__", ()))
    for name in slots(type(obj)):
        with suppress(AttributeError):
            found[name] = object.__getattribute__(obj, name)
    return found


def set_attributes(obj: Any, wanted: dict[str, Any], dropped: Any = ()) -> None:
    """Goes round `__setattr__`, which frozen dataclasses and data loaders use as a guard."""
    in_slots = slots(type(obj))
    for name in dropped:
        if name in in_slots:
            object.__delattr__(obj, name)
        else:
            del vars(obj)[name]
    for name, value in wanted.items():
        if name in in_slots:
            object.__setattr__(obj, name, value)
        else:
            vars(obj)[name] = value


def is_all_attributes(cls: type) -> bool:
    """Whether an instance has no hidden part, as one of a class written in C may have."""
    pointer = np.dtype(np.intp).itemsize
    declared = len(slots(cls)) + (cls.__dictoffset__ > 0) + (cls.__weakrefoffset__ > 0)
    return cls.__basicsize__ == object.__basicsize__ + declared * pointer and not cls.__itemsize__


def overrides(cls: type, *names: str) -> bool:
    return any(getattr(cls, name, None) is not getattr(object, name, None) for name in names)


class Object(Kind):
    def empty(self, cls: Any) -> Any:
        return SimpleNamespace() if cls is SimpleNamespace else object.__new__(cls)

    def parts(self, obj: Any) -> Parts:
        return dotted(attributes(obj))

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        set_attributes(obj, undotted(parts), [label[1:] for label in self.parts(obj) if label not in parts])


class OwnState(Kind):
    """An object that says what its state is, through a pair of methods."""

    def __init__(self, name: str, getter: str, setter: str) -> None:
        super().__init__(name)
        self._getter, self._setter = getter, setter

    def parts(self, obj: Any) -> Parts:
        try:
            state = getattr(type(obj), self._getter, attributes)(obj)
        except Exception as error:  # a class may forbid copying in any way
            raise _cannot_be_saved(obj, error) from None
        named = type(state) is dict and all(type(key) is str for key in state)
        return dotted(state) if named else {":state": state}

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        state = parts.get(":state", undotted(parts))
        if state is not None and hasattr(type(obj), self._setter):
            getattr(obj, self._setter)(state)
        elif state is not None:
            for some in state if isinstance(state, tuple) else [state]:  # the second holds the slots
                set_attributes(obj, some or {})


def _cannot_be_saved(obj: Any, error: Exception) -> Refusal:
    if isinstance(obj, Iterator):
        return Refusal(LIVE_ITERATOR)
    return Refusal(
        f"is a {type(obj).__qualname__}, which cannot be saved ({type(error).__name__}: {error}). "
        "Give it __getstate__ and __setstate__"
    )


class StateDict(OwnState):
    def refine(self, obj: Any, from_setup: bool, walk: Walk) -> Kind:
        return self if from_setup else PICKLE  # `load_state_dict` needs an object to load into


class Pickle(Kind):
    immutable = True

    def describe(self, obj: Any, node: Node, walk: Walk) -> tuple[Parts, list[Array]]:
        shared: dict[int, tuple[str, Any]] = {}

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, part: Any) -> str | None:
                # A pickled tensor has its address in it, and opens only on its own device.
                enclosed = walk.kind_name(obj) == "named" and walk.kind_name(part) == "tensor"
                if part is obj or not (enclosed or walk.has_identity(part)):
                    return None
                return shared.setdefault(id(part), (f":{len(shared)}", part))[0]

        stream = io.BytesIO()
        try:
            Pickler(stream, 4).dump(obj)
        except Exception as error:  # `__reduce__` may raise anything
            raise _cannot_be_saved(obj, error) from None
        return dict(shared.values()), [np.frombuffer(stream.getbuffer(), np.uint8)]

    def prepare(self, number: int, plan: Plan) -> None:
        plan.needs_trust(number, "is pickled")

    def make(self, live: Any, number: int, parts: Parts, builder: Builder) -> Any:
        class Unpickler(pickle.Unpickler):
            def persistent_load(self, label: str) -> Any:
                return parts.get(label)

        saved = builder.reader.read(number).data
        if live is not ABSENT and not parts and cloudpickle.dumps(live, 4) == saved:
            return live  # a closure may hold it too
        return Unpickler(io.BytesIO(saved)).load()


class Bytes(Kind):
    def __init__(self, base: type) -> None:
        super().__init__(base.__name__)
        self.has_class, self._base = False, base

    def describe(self, obj: Any, node: Node, walk: Walk) -> tuple[Parts, list[Array]]:
        return {}, [np.frombuffer(bytes(obj), np.uint8)]

    def create(self, live: Any, number: int, builder: Builder) -> Any:
        if live is ABSENT or self._base is bytes:
            return self._base(builder.reader.read(number).data)
        live[:] = builder.reader.read(number).data
        return live


class Text(Kind):
    """A string long enough to be an input."""

    has_class = False

    def describe(self, obj: Any, node: Node, walk: Walk) -> tuple[Parts, list[Array]]:
        return {}, [np.frombuffer(obj.encode(errors="surrogatepass"), np.uint8)]

    def create(self, live: Any, number: int, builder: Builder) -> Any:
        return str(builder.reader.read(number).data, errors="surrogatepass")


TEXT = Text("str")
OBJECT = Object("object")
GETSTATE = OwnState("getstate", "__getstate__", "__setstate__")
STATE_DICT = StateDict("state_dict", "state_dict", "load_state_dict")
PICKLE = Pickle("pickle")
BYTES, BYTEARRAY = Bytes(bytes), Bytes(bytearray)
