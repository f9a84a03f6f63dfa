"""Walk live objects into a flat list of nodes. There is no recursion, so depth has no limit."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from tune_resume.state import names, values
from tune_resume.state.arrays.base import Array
from tune_resume.state.arrays.torch_devices import wait_for_devices
from tune_resume.state.format.document import RNG_STATE, ROOTS, Node, join
from tune_resume.state.gradients import Leftovers
from tune_resume.state.handlers.base import CannotSave, Handler, Parts
from tune_resume.state.handlers.containers import ContainerHandler
from tune_resume.state.handlers.objects import STATE_DICT
from tune_resume.state.handlers.process import LEFT_OUT, NAMED, OWNER
from tune_resume.state.registry import handler_for_node, handler_for_type, library_of
from tune_resume.state.remote import Remote
from tune_resume.state.save.columns import MIN_LENGTH, ColumnPacker, should_pack
from tune_resume.state.save.inputs import mark_inputs
from tune_resume.state.save.overrides import Overrides
from tune_resume.state.save.views import mark_views


class Walk:
    """The graph of the objects that can be reached from `roots` (node 0) and `rng_state` (node 1).

    `setup` is the walk that was made right after the user's `setup`; it is None for that walk itself.
    Handlers see a walk only as a `SaveContext`.
    """

    def __init__(
        self,
        roots: dict[str, Any],
        rng_state: dict[str, Any],
        setup: Walk | None = None,
        not_saved: Collection[str] = (),
        remote: Remote | None = None,
        owner: Any = None,
        overrides: Overrides | None = None,
    ) -> None:
        self.nodes: list[Node] = []
        self.objects: list[Any] = []  # in the order of `nodes`
        self.arrays: dict[int, list[Array]] = {}  # by node number
        self.numbers: dict[int, int] = {}  # node numbers, by object id
        self.refusals: dict[str, str] = {}  # why an object cannot be saved, by path
        self.left_out: set[str] = set()  # the names in `not_saved` that were met
        self.at_setup = setup is None
        self.memo: dict[int, Any] = setup.memo if setup else {}
        self.leftovers = Leftovers()
        self.kept_out_of_pickles: set[int] = set()
        self._setup_rows: dict[int, int] = setup.packer.rows if setup else {}
        self._setup_nodes: list[Node] = setup.nodes if setup else []
        self._overrides = overrides or Overrides()
        self.packer: ColumnPacker = ColumnPacker(self, self._setup_rows)
        self._setup_numbers: dict[int, int] = setup.numbers if setup else {}
        self._not_saved, self._remote = not_saved, remote
        self._skipped_paths = {*not_saved, *self._overrides.skipped_paths}
        self._storage_ids: set[int | None] | None = None
        self._handler_by_id: dict[int, Handler] = dict.fromkeys(names.singletons(), NAMED)
        if owner is not None:
            self._handler_by_id[id(owner)] = OWNER
        # Models go first, so that a weight is named after its model and not after an optimizer.
        # Long containers and pickles go last, when it is known which of their contents are held elsewhere.
        self._first: deque[tuple[int, Handler]] = deque()
        self._normal: deque[tuple[int, Handler]] = deque()
        self._long: deque[tuple[int, Handler]] = deque()
        # Pickles follow the containers, to refer to their items. Format 1 walked `setup` in another order.
        self._last: deque[tuple[int, Handler]] = self._long if self.at_setup else deque()
        self._packed_though_short: set[int] = set()  # node numbers

        wait_for_devices()  # training's work, which may be on another stream
        self._encode(roots, "")
        self._encode(rng_state, "<generators>")
        if setup:
            self.nodes[ROOTS]["origin"] = ROOTS
        self._expand_all()
        for node, gradient in self.leftovers.needed() if setup else ():
            if (path := join(node["path"], ".grad")) not in self._skipped_paths:
                node["parts"][".grad"] = self._encode(gradient, path)
        self._expand_all()
        self.leftovers = Leftovers()  # the walk after `setup` is kept, and must not keep an optimizer alive
        self.packer.release()
        mark_views(self.nodes, self.arrays)
        mark_inputs(self)
        wait_for_devices()  # copies that the handlers made, which other threads will read

    def _expand_all(self) -> None:
        while queue := self._first or self._normal or self._long or self._last:
            self._expand(*queue.popleft())

    def _encode(self, obj: Any, path: str, in_model: bool = False) -> Any:
        """What stands for `obj` in its parent's node: a plain value, `[node number]` or `{"row": n}`."""
        if (number := self.numbers.get(id(obj))) is not None:
            return [number]
        if (plain := values.encode(obj)) is not values.NOT_PLAIN:
            return plain
        if id(obj) in self.packer.rows:
            return {"row": self.packer.rows[id(obj)]}
        return [self._add_node(obj, path, in_model)]

    def _add_node(self, obj: Any, path: str, in_model: bool) -> int:
        number = self.numbers[id(obj)] = len(self.nodes)
        node: Node = {"path": path}
        if id(obj) in self._setup_numbers:
            node["origin"] = self._setup_numbers[id(obj)]
        elif id(obj) in self._setup_rows:
            node["origin_row"] = self._setup_rows[id(obj)]
        self.nodes.append(node)
        self.objects.append(obj)

        handler = self._handler_by_id.get(id(obj))
        if handler is None:
            try:
                handler = self._choose_handler(obj, self.at_setup or "origin" in node)
            except CannotSave as refusal:
                self.refusals[path] = str(refusal)
                handler = LEFT_OUT
        node["kind"] = handler.kind
        if handler.stores_class:
            node["class"] = names.class_name(type(obj))
        if in_model and handler.array_library:
            node["in_model"] = True

        is_long = isinstance(handler, ContainerHandler) and handler.length(obj) >= MIN_LENGTH
        if handler.is_model:
            self._first.append((number, handler))
        elif handler.is_pickle:
            self._last.append((number, handler))
        elif is_long and number > RNG_STATE:
            self._long.append((number, handler))
        elif self.packer.holds_many_in_sequences(obj) and not self._skips_an_item_of(path):
            self._packed_though_short.add(number)
            self._long.append((number, handler))
        else:
            self._normal.append((number, handler))
        return number

    def _skips_an_item_of(self, path: str) -> bool:
        return any(skipped.startswith(f"{path}[") for skipped in self._skipped_paths)

    def _choose_handler(self, obj: Any, from_setup: bool) -> Handler:
        handler, overrides = handler_for_type(type(obj)), self._overrides
        if overrides.by_class and handler.stores_class and not handler.stateless:
            stored = overrides.by_class.get(names.class_name(type(obj)))
            if stored is not None:
                with suppress(CannotSave):
                    if stored.kind in (refined := handler.refine(obj, from_setup, self)).older_kinds:
                        return refined
                return stored
        if id(obj) in overrides.use_state_dict:
            return STATE_DICT
        return handler.refine(obj, from_setup, self)

    def _expand(self, number: int, handler: Handler) -> None:
        node, obj = self.nodes[number], self.objects[number]
        path = node["path"]
        parts: Parts
        try:
            if isinstance(handler, ContainerHandler) and (
                number in self._packed_though_short or (number > RNG_STATE and should_pack(obj, handler))
            ):
                self._storage_ids = None  # more arrays may have been found since the last container
                parts, arrays = self.packer.pack(obj, node, handler)
            else:
                parts, arrays = handler.describe(obj, node, self)
        except CannotSave as refusal:
            self.refusals[path] = str(refusal)
            node["kind"] = LEFT_OUT.kind
            parts, arrays = {}, []
        if arrays:
            self.arrays[number] = arrays
        encoded = node["parts"] = {}
        for label, part in parts.items():
            part_path = join(path, label)
            if part_path not in self._skipped_paths:
                encoded[label] = self._encode(part, part_path, handler.is_model)
            else:
                self.left_out.add(part_path)

    def paths(self) -> Iterator[str]:
        for node in self.nodes:
            yield from (join(node["path"], label) for label in node["parts"])

    # The methods of `SaveContext`

    def handler_for(self, obj: Any) -> Handler:
        return handler_for_type(type(obj))

    def is_from_setup(self, obj: Any) -> bool:
        return id(obj) in self._setup_numbers

    def setup_handler(self, obj: Any) -> Handler | None:
        number = self._setup_numbers.get(id(obj))
        handler = None if number is None else handler_for_node(self._setup_nodes[number])
        return None if handler is LEFT_OUT else handler

    def is_known(self, obj: Any) -> bool:
        key = id(obj)
        return key in self.numbers or key in self._setup_numbers or key in self._handler_by_id

    def is_in_column(self, obj: Any) -> bool:
        return id(obj) in self.packer.rows

    def shares_storage(self, array: Array) -> bool:
        if self._storage_ids is None:
            saved = [arrays[0] for arrays in self.arrays.values()]
            self._storage_ids = {library_of(other).storage_id(other) for other in saved} - {None}
        return library_of(array).storage_id(array) in self._storage_ids

    def is_saved(self, node: Node, label: str) -> bool:
        if self._not_saved and (path := join(node["path"], label)) in self._not_saved:
            self.left_out.add(path)
            return False
        return True

    def owns_actor(self, handle: Any) -> bool:
        return self._remote is not None and self._remote.owns(handle)
