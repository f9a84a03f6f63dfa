"""Carry out a plan: restore in place what `setup` built, and make anew what training did."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from tune_resume.errors import StateMismatch, TuneResumeError
from tune_resume.state import rows, values
from tune_resume.state.format.document import GENERATORS, ROOTS, join, row_of, target
from tune_resume.state.kinds import kind_named
from tune_resume.state.kinds.base import ABSENT, Parts, undotted
from tune_resume.state.kinds.containers import KEY, Columns, Container
from tune_resume.state.merge import Live
from tune_resume.state.plan import Plan
from tune_resume.state.reader import Reader


class Builder:
    def __init__(self, plan: Plan, reader: Reader, owner: Any) -> None:
        self.plan, self.nodes, self.reader, self.owner = plan, plan.nodes, reader, owner
        self._made = {number: plan.live[number] for number in plan.kept}
        self._columns: dict[int, Columns] = {}
        self._rows: dict[int, Any] = {}

    def build(self, roots: dict[str, Any]) -> Any:
        """Returns the saved state of the global generators."""
        self.plan.live[ROOTS] = roots
        for number in self.plan.order:
            if not kind_named(self.nodes[number]["kind"]).immutable and "view" not in self.nodes[number]:
                self._guarded(self.object, number)
        self.reader.finish()
        # In a cycle a key may come after its dict, and cannot be hashed until it has its attributes.
        places = {number: place for place, number in enumerate(self.plan.order)}
        for number in sorted(places, key=lambda n: any(places.get(k, 0) > places[n] for k in self._keys(n))):
            self._guarded(self._complete, number)
        return self._made.get(GENERATORS)

    def _keys(self, number: int) -> list[int]:
        node = self.nodes[number]
        keys = (
            value for label, value in node["parts"].items() if node["kind"] == "set" or label.endswith(KEY)
        )
        return [key for key in map(target, keys) if key is not None]

    def object(self, number: int) -> Any:
        if number not in self._made:
            kind, live = kind_named(self.nodes[number]["kind"]), self.plan.live.get(number, ABSENT)
            if kind.immutable:
                self._made[number] = kind.make(live, number, self._parts(number), self)
            else:
                self._made[number] = kind.create(live, number, self)
        return self._made[number]

    def columns(self, number: int) -> Columns:
        node = self.nodes[number]
        if "columns" in node and number not in self._columns:
            read = partial(self.reader.read, number)
            unpacker = rows.Unpacker(self.plan.found, read, partial(self._item, number), self._row)
            self._rows.update(enumerate(unpacker.make_rows(node["columns"]), node["first_row"]))
            self._columns[number] = [unpacker.column(column) for column in node["columns"]]
        return self._columns.get(number, [])

    def _guarded(self, action: Callable[[int], Any], number: int) -> None:
        try:
            action(number)
        except (TuneResumeError, OSError, MemoryError):
            raise
        except Exception as error:  # an unpickling or a `__setstate__` may raise anything
            raise StateMismatch(
                f"{self.nodes[number]['path']} could not be restored ({type(error).__name__}: {error}). The "
                "checkpoint is intact; resume with the code and library versions that saved it."
            ) from error

    def _complete(self, number: int) -> None:
        node, obj = self.nodes[number], self.object(number)
        kind = kind_named(node["kind"])
        if obj is ABSENT or kind.immutable:
            return
        if isinstance(kind, Container) and "columns" in node:
            kind.put(obj, self.columns(number), undotted(self._parts(number), ":"))
        else:
            kind.fill(obj, self._parts(number), node)

    def _parts(self, number: int) -> Parts:
        plan, kind = self.plan, kind_named(self.nodes[number]["kind"])
        parts = {label: self._value(value) for label, value in plan.slots[number].items()}
        incomplete = any(value is ABSENT for value in parts.values())
        if (
            number in plan.live
            and "columns" not in self.nodes[number]
            and (incomplete or plan.request.not_saved)
        ):
            # What is left out keeps its live value.
            path, not_saved = plan.now_node(number)["path"], plan.request.not_saved
            if incomplete or any(name.startswith(path) for name in not_saved):
                for label, value in kind.parts(plan.live[number]).items():
                    if parts.get(label) is ABSENT or join(path, label) in not_saved:
                        parts[label] = value
        if number not in plan.live or (kind.is_container and number != ROOTS):
            return {label: None if value is ABSENT else value for label, value in parts.items()}
        return {label: value for label, value in parts.items() if value is not ABSENT}

    def _value(self, value: Any) -> Any:
        if not isinstance(value, Live):
            if (number := target(value)) is not None:
                return self.object(number)
            return values.decode(value) if (row := row_of(value)) is None else self._row(row)
        if (number := target(value.value)) is not None:
            return ABSENT if self.plan.now.objects[number] is None else self.plan.now.objects[number]
        return values.decode(value.value) if row_of(value.value) is None else ABSENT

    def _item(self, number: int, label: str) -> Any:
        value = self._value(self.nodes[number]["parts"][label])
        return None if value is ABSENT else value

    def _row(self, row: int) -> Any:
        if row not in self._rows:
            self.plan.find_row_classes(holder := self.plan.holder(row))
            self.columns(holder)
        return self._rows[row]
