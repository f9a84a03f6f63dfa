"""Match a dataset's saved attributes with the objects that `setup` put there, which others may hold too."""

from collections.abc import Mapping
from typing import Any, Protocol

from tune_resume.state.arrays.safetensors import fingerprint
from tune_resume.state.format.document import Node
from tune_resume.state.handlers.dataset_inputs import Input
from tune_resume.state.registry import handler_for_node
from tune_resume.state.restore.policy import Policy
from tune_resume.state.save.walk import Walk


class DraftPlan(Protocol):
    policy: Policy
    current: Walk
    nodes: list[Node]
    live: dict[int, Any]
    live_rows: dict[int, Any]
    warnings: list[str]


class InputMatches:
    """Adds to the plan's live objects and rows, from what `save/inputs.py` recorded."""

    def __init__(self, plan: DraftPlan) -> None:
        self.keeps_live: dict[int, bool] = {}  # for each matched node, whether it needs no restoring
        self.changed: set[int] = set()  # those that training wrote to
        self.warn_if_replaced: set[int] = set()
        self._taken: set[int] = set()  # ids of the live objects that have a node or a row
        self._places: list[tuple[Input, int, int]] = []  # an attribute, an index in it, and that one's node
        for number, dataset in list(plan.live.items()):
            node = plan.nodes[number]
            if plan.policy.is_partial or "input_origins" not in node:
                continue
            digests = plan.policy.saved_setup[node["origin"]].get("inputs", {})
            for name, attribute in plan.current.memo.get(id(dataset), {}).items():
                path = f"{node['path']}.{name}"
                if name in node["input_origins"] and not plan.policy.request.skips(path):
                    same_data = digests.get(name) == attribute.digest
                    self._match(plan, path, attribute, node["input_origins"][name], same_data)

    def _match(
        self, plan: DraftPlan, path: str, attribute: Input, origins: dict[str, Any], same_data: bool
    ) -> None:
        objects, same_layout = attribute.numbered(), origins["layout"] == attribute.layout
        if not same_layout:  # only the attribute's own value can be told
            objects, same_data = objects[:1], False
        taken = self._taken
        taken.update(map(id, plan.live.values()))
        is_lost = False
        for number, index, class_name, was_written_to, content in origins["nodes"]:
            node, live = plan.nodes[number], objects[index] if index < len(objects) else None
            handler = handler_for_node(node)
            is_code = live is not None and plan.current.handler_for(live).is_code
            if type(live).__name__ != class_name:
                is_lost |= was_written_to or handler.is_plain_object or handler.is_model
                continue
            if number in self.keeps_live:  # another attribute holds it too
                self._places.append((attribute, index, number))
                continue
            if number in plan.live or id(live) in taken:
                continue
            library = handler.array_library
            is_equal = bool(library and content and fingerprint(live, library).hash == content)
            if library and not (was_written_to or same_data or is_equal):
                continue  # other data than before, which may be shared or read-only
            if is_equal:
                node["hashes"] = [content]
            plan.live[number] = live
            taken.add(id(live))
            self._places.append((attribute, index, number))
            is_same_code = is_code and same_data and not was_written_to
            self.keeps_live[number] = is_same_code or (is_equal and not node["parts"])
            if was_written_to and is_code:
                is_lost = True  # a pickle of it has variables of its own
            elif was_written_to:
                self.changed.add(number)
            if not is_code and (was_written_to or (handler.is_pickle and same_data)):
                self.warn_if_replaced.add(number)
        for row, first, count in origins["rows"] if same_data else ():
            for offset, live in enumerate(objects[first : first + count]):
                if live is not None and id(live) not in taken:
                    plan.live_rows.setdefault(row + offset, live)
                    taken.add(id(live))
        if is_lost:
            plan.warnings.append(
                f"A part of {path} cannot be restored in place, so it was replaced. A change made through "
                f"another variable no longer reaches the dataset. Change it only through {path}."
            )

    def follow_replacements(self, restored: Mapping[int, Any]) -> None:
        """What a restore made in place of an object now counts as what `setup` built."""
        for attribute, index, number in self._places:
            if attribute.is_saved and number in restored and attribute.objects[index] is not restored[number]:
                old, new = attribute.objects[index], restored[number]
                attribute.objects = [new if obj is old else obj for obj in attribute.objects]
