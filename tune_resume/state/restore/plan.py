"""Work out a restore, and everything that is wrong with it, before any object is changed."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

from tune_resume.state import names
from tune_resume.state.format.document import Node, node_ref, row_ref
from tune_resume.state.handlers.base import RestoreMode
from tune_resume.state.names import ABSENT, class_name
from tune_resume.state.registry import REGISTRY, handler_for_node
from tune_resume.state.restore.columns import all_columns
from tune_resume.state.restore.inputs import InputMatches
from tune_resume.state.restore.policy import EncodedParts, LiveValue, Policy
from tune_resume.state.save.walk import Walk


class Plan:
    """A node's number is the one in the saved graph. `current` is the walk of the objects to restore into."""

    def __init__(self, policy: Policy, current: Walk) -> None:
        self.policy, self.current, self.nodes = policy, current, policy.saved
        self.problems, self.warnings = policy.pairing.problems, policy.pairing.warnings
        self.resolved = _safe_names(current)  # the classes and functions that nodes name
        self.live: dict[int, Any] = {}  # the objects that are restored in place
        self.kept: set[int] = set()  # those of them that stay exactly as they are
        self.parts: dict[int, EncodedParts] = {}  # what the policy chose for each node
        for number in range(len(self.nodes)):
            partner = policy.partner(number)
            if partner is not None and current.objects[partner] is not None:
                self.live[number] = current.objects[partner]
        self.live_rows: dict[int, Any] = {}  # the items of long containers that are restored in place
        self.inputs = InputMatches(self)
        self._first_rows = sorted(
            (node["first_row"], number) for number, node in enumerate(self.nodes) if "columns" in node
        )
        self.order = list(self._dependencies_first())  # the nodes to restore
        self._find_live_rows()

        handlers = {number: handler_for_node(self.nodes[number]) for number in self.order}
        for number in sorted(self.order, key=lambda number: (handlers[number].restore_order, number)):
            handlers[number].prepare(NodePlan(self, number))
            if "columns" in self.nodes[number]:
                self.prepare_columns(number)
        self.problems += policy.final_problems(list(self.live))

    def _find_live_rows(self) -> None:
        paired, objects = self.policy.paired_rows(), self.current.packer.row_objects
        for number in self.order if paired else ():
            node = self.nodes[number]
            for row, origin, count in node.get("origin_rows", ()):
                offsets = [offset for offset in range(count) if origin + offset in paired]
                self.live_rows.update((row + offset, objects[paired[origin + offset]]) for offset in offsets)
            if node.get("origin_row") in paired and objects[paired[node["origin_row"]]] is not None:
                self.live[number] = objects[paired[node["origin_row"]]]

    def _dependencies_first(self) -> Iterator[int]:
        """A depth-first search with no recursion."""
        seen: set[int] = set()
        stack = [(number, False) for number in self.policy.start_nodes]
        while stack:
            number, dependencies_done = stack.pop()
            if dependencies_done:
                yield number
            elif number not in seen:
                seen.add(number)
                if self._keeps_live_object(number):
                    self.kept.add(number)
                    if not handler_for_node(self.nodes[number]).is_pickle:
                        continue  # only what a kept pickle refers to is still restored
                else:
                    stack.append((number, True))
                self.parts[number] = self.policy.choose_parts(number)
                stack += [(needed, False) for needed in self._dependencies(number) if needed is not None]

    def _dependencies(self, number: int) -> Iterator[int | None]:
        for value in self.parts[number].values():
            if isinstance(value, LiveValue):
                yield value.filled_from
            elif (row := row_ref(value)) is not None:
                yield self.container_of(row)
            else:
                yield node_ref(value)
        if "view" in self.nodes[number]:
            yield self.nodes[number]["view"]["of"]

    def _keeps_live_object(self, number: int) -> bool:
        if number not in self.live:
            return False
        if number in self.inputs.keeps_live:
            return self.inputs.keeps_live[number]
        if self.policy.keeps_live_object(number):
            return True
        mismatch = self.policy.mismatch(number)
        if mismatch is None:
            return False
        if not self.policy.pairing.accept_if_allowed(self.policy.current_node(number)["path"]):
            self.problems.append(mismatch)
        return True

    def container_of(self, row: int) -> int:
        """The node of the long container that stores this row."""
        index = bisect_right(self._first_rows, row, key=lambda entry: entry[0]) - 1
        return self._first_rows[index][1]

    def prepare_columns(self, number: int) -> None:
        for column in all_columns(self.nodes[number]["columns"]):
            if "kind" in column:
                handler_for_node(column)  # raises if the kind is unknown
            if "class" in column:
                NodePlan(self, number).require_name(column["class"])

    def keeps_class(self, number: int) -> bool:
        return number in self.live and not self.policy.changed_class(number, self.live[number])


class NodePlan:
    """The `PrepareContext` that a handler gets."""

    def __init__(self, plan: Plan, number: int) -> None:
        self._plan, self._number = plan, number
        self.node = plan.nodes[number]
        self.mode: RestoreMode = plan.policy

    @property
    def live(self) -> Any:
        return self._plan.live.get(self._number, ABSENT)

    def keeps_class(self) -> bool:
        return self._plan.keeps_class(self._number)

    def other(self, number: int) -> NodePlan:
        return NodePlan(self._plan, number)

    def restore_into(self, obj: Any) -> None:
        self._plan.live.setdefault(self._number, obj)

    def setup_nodes(self) -> tuple[Node, Node]:
        policy = self._plan.policy
        return policy.saved_setup[self.node["origin"]], policy.current_node(self._number)

    def require_name(self, name: str) -> Any:
        if name in self._plan.resolved:
            return self._plan.resolved[name]
        if not self.require_trust(f"names {name}, which the given objects do not use"):
            return ABSENT
        found = names.find(name)
        if found is ABSENT:
            self.add_problem(f"unknown: {self.node['path']} needs {name}, which the code no longer has")
        else:
            self._plan.resolved[name] = found
        return found

    def require_trust(self, reason: str) -> bool:
        trusted = self._plan.policy.request.trusted
        if not trusted:
            self.add_problem(f"untrusted: {self.node['path']} {reason}, so it needs allow_pickle=True")
        return trusted

    def add_problem(self, text: str) -> None:
        self._plan.problems.append(text)

    def add_unmatched(self, path: str, how: str, description: str) -> None:
        self._plan.policy.pairing.add_unmatched(path, how, description)

    def add_warning(self, text: str) -> None:
        if text not in self._plan.warnings:
            self._plan.warnings.append(text)


def _safe_names(current: Walk) -> dict[str, Any]:
    """What an untrusted checkpoint may name: plain data, standard layers, and what the live objects use."""
    classes = list(current.packer.classes)
    for handler in REGISTRY.handlers():
        classes += handler.safe_classes()
    found = {class_name(cls): cls for cls in classes}
    for node, obj in zip(current.nodes, current.objects, strict=True):
        if obj is not None and (safe := handler_for_node(node).safe_name(obj, node)):
            name, value = safe
            found[name] = value
    return found
