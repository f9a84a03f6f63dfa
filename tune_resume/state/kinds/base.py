"""What the walk and the restore need to know about one kind of object."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tune_resume.state.arrays import Array
from tune_resume.state.format.document import Node

if TYPE_CHECKING:
    from tune_resume.state.build import Builder
    from tune_resume.state.plan import Plan
    from tune_resume.state.walk import Walk

# Values by label. A label is the end of a path: ".name", "[3]", or ":maxlen" for what has no name.
Parts = dict[str, Any]
KINDS: dict[str, Kind] = {}
ABSENT: Any = type("Absent", (), {"__repr__": lambda _: "nothing"})()


class Refusal(Exception):
    """Completes "<attribute> ...": why it cannot be saved, and the way out."""


class Kind:
    """An object is made empty by `create` and then given its parts by `fill`, so cycles need no care.

    One that cannot be changed is `immutable`, and comes whole from `make`.
    """

    immutable = False
    has_class = True
    is_container = False

    def __init__(self, name: str) -> None:
        self.name = name
        KINDS[name] = self

    def refine(self, obj: Any, from_setup: bool, walk: Walk) -> Kind:
        """The kind to use, where the type alone does not tell. May raise `Refusal`."""
        return self

    def parts(self, obj: Any) -> Parts:
        return {}

    def describe(self, obj: Any, node: Node, walk: Walk) -> tuple[Parts, list[Array]]:
        """Add to the node what `create` needs. Returns what the object holds."""
        return self.parts(obj), []

    def prepare(self, number: int, plan: Plan) -> None:
        """Before anything is touched: find what `create` will need, or tell the plan what is wrong."""
        if self.has_class and not plan.keeps_class(number):
            plan.find(number, plan.nodes[number]["class"])

    def create(self, live: Any, number: int, builder: Builder) -> Any:
        """`live` is the object to restore in place, or `ABSENT`."""
        return self.empty(builder.plan.class_of(number)) if live is ABSENT else live

    def empty(self, cls: Any) -> Any:
        return object.__new__(cls)

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        pass

    def make(self, live: Any, number: int, parts: Parts, builder: Builder) -> Any:
        raise NotImplementedError


def dotted(attributes: Mapping[str, Any], mark: str = ".") -> Parts:
    return {mark + name: value for name, value in attributes.items()}


def undotted(parts: Parts, mark: str = ".") -> dict[str, Any]:
    return {label[1:]: value for label, value in parts.items() if label[0] == mark}


def class_name(cls: Any) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"
