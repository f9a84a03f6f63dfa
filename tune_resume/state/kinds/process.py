"""What belongs to the process or to the code, and is found again instead of being saved."""

from __future__ import annotations

import enum
import logging
import threading
import types
import weakref
from typing import TYPE_CHECKING, Any

from tune_resume.state import names
from tune_resume.state.arrays import Array
from tune_resume.state.format.document import Node
from tune_resume.state.kinds.base import ABSENT, Kind, Parts, Refusal
from tune_resume.state.kinds.glance import GENERATORS, glance, held_by
from tune_resume.state.kinds.objects import LIVE_ITERATOR, PICKLE

if TYPE_CHECKING:
    from tune_resume.state.build import Builder
    from tune_resume.state.plan import Plan
    from tune_resume.state.walk import Walk

_LOCKS = {"lock": threading.Lock, "RLock": threading.RLock}


class LeftOut(Kind):
    """Keeps what `setup` built."""

    def describe(self, obj: Any, node: Node, walk: Walk) -> tuple[Parts, list[Array]]:
        """A closure or a `partial` may be all that holds a generator."""
        if walk.at_setup and walk.kind_name(obj) == "named":
            inside = glance(held_by(obj, walk), walk)
            walk.memory[id(obj)] = [item for item in inside if walk.kind_name(item) in GENERATORS]
        return {f":generators[{i}]": item for i, item in enumerate(walk.memory.get(id(obj), ()))}, []

    def prepare(self, number: int, plan: Plan) -> None:
        pass

    def create(self, live: Any, number: int, builder: Builder) -> Any:
        return live


class Owner(LeftOut):
    def create(self, live: Any, number: int, builder: Builder) -> Any:
        return live if builder.owner is None else builder.owner


class Lock(LeftOut):
    def create(self, live: Any, number: int, builder: Builder) -> Any:
        return _LOCKS[builder.nodes[number]["class"].rpartition(":")[2]]() if live is ABSENT else live


class Logger(LeftOut):
    def describe(self, obj: Any, node: Node, walk: Walk) -> tuple[Parts, list[Array]]:
        node["name"] = obj.name
        return {}, []

    def create(self, live: Any, number: int, builder: Builder) -> Any:
        return logging.getLogger(builder.nodes[number]["name"]) if live is ABSENT else live


class Named(LeftOut):
    """A function, class, module or constant."""

    has_class = False

    def refine(self, obj: Any, from_setup: bool, walk: Walk) -> Kind:
        if isinstance(obj, (type, enum.Enum)) or names.name_of(obj):
            return self if names.name_of(obj) else PICKLE
        return LEFT_OUT if from_setup else PICKLE

    def describe(self, obj: Any, node: Node, walk: Walk) -> tuple[Parts, list[Array]]:
        node["name"] = names.name_of(obj)
        return {}, []

    def prepare(self, number: int, plan: Plan) -> None:
        if number not in plan.live:
            plan.find(number, plan.nodes[number]["name"])

    def create(self, live: Any, number: int, builder: Builder) -> Any:
        return builder.plan.found[builder.nodes[number]["name"]] if live is ABSENT else live


class Method(Kind):
    immutable, has_class = True, False

    def refine(self, obj: Any, from_setup: bool, walk: Walk) -> Kind:
        bound = not isinstance(obj.__self__, (types.ModuleType, type(None)))
        if bound and getattr(obj.__self__, getattr(obj, "__name__", ""), None) == obj:
            return self
        return NAMED.refine(obj, from_setup, walk)

    def describe(self, obj: Any, node: Node, walk: Walk) -> tuple[Parts, list[Array]]:
        node["name"] = obj.__name__
        return {".__self__": obj.__self__}, []

    def prepare(self, number: int, plan: Plan) -> None:
        if number not in plan.live:
            plan.needs_trust(number, "is a method")

    def make(self, live: Any, number: int, parts: Parts, builder: Builder) -> Any:
        if live is not ABSENT or ".__self__" not in parts:
            return live
        return getattr(parts[".__self__"], builder.nodes[number]["name"])


class WeakReference(Kind):
    immutable, has_class = True, False

    def parts(self, obj: Any) -> Parts:
        return {"()": obj()}

    def make(self, live: Any, number: int, parts: Parts, builder: Builder) -> Any:
        return weakref.ref(set() if parts.get("()") is None else parts["()"])  # a dead one stays dead


class Refused(LeftOut):
    def __init__(self, why: str, unless_from_setup: bool = False) -> None:
        self.name, self._why, self._unless_from_setup = "refused", why, unless_from_setup

    def refine(self, obj: Any, from_setup: bool, walk: Walk) -> Kind:
        if from_setup and self._unless_from_setup:
            return LEFT_OUT
        raise Refusal(self._why)


class Actor(LeftOut):
    """A Ray actor that the trial made. Its state is saved in its own process, by the same rules."""

    def refine(self, obj: Any, from_setup: bool, walk: Walk) -> Kind:
        if walk.remote is None or not walk.remote.owns(obj):
            return LEFT_OUT
        if not from_setup:
            raise Refusal(
                "is an actor that was made after setup, so a resumed trial lacks it. Make it in setup"
            )
        return self


LEFT_OUT, OWNER, LOCK, LOGGER = LeftOut("left_out"), Owner("owner"), Lock("lock"), Logger("logger")
NAMED, METHOD, WEAK_REFERENCE, ACTOR = (
    Named("named"),
    Method("method"),
    WeakReference("weakref"),
    Actor("actor"),
)
ITERATOR = Refused(LIVE_ITERATOR)
TRAINER = Refused("is a trainer with a loop of its own. Commit its own checkpoint through Loop")
FUTURE = Refused("is a result that another process holds. Fetch it before the step ends", True)
