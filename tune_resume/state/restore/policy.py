"""What resuming and `load` have in common: choosing, part by part, the saved value or the live one.

Three graphs are compared:

- saved setup: what `setup` built in the process that saved the checkpoint;
- saved: what training had made of that by the time of the save;
- current: the live objects to restore into.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tune_resume.state.format.document import KEY_SUFFIX, Node, StateFiles, node_ref
from tune_resume.state.handlers.base import Handler
from tune_resume.state.names import ABSENT
from tune_resume.state.registry import handler_for_node
from tune_resume.state.restore.pairing import Pairing
from tune_resume.state.restore.request import Request
from tune_resume.state.save.walk import Walk

EncodedParts = dict[str, Any]  # as in a node's "parts"
NewWalk = Callable[[dict[str, Handler]], Walk]  # takes the handlers to use, by class


@dataclass(frozen=True)
class LiveValue:
    """An encoded value of the current graph, so `[n]` is one of that graph's nodes."""

    value: Any
    filled_from: int | None = None  # a saved node that is restored into something inside it


class PartVersions(NamedTuple):
    """One object's parts in each of the three graphs."""

    saved: EncodedParts
    saved_setup: EncodedParts
    current: EncodedParts


class Policy(ABC):
    """A node's number is the one in the saved graph, unless its name says otherwise."""

    # See `RestoreMode`.
    is_partial: bool
    keeps_live_arrays: bool
    expects_same_setup: bool

    start_nodes: tuple[int, ...]  # what can be reached from these is restored
    mismatch_advice: str
    pairing: Pairing

    def __init__(self, files: StateFiles, current: list[Node], request: Request) -> None:
        self.saved, self.saved_setup, self.current = files.nodes, files.setup, current
        self.request = request

    @staticmethod
    @abstractmethod
    def select_objects(files: StateFiles, roots: dict[str, Any], setup: Walk, walk: NewWalk) -> Walk:
        """The live objects to restore into: those that `setup` built, or a new `walk` of `roots`."""

    @abstractmethod
    def pairing_key(self, number: int) -> int | None:
        """A saved node's number in the stored graph that was paired."""

    @abstractmethod
    def keeps_live_object(self, number: int) -> bool:
        """Whether a live object that has a partner is left exactly as it is."""

    @abstractmethod
    def _choose(self, number: int, parts: PartVersions) -> EncodedParts:
        """For each label a saved value, a `LiveValue`, or `ABSENT` to drop the part."""

    def _items_line_up(self, node: Node, parts: PartVersions) -> bool:
        return True

    def _uses_current_order(self, parts: PartVersions) -> bool:
        return True

    def paired_rows(self) -> dict[int, int]:
        """The current graph's row numbers, by those of the saved setup."""
        return {}

    def final_problems(self, restored_in_place: list[int]) -> list[str]:
        return []

    # Changes that training made, and that the restore repeats on the live object.

    def changed_class(self, number: int, live: Any) -> bool:
        return False

    def stopped_being_view(self, number: int) -> bool:
        return False

    def changed_device(self, number: int) -> bool:
        return False

    def partner(self, number: int) -> int | None:
        """The node's number in the current graph."""
        return self.pairing.pairs.get(self.pairing_key(number))

    def current_node(self, number: int) -> Node:
        """The partner's node, or the saved one if there is no partner."""
        partner = self.partner(number)
        return self.saved[number] if partner is None else self.current[partner]

    def mismatch(self, number: int) -> str | None:
        return self.pairing.mismatches.get(self.pairing_key(number))

    def choose_parts(self, number: int) -> EncodedParts:
        """The parts that the restored object gets, each a saved value or a `LiveValue`."""
        node, partner = self.saved[number], self.partner(number)
        saved = node["parts"]
        if self.pairing.used_allow_missing:
            saved = {label: value for label, value in saved.items() if not self._key_is_gone(node, label)}
        if partner is None:
            return saved
        current_node = self.current[partner]
        saved_setup = self.saved_setup[node["origin"]]["parts"] if "origin" in node else {}
        parts = PartVersions(saved, saved_setup, current_node["parts"])

        items: EncodedParts = {}
        if "columns" in node or "columns" in current_node or not self._items_line_up(node, parts):
            # The items cannot be compared one by one, so they are taken as saved.
            items = {label: value for label, value in saved.items() if label[0] != ":"}
            parts = PartVersions(*map(_extras_only, parts))
        chosen = {label: value for label, value in self._choose(number, parts).items() if value is not ABSENT}

        code_has_every_part = (
            handler_for_node(node).code_defines_parts and chosen.keys() <= parts.current.keys()
        )
        if code_has_every_part and self._uses_current_order(parts):
            return {label: chosen[label] for label in parts.current if label in chosen}
        return items | chosen

    def _key_is_gone(self, node: Node, label: str) -> bool:
        """True of Adam's moments for a parameter that `allow_missing` let go, for example."""
        key = node_ref(node["parts"].get(label.removesuffix(KEY_SUFFIX) + KEY_SUFFIX))
        if key is None or self.pairing_key(key) is None:
            return False
        return self.partner(key) is None or self.mismatch(key) is not None

    def _arrays_unchanged_since_setup(self, number: int) -> bool:
        node = self.saved[number]
        node_with_bytes = self.saved[node["view"]["of"]] if "view" in node else node
        return "origin" in node and "hashes" in node_with_bytes

    def _unchanged_since_setup(self, saved: Any, saved_setup: Any) -> bool:
        """Whether a part still held the object, or the plain value, that `setup` gave it."""
        number = node_ref(saved)
        if number is None:
            return same_plain_value(saved, saved_setup)
        setup_number = node_ref(saved_setup)
        return setup_number is not None and self.saved[number].get("origin") == setup_number


def _extras_only(parts: EncodedParts) -> EncodedParts:
    """The parts that are neither attributes nor items, such as a deque's `:maxlen`."""
    return {label: value for label, value in parts.items() if label[0] == ":"}


def keep_live(current: Any) -> Any:
    return ABSENT if current is ABSENT else LiveValue(current)


def same_plain_value(first: Any, second: Any) -> bool:
    return repr(first) == repr(second)  # unlike `==`, this tells 1, 1.0 and True apart
