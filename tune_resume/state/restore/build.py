"""Apply a plan: restore in place what `setup` built, and create again what training added."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tune_resume.errors import StateMismatch, TuneResumeError
from tune_resume.state import values
from tune_resume.state.arrays.torch_devices import wait_for_devices
from tune_resume.state.format.document import KEY_SUFFIX, RNG_STATE, ROOTS, join, node_ref, row_ref
from tune_resume.state.handlers.base import Columns, Parts, RestoreMode, from_parts
from tune_resume.state.handlers.containers import ContainerHandler
from tune_resume.state.handlers.in_place import move_state
from tune_resume.state.names import ABSENT
from tune_resume.state.registry import handler_for_node
from tune_resume.state.restore.columns import ColumnUnpacker
from tune_resume.state.restore.devices import Devices
from tune_resume.state.restore.plan import Plan
from tune_resume.state.restore.policy import LiveValue
from tune_resume.state.restore.reader import Reader
from tune_resume.state.restore.replaced import Replacement
from tune_resume.state.rng import move_cuda_generators

_JSON_SCALARS = (bool, int, float, str, type(None))


class Builder:
    def __init__(self, plan: Plan, reader: Reader, owner: Any) -> None:
        self.plan, self.reader, self.owner = plan, reader, owner
        self.devices = Devices(plan)
        self._nodes = plan.nodes
        self._objects = {number: plan.live[number] for number in plan.kept}
        self._columns: dict[int, Columns] = {}
        self._rows: dict[int, Any] = {}

    def build(self, roots: dict[str, Any]) -> Any:
        """Returns the saved state of the global random generators, or None if the plan leaves them alone."""
        self.plan.live[ROOTS] = roots
        wait_for_devices()  # or work that `setup` left on another stream could land on the restored values
        for number in self.plan.order:
            node = self._nodes[number]
            if not handler_for_node(node).built_from_parts and "view" not in node:
                self._naming_errors(self.object, number)
        self.reader.finish()
        for number in self._fill_order():
            self._naming_errors(self._fill, number)
        self.plan.inputs.follow_replacements(self._objects)
        wait_for_devices()  # training may go on in another stream
        if rng_state := self._objects.get(RNG_STATE):
            move_cuda_generators(rng_state, self.devices.moves)
        return rng_state

    def replacements(self) -> list[Replacement]:
        """The live objects that training had changed, and that a new object has taken the place of."""
        return [
            Replacement(self._nodes[number]["path"], [live], self._objects[number])
            for number, live in self.plan.live.items()
            if self._objects.get(number, live) is not live and self._may_have_changed(number)
        ]

    def _may_have_changed(self, number: int) -> bool:
        if number in self.plan.inputs.keeps_live:
            return number in self.plan.inputs.warn_if_replaced
        return handler_for_node(self._nodes[number]).is_pickle and "hashes" not in self._nodes[number]

    def _fill_order(self) -> list[int]:
        """In a cycle, a key may come after its dict or set. It cannot be hashed before it is filled."""
        position = {number: index for index, number in enumerate(self.plan.order)}
        ready, waiting_for_keys = [], []
        for number in self.plan.order:
            keys = self._hashed_parts(number)
            if keys and any(position.get(key, 0) > position[number] for key in keys):
                waiting_for_keys.append(number)
            else:
                ready.append(number)
        return ready + waiting_for_keys

    def _hashed_parts(self, number: int) -> list[int]:
        node = self._nodes[number]
        handler = handler_for_node(node)
        if handler.array_library:
            return []
        hashes_items = handler.hashes_items
        hashed = [
            value for label, value in node["parts"].items() if hashes_items or label.endswith(KEY_SUFFIX)
        ]
        return [key for key in map(node_ref, hashed) if key is not None]

    def _naming_errors(self, action: Callable[[int], Any], number: int) -> None:
        try:
            action(number)
        except (TuneResumeError, OSError, MemoryError):
            raise
        except Exception as error:  # unpickling or a `__setstate__` may raise anything
            raise StateMismatch(
                f"{self._nodes[number]['path']} could not be restored ({type(error).__name__}: {error}). The "
                "checkpoint is intact; resume with the code and library versions that saved it."
            ) from error

    def object(self, number: int) -> Any:
        """The node's object, which is created on first use and may not be filled yet."""
        if number not in self._objects:
            handler, context = handler_for_node(self._nodes[number]), NodeBuild(self, number)
            if handler.built_from_parts:
                made = [handler.construct(self._parts(number), context)]
                is_movable = handler.is_pickle and number in self.plan.inputs.changed
                is_moved = is_movable and move_state(made, context.live)
                self._objects[number] = context.live if is_moved else made[0]
            else:
                self._objects[number] = handler.create(context)
        return self._objects[number]

    def columns(self, number: int) -> Columns:
        node = self._nodes[number]
        if "columns" in node and number not in self._columns:
            read, part = partial(self.reader.read, number), partial(self._container_item, number)
            choose_device = self.devices.choice_for(number)
            unpacker = ColumnUnpacker(self.plan.resolved, read, part, self._row, choose_device)
            rows = unpacker.create_rows(node["columns"], node["first_row"], self.plan.live_rows)
            self._rows.update(enumerate(rows, node["first_row"]))
            self._columns[number] = [unpacker.items(column) for column in node["columns"]]
        return self._columns.get(number, [])

    def _fill(self, number: int) -> None:
        node, obj = self._nodes[number], self.object(number)
        handler = handler_for_node(node)
        if obj is ABSENT or handler.built_from_parts:
            return
        if isinstance(handler, ContainerHandler) and "columns" in node:
            handler.set_items(obj, self.columns(number), from_parts(self._parts(number), ":"))
        else:
            handler.fill(obj, self._parts(number), node)

    def _parts(self, number: int) -> Parts:
        """The node's parts as objects. `ABSENT` stands for one that was left out, such as an open file."""
        node, is_live = self._nodes[number], number in self.plan.live
        parts = {label: self._decode(value) for label, value in self.plan.parts[number].items()}
        if is_live and "columns" not in node:
            self._add_live_values_for_unsaved(number, parts)
        if not is_live or (handler_for_node(node).is_container and number != ROOTS):
            return {label: None if value is ABSENT else value for label, value in parts.items()}
        return {label: value for label, value in parts.items() if value is not ABSENT}

    def _add_live_values_for_unsaved(self, number: int, parts: Parts) -> None:
        policy = self.plan.policy
        has_left_out = any(value is ABSENT for value in parts.values())
        not_saved = policy.request.not_saved
        if not has_left_out and not not_saved:
            return
        path = policy.current_node(number)["path"]
        if has_left_out or any(name.startswith(path) for name in not_saved):
            for label, value in handler_for_node(self._nodes[number]).parts(self.plan.live[number]).items():
                if parts.get(label) is ABSENT or join(path, label) in not_saved:
                    parts[label] = value

    def _decode(self, value: Any) -> Any:
        if isinstance(value, _JSON_SCALARS):
            return value
        if isinstance(value, LiveValue):
            return self._decode_live(value.value)
        if (number := node_ref(value)) is not None:
            return self.object(number)
        if (row := row_ref(value)) is not None:
            return self._row(row)
        return values.decode(value)

    def _decode_live(self, value: Any) -> Any:
        if (number := node_ref(value)) is not None:
            obj = self.plan.current.objects[number]
            return ABSENT if obj is None else obj  # None if the baseline has released it
        return values.decode(value) if row_ref(value) is None else ABSENT

    def _container_item(self, number: int, label: str) -> Any:
        item = self._decode(self._nodes[number]["parts"][label])
        return None if item is ABSENT else item

    def _row(self, row: int) -> Any:
        if row not in self._rows:
            container = self.plan.container_of(row)
            self.plan.prepare_columns(container)
            self.columns(container)
        return self._rows[row]


class NodeBuild:
    """The `BuildContext` that a handler gets."""

    def __init__(self, builder: Builder, number: int) -> None:
        plan = builder.plan
        self._builder, self._plan, self._number = builder, plan, number
        self.node = plan.nodes[number]
        self.live = plan.live.get(number, ABSENT)
        self.mode: RestoreMode = plan.policy
        self.owner = builder.owner
        self.memo = plan.current.memo

    def keeps_class(self) -> bool:
        return self._plan.keeps_class(self._number)

    def saved_class(self) -> Any:
        return type(self.live) if self.keeps_class() else self.resolved(self.node["class"])

    def resolved(self, name: str) -> Any:
        return self._plan.resolved[name]

    def read(self, into: np.ndarray | None = None) -> np.ndarray:
        return self._builder.reader.read(self._number, 0, into)

    def read_later(self, into: np.ndarray) -> None:
        self._builder.reader.read_later(self._number, into)

    def read_array(self, index: int, into: np.ndarray) -> None:
        self._builder.reader.read(self._number, index, into)

    def live_object(self, number: int) -> Any:
        return self._plan.live.get(number, ABSENT)

    def view_base(self) -> Any:
        return self._builder.object(self.node["view"]["of"])

    def columns(self) -> Columns:
        return self._builder.columns(self._number)

    def stopped_being_view(self) -> bool:
        return self._plan.policy.stopped_being_view(self._number)

    def device_for(self, saved_device: str) -> str:
        return self._builder.devices.choice_for(self._number)(saved_device)

    def changed_device(self) -> bool:
        return self._plan.policy.changed_device(self._number)
