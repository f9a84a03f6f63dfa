"""Objects with `__getstate__` or `__setstate__`.

Those two are written for pickle, which fills a blank object. Here they meet the object that `setup` built,
so what `__getstate__` leaves out is still there, and `__setstate__` must not destroy it.
"""

import dis
import logging
from typing import Any

from tune_resume.state import values
from tune_resume.state.arrays.base import Array
from tune_resume.state.format.document import Node
from tune_resume.state.handlers.attributes import get_attributes, set_attributes
from tune_resume.state.handlers.base import Handler, Parts, Registration, SaveContext, to_parts
from tune_resume.state.handlers.objects import OBJECT, StateMethodsHandler
from tune_resume.state.names import module_name

logger = logging.getLogger(__name__)


def _omitted(obj: Any, state: Parts) -> dict[str, Any]:
    """The attributes that the state lacks, or has as None."""
    return {
        name: value
        for name, value in get_attributes(obj).items()
        if "." + name not in state or (state["." + name] is None and value is not None)
    }


def _set_to_none_by_setstate(cls: type) -> set[str]:
    """Read from the code, since a trial call could open a connection or draw random numbers."""
    names = set()
    for base in cls.__mro__:
        if code := getattr(vars(base).get("__setstate__"), "__code__", None):
            steps = list(dis.get_instructions(code))
            for value, store in zip(steps, steps[2:], strict=False):  # `self` is loaded between the two
                if value.opname == "LOAD_CONST" and value.argval is None and store.opname == "STORE_ATTR":
                    names.add(store.argval)
    return names


class GetStateHandler(StateMethodsHandler):
    is_generic = True
    may_use_state_dict = True
    copies_own_containers = False  # `__setstate__` assigns them

    def __init__(self, kind: str) -> None:
        super().__init__(kind, "__getstate__", "__setstate__")

    def children(self, obj: Any) -> list[Any]:
        return list(get_attributes(obj).values())

    def refine(self, obj: Any, from_setup: bool, context: SaveContext) -> Handler:
        """If a restore would clear a part that `setup` built, `__getstate__` is not the whole state."""
        if not context.at_setup:
            return context.setup_handler(obj) or self
        state = self.parts(obj)
        names = [name for name, value in _omitted(obj, state).items() if _may_have_state(value, context)]
        cleared = _set_to_none_by_setstate(type(obj)) if names else ()
        if any(name in cleared or "." + name in state for name in names):
            return GETSTATE_AND_ATTRIBUTES
        return self

    def describe(self, obj: Any, node: Node, context: SaveContext) -> tuple[Parts, list[Array]]:
        state = self.parts(obj)
        self._note_kept(obj, _omitted(obj, state), node, context)
        return state, []

    def _note_kept(self, obj: Any, omitted: dict[str, Any], node: Node, context: SaveContext) -> None:
        """List the omitted attributes that still hold what `setup` gave them."""
        if not context.at_setup and not context.is_from_setup(obj):
            return
        at_setup = omitted if context.at_setup else context.memo.get(id(obj), {})
        kept = {name: old for name, old in at_setup.items() if old is not None and omitted.get(name) is old}
        context.memo[id(obj)] = kept
        if kept:
            node["kept"] = {name: _may_have_state(value, context) for name, value in kept.items()}

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        self._fill(obj, parts, {}, node)

    def _fill(self, obj: Any, state: Parts, saved_attributes: dict[str, Any], node: Node) -> None:
        before = get_attributes(obj)
        super().fill(obj, state, node)
        after = get_attributes(obj)
        for name, value in saved_attributes.items():
            is_rebuilt = after.get(name) is not None and after[name] is not before.get(name)
            if not is_rebuilt:
                set_attributes(obj, {name: value})
        for name, may_have_state in node.get("kept", {}).items():
            if name not in saved_attributes and after.get(name) is None and before.get(name) is not None:
                set_attributes(obj, {name: before[name]})
                if may_have_state:
                    logger.warning(
                        "%s.%s is left out by __getstate__, and stays as setup made it. If training changes "
                        "it, call tune_resume.register for its class.",
                        node["path"],
                        name,
                    )


def _may_have_state(value: Any, context: SaveContext) -> bool:
    return values.encode(value) is values.NOT_PLAIN and not context.handler_for(value).stateless


class GetStateAndAttributesHandler(GetStateHandler):
    """Also saves the attributes that `__getstate__` omits, except those that cannot be saved."""

    def refine(self, obj: Any, from_setup: bool, context: SaveContext) -> Handler:
        return self

    def parts(self, obj: Any) -> Parts:
        state = super().parts(obj)
        return state | to_parts(_omitted(obj, state))

    def describe(self, obj: Any, node: Node, context: SaveContext) -> tuple[Parts, list[Array]]:
        state = super().parts(obj)
        omitted = _omitted(obj, state)
        self._note_kept(obj, omitted, node, context)
        node["omitted"] = {name: "." + name in state for name in omitted}  # True if it is there, as None
        return state | to_parts(omitted), []

    def optional_labels(self, node: Node) -> list[str]:
        return ["." + name for name in node["omitted"]]

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        state, attributes = dict(parts), {}
        for name, is_none_in_state in node["omitted"].items():
            if "." + name in state:
                attributes[name] = state.pop("." + name)
            if is_none_in_state:
                state["." + name] = None
        self._fill(obj, state, attributes, node)


class LibraryBaseHandler(Handler):
    """For a library's base class whose own way of being pickled drops state, raises, or is not needed."""

    is_stored = False

    def for_class(self, cls: type, matched: type) -> Handler:
        """A `__getstate__` that a subclass from outside the library defines still counts."""
        definer = next((base for base in cls.__mro__ if "__getstate__" in vars(base)), object)
        packages = {module_name(base).partition(".")[0] for base in (definer, matched)}
        return OBJECT if definer is object or len(packages) == 1 else GETSTATE_AND_ATTRIBUTES


GETSTATE = GetStateHandler("getstate")
GETSTATE_AND_ATTRIBUTES = GetStateAndAttributesHandler("getstate_and_attributes")

REGISTRATIONS = [
    Registration(GETSTATE),
    Registration(GETSTATE_AND_ATTRIBUTES),
    Registration(
        LibraryBaseHandler("library_base"),
        class_names=[
            "torch.GradScaler",
            "sklearn.BaseEstimator",
            "keras.Loss",
            "gymnasium.EzPickle",
            "gym.EzPickle",
        ],
    ),
]
