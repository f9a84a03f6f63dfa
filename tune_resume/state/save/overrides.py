"""Where a walk departs from the handler that an object's type would get."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tune_resume.state.format.document import Node, join
from tune_resume.state.handlers.base import Handler
from tune_resume.state.paths import is_under
from tune_resume.state.registry import REGISTRY, handler_for_node, handler_for_type


@dataclass
class Overrides:
    by_class: dict[str, Handler] = field(default_factory=dict)  # see `stored_handlers`
    use_state_dict: dict[int, Any] = field(default_factory=dict)  # objects, by id
    skipped_paths: set[str] = field(default_factory=set)  # optional parts that cannot be saved

    def avoid(
        self, refused: Iterable[str], nodes: list[Node], objects: list[Any], allow_state_dict: bool
    ) -> bool:
        """Go round each refused path at the nearest object that offers a way. False if none does."""
        optional: list[str] = []
        holders: dict[str, Any] = {}
        for node, obj in zip(nodes, objects, strict=True):
            optional += [join(node["path"], label) for label in handler_for_node(node).optional_labels(node)]
            is_from_setup = "origin" in node or "origin" not in nodes[0]
            if (
                allow_state_dict
                and is_from_setup
                and id(obj) not in self.use_state_dict
                and _has_state_dict(obj)
            ):
                holders[node["path"]] = obj
        ways = [path for path in (*optional, *holders) if path not in self.skipped_paths]
        found = False
        for path in refused:
            nearest = max((way for way in ways if is_under(path, [way])), key=len, default=None)
            if nearest in holders:
                self.use_state_dict[id(holders[nearest])] = holders[nearest]
            elif nearest is not None:
                self.skipped_paths.add(nearest)
            found = found or nearest is not None
        return found


def _has_state_dict(obj: Any) -> bool:
    cls = type(obj)
    has_methods = hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict")
    return has_methods and handler_for_type(cls).may_use_state_dict


def stored_handlers(nodes: Iterable[Node]) -> dict[str, Handler]:
    """The generic handler, by class, that saved all of a checkpoint's objects of that class.

    A class can get another handler later, from a new release or from `register`. The checkpoint is still
    restored in the way that it was saved.
    """
    kinds = defaultdict(set)
    for node in nodes:
        if "class" in node:
            kinds[node["class"]].add(node["kind"])
    generic = {handler.kind: handler for handler in REGISTRY.handlers() if handler.is_generic}
    only_kinds = {name: found.pop() for name, found in kinds.items() if len(found) == 1}
    return {name: generic[kind] for name, kind in only_kinds.items() if kind in generic}
