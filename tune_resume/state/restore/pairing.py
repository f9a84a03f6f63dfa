"""Match the nodes of a stored graph with those of a live one, path by path, and list what does not fit."""

from abc import ABC, abstractmethod
from collections import deque
from typing import Any, NamedTuple

from tune_resume.state import values
from tune_resume.state.format.document import ROOTS, Node, describe, join, node_ref
from tune_resume.state.handlers.base import Handler
from tune_resume.state.handlers.registered import unregistered
from tune_resume.state.names import ABSENT
from tune_resume.state.paths import is_under
from tune_resume.state.registry import handler_for_node
from tune_resume.state.restore.request import Request

_EXPLANATIONS = {
    "missing": "the code has it, the checkpoint does not",
    "unexpected": "only the checkpoint has it",
}


class UnpairedPart(NamedTuple):
    """A part that only one side has, or in which the two sides hold different kinds of object."""

    path: str
    parent: int  # in the stored graph
    stored: Any  # an encoded value, or `ABSENT`
    live: Any


class Pairing(ABC):
    """Each policy has a subclass, which says how strict the match is."""

    def __init__(self, stored: list[Node], live: list[Node], request: Request) -> None:
        self._stored, self._live, self._request = stored, live, request
        self.pairs: dict[int | None, int] = {ROOTS: ROOTS}  # live node numbers, by stored number
        self.skipped: set[tuple[int, str]] = (
            set()
        )  # (stored number, label) of the parts that stay as they are
        self.mismatches: dict[int | None, str] = {}  # paired nodes whose shape or class differs
        self.now_left_out: set[int | None] = set()  # paired nodes whose live objects stay as they are
        self.problems: list[str] = []
        self.warnings: list[str] = []
        self.used_allow_missing = False
        self._paired_live = {ROOTS}
        self._unpaired: list[UnpairedPart] = []
        self._first: deque[tuple[int, int, str]] = deque()  # models go first, as in the walk
        self._normal = deque([(ROOTS, ROOTS, "")])

        while queue := self._first or self._normal:
            self._pair_parts(*queue.popleft())
        seen_stored, seen_live = set(self.pairs), set(self._paired_live)
        for part in self._unpaired:
            only_stored = _unseen_weights(self._stored, part.stored, seen_stored)
            only_live = _unseen_weights(self._live, part.live, seen_live)
            self._report(part, only_stored, only_live)

    def accept_if_allowed(self, path: str) -> bool:
        """Whether a difference at `path` is covered by `allow_missing`. If so, it becomes a warning."""
        if not is_under(path, self._request.allow_missing):
            return False
        self.used_allow_missing = True
        self.warnings.append(f"{path} does not match the checkpoint, and stays as setup made it.")
        return True

    def add_unmatched(self, path: str, how: str, description: str) -> None:
        if not self.accept_if_allowed(path):
            self.problems.append(f"{how}: {path} ({description}): {_EXPLANATIONS[how]}")

    # What the policies decide

    def _skips(self, path: str, parent: int, in_stored: bool, in_live: bool) -> bool:
        return self._request.skips(path)

    def _nodes_to_pair(self, stored: int, live: int) -> tuple[int, int]:
        return stored, live

    def _is_now_left_out(self, stored: Node, live: Node) -> bool:
        return False

    @abstractmethod
    def _kinds_match(self, stored: Handler, live: Handler, parent: int) -> bool: ...

    @abstractmethod
    def _dtypes_match(self, stored: Node, live: Node) -> bool: ...

    @abstractmethod
    def _report(self, part: UnpairedPart, only_stored: list[Node], only_live: list[Node]) -> None:
        """The lists have the arrays and actors under `part` that have no partner."""

    # Pairing

    def _pair_parts(self, stored: int, live: int, parent_path: str) -> None:
        stored_parts, live_parts = self._stored[stored]["parts"], self._live[live]["parts"]
        has_older_kind = self._stored[stored]["kind"] in handler_for_node(self._live[live]).older_kinds
        for label in stored_parts if has_older_kind else stored_parts | live_parts:
            path = join(parent_path, label)
            if self._skips(path, stored, label in stored_parts, label in live_parts):
                self.skipped.add((stored, label))
                continue
            stored_value, live_value = stored_parts.get(label, ABSENT), live_parts.get(label, ABSENT)
            if not self._pair_values(stored_value, live_value, path, stored):
                self._unpaired.append(UnpairedPart(path, stored, stored_value, live_value))

    def _pair_values(self, stored_value: Any, live_value: Any, path: str, parent: int) -> bool:
        if stored_value is ABSENT or live_value is ABSENT:
            return False
        stored, live = node_ref(stored_value), node_ref(live_value)
        if stored is None or live is None:
            return stored is None and live is None  # any two plain values match
        stored, live = self._nodes_to_pair(stored, live)
        if stored in self.pairs or live in self._paired_live:
            return self.pairs.get(stored) == live

        stored_node, live_node = self._stored[stored], self._live[live]
        if self._is_now_left_out(stored_node, live_node):
            self.pairs[stored] = live
            self._paired_live.add(live)
            self.now_left_out.add(stored)
            return True
        handler = handler_for_node(stored_node)
        live_handler = handler_for_node(live_node)
        has_older_kind = handler.kind in live_handler.older_kinds
        if not has_older_kind and not self._kinds_match(handler, live_handler, parent):
            same_class = _short_class_name(stored_node) == _short_class_name(live_node)
            if handler.needs_registration and same_class and not self.accept_if_allowed(path):
                self.problems.append(unregistered(stored_node))
            return False
        if not handler.can_pair(stored_node, live_node):
            return False
        both_in_models = "in_model" in stored_node and "in_model" in live_node
        if both_in_models and not handler_for_node(self._stored[parent]).is_model:
            return False  # two different weights that only share a position in an optimizer's list

        self.pairs[stored] = live
        self._paired_live.add(live)
        fits = self._fits(stored_node, live_node, handler)
        if not fits:
            how = "reshaped" if "shape" in stored_node else "replaced"
            self.mismatches[stored] = (
                f"{how}: {path} is {describe(stored_node)} in the checkpoint, {describe(live_node)} now"
            )
        if handler.is_model:
            self._first.append((stored, live, path))
        elif fits:
            self._normal.append((stored, live, path))
        return True

    def _fits(self, stored: Node, live: Node, handler: Handler) -> bool:
        if "shape" in stored:
            if stored["shape"] is None or live["shape"] is None:  # a lazy parameter takes any shape
                return True
            return stored["shape"] == live["shape"] and self._dtypes_match(stored, live)
        if handler.is_model or handler.stateless or handler.is_container:  # only their parts matter
            return True
        return _short_class_name(stored) == _short_class_name(live)

    # Reporting

    def _report_weights(self, part: UnpairedPart, only_stored: list[Node], only_live: list[Node]) -> None:
        if self.accept_if_allowed(part.path):
            return
        for node in only_stored:
            self.add_unmatched(node["path"], "unexpected", describe(node))
        for node in only_live:
            self.add_unmatched(node["path"], "missing", describe(node))

    def _report_root(self, part: UnpairedPart) -> None:
        """A top-level attribute must be on both sides, even if it holds no weights."""
        if part.stored is ABSENT:
            how, graph, value = "missing", self._live, part.live
        elif part.live is ABSENT:
            how, graph, value = "unexpected", self._stored, part.stored
        else:
            return
        number = node_ref(value)
        if number is None:
            self.add_unmatched(part.path, how, repr(values.decode(value)))
        elif not self._is_optional_root(handler_for_node(graph[number])):
            self.add_unmatched(part.path, how, describe(graph[number]))

    def _is_optional_root(self, handler: Handler) -> bool:
        return False


def _unseen_weights(graph: list[Node], value: Any, seen: set[Any]) -> list[Node]:
    """The arrays and actors under `value` that are not in `seen`. Adds what it visits to `seen`."""
    found = []
    queue = deque([value])
    while queue:
        number = node_ref(queue.popleft())
        if number is not None and number not in seen:
            seen.add(number)
            if handler_for_node(graph[number]).holds_weights:
                found.append(graph[number])
            else:
                queue.extend(graph[number]["parts"].values())
    return found


def _short_class_name(node: Node) -> str:
    # Without the module, which is `__main__` in a script and has its real name when that is imported.
    qualified_name = str(node.get("class", "")).rpartition(":")[2]
    return qualified_name.rpartition(".")[2]
