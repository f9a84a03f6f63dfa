"""Work out a restore, and all that is wrong with it, before anything is touched."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

from tune_resume.state import names, rows
from tune_resume.state.format.document import GENERATORS, ROOTS, StateFiles, join, row_of, target
from tune_resume.state.kinds import kind_named
from tune_resume.state.kinds.base import ABSENT, class_name
from tune_resume.state.merge import Live, Merge
from tune_resume.state.pairing import Pairing
from tune_resume.state.request import Request
from tune_resume.state.walk import Walk


class Plan:
    """Nodes go by their numbers in the saved graph. `now` is the walk of the objects to restore into."""

    def __init__(self, files: StateFiles, now: Walk, request: Request) -> None:
        self.nodes, self.now, self.request, self.then = files.nodes, now, request, files.setup
        self.pairing = Pairing(files.nodes if request.filling else files.setup, now.nodes, request)
        self.merge = Merge(files.nodes, files.setup, now.nodes, self.pairing, request)
        self.problems, self.notes = self.pairing.problems, self.pairing.notes
        self.found = names.safe_to_build(now.nodes, now.objects, now.packer.classes)
        self.live: dict[int, Any] = {}  # restored in place
        self.kept: set[int] = set()  # left just as they are
        self.slots: dict[int, dict[str, Any]] = {}
        for number in range(len(self.nodes)):
            if (partner := self.merge.partner(number)) is not None and now.objects[partner] is not None:
                self.live[number] = now.objects[partner]
        self._packed = sorted(
            (node["first_row"], n) for n, node in enumerate(self.nodes) if "columns" in node
        )
        self.order = list(self._parts_first([ROOTS] if request.filling else [GENERATORS, ROOTS]))
        # A Keras optimizer is built from its model's variables.
        for number in sorted(self.order, key=lambda n: (self.nodes[n]["kind"] == "keras_optimizer", n)):
            kind_named(self.nodes[number]["kind"]).prepare(number, self)
            self.find_row_classes(number)
        if not request.filling:
            self._check_replaced()

    def _parts_first(self, starts: list[int]) -> Iterator[int]:
        seen: set[int] = set()
        stack = [(start, False) for start in starts]
        while stack:
            number, expanded = stack.pop()
            if expanded:
                yield number
            elif number not in seen:
                seen.add(number)
                if not self._stays(number):
                    stack.append((number, True))
                else:
                    self.kept.add(number)
                if number not in self.kept or self.nodes[number]["kind"] == "pickle":
                    stack += [(inner, False) for inner in self._needs(number) if inner is not None]

    def _needs(self, number: int) -> Iterator[int | None]:
        node, slots = self.nodes[number], self.merge.slots(number)
        if not self.request.filling:
            slots = {
                label: v for label, v in slots.items() if not self.request.skips(join(node["path"], label))
            }
        self.slots[number] = slots
        for value in slots.values():
            if isinstance(value, Live):
                yield value.filled_from
            else:
                yield target(value) if (row := row_of(value)) is None else self.holder(row)
        if "view" in node:
            yield node["view"]["of"]

    def _stays(self, number: int) -> bool:
        if number not in self.live:
            return False
        node, now, untouched = self.nodes[number], self.now_node(number), self.merge.is_untouched(number)
        misfit = self.pairing.misfits.get(self.merge.anchor(number))
        if self.request.filling:
            if untouched and node["kind"] == "pickle":
                return True
        elif self.request.adapting and self.then[node["origin"]].get("hashes") != now.get("hashes"):
            is_weight = "in_model" in node and node.get("class", "").endswith("Parameter")
            if untouched and not is_weight:
                self.notes.append(f"{node['path']} follows the new config, since training never changed it.")
                return True
            if "shape" in node and not is_weight and not misfit:
                self.notes.append(
                    f"The new config changes how {node['path']} starts, but training has changed it since, "
                    "so it keeps the checkpoint's value."
                )
        if misfit and not self.pairing.allows(now["path"]):
            self.problems.append(misfit)
        return bool(misfit)

    def _check_replaced(self) -> None:
        """Training has put others in their place, and those were made to fit the old code."""
        restored = {self.merge.anchor(number) for number in self.live}
        for anchor, misfit in self.pairing.misfits.items():
            if (
                anchor is not None
                and anchor not in restored
                and not self.pairing.allows(self.then[anchor]["path"])
            ):
                self.problems.append(misfit)

    def now_node(self, number: int) -> dict[str, Any]:
        """The live object's node; or the saved one, if it has no partner."""
        partner = self.merge.partner(number)
        return self.nodes[number] if partner is None else self.now.nodes[partner]

    def holder(self, row: int) -> int:
        return self._packed[bisect_right(self._packed, (row, len(self.nodes))) - 1][1]

    def needs_trust(self, number: int, why: str) -> None:
        if not self.request.trusted:
            self.problems.append(
                f"untrusted: {self.nodes[number]['path']} {why}, so it needs allow_pickle=True"
            )

    def find(self, number: int, name: str) -> None:
        if name in self.found:
            return
        if not self.request.trusted:
            self.needs_trust(number, f"names {name}, which the given objects do not use")
        elif (found := names.find(name)) is ABSENT:
            self.problems.append(
                f"unknown: {self.nodes[number]['path']} needs {name}, which the code no longer has"
            )
        else:
            self.found[name] = found

    def find_row_classes(self, number: int) -> None:
        for name in rows.classes_in(self.nodes[number].get("columns", [])):
            self.find(number, name)

    def keeps_class(self, number: int) -> bool:
        """Whether the node has a live object, whose class training did not change."""
        node = self.nodes[number]
        if (
            number not in self.live
            or node["kind"] != "module"
            or "origin" not in node
            or self.request.filling
        ):
            return number in self.live
        then = self.then[node["origin"]]["class"]
        return bool(then == node["class"] or class_name(type(self.live[number])) != then)

    def class_of(self, number: int) -> Any:
        if self.keeps_class(number):
            return type(self.live[number])
        return self.found[self.nodes[number]["class"]]

    def left_its_base(self, number: int) -> bool:
        """Whether the live array shares memory that the saved one no longer did."""
        return (
            not self.request.filling and "view" in self.now_node(number) and "view" not in self.nodes[number]
        )

    def left_its_device(self, number: int) -> bool:
        node = self.nodes[number]
        moved = "origin" in node and self.then[node["origin"]]["device"] != node["device"]
        return moved and not self.request.filling
