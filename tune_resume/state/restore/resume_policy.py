"""Resuming: the whole trial becomes what it was at the save, except where a new config says otherwise."""

import os
import re
from numbers import Real
from typing import Any

from tune_resume.state import values
from tune_resume.state.format.document import RNG_STATE, ROOTS, Node, StateFiles, join, node_ref
from tune_resume.state.handlers import learning_rates
from tune_resume.state.handlers.base import Handler
from tune_resume.state.names import ABSENT, class_name
from tune_resume.state.paths import is_under
from tune_resume.state.registry import handler_for_node
from tune_resume.state.restore.immutable import ReplacedObjects
from tune_resume.state.restore.pairing import Pairing, UnpairedPart
from tune_resume.state.restore.policy import (
    EncodedParts,
    LiveValue,
    NewWalk,
    PartVersions,
    Policy,
    keep_live,
    same_plain_value,
)
from tune_resume.state.restore.request import Request
from tune_resume.state.restore.rows import pair_rows
from tune_resume.state.save.baseline import Baseline
from tune_resume.state.save.overrides import stored_handlers
from tune_resume.state.save.walk import Walk

# A path whose last name has one of these words, as in "log_fd", "_handle" or "worker_pids[2]".
_NAME_OF_HANDLE = re.compile(
    r"(^|[._])(fd|fileno|descriptor|pid|handle|ptr|pointer|port|sock|socket)s?(_\w*)?(\[\d+\])*$",
    re.IGNORECASE,
)


class ResumePairing(Pairing):
    """Pairs what `setup` built before the save with what it builds now. The two should be alike."""

    def _is_now_left_out(self, stored: Node, live: Node) -> bool:
        """An earlier release saved, say, a jitted function, and this one keeps the one that `setup` made."""
        handler = handler_for_node(stored)
        was_saved = handler.is_generic and not handler.stateless
        return was_saved and handler_for_node(live).stateless and stored["class"] == live.get("class")

    def _kinds_match(self, stored: Handler, live: Handler, parent: int) -> bool:
        return stored is live

    def _dtypes_match(self, stored: Node, live: Node) -> bool:
        return stored["dtype"] == live["dtype"]

    def _is_optional_root(self, handler: Handler) -> bool:
        return handler.stateless or handler.is_dataset

    def _report(self, part: UnpairedPart, only_stored: list[Node], only_live: list[Node]) -> None:
        if only_stored or only_live:
            self._report_weights(part, only_stored, only_live)
        elif part.parent == ROOTS:
            self._report_root(part)
        elif part.stored is ABSENT and handler_for_node(self._stored[part.parent]).is_plain_object:
            self.warnings.append(f"{part.path} is new since the checkpoint, and stays as setup made it.")


class ResumePolicy(Policy):
    is_partial = False
    keeps_live_arrays = False
    start_nodes = (RNG_STATE, ROOTS)
    mismatch_advice = (
        "Resume with the code and config that saved it; or list the parts that may differ in "
        "allow_missing; or start a new trial with initialize_from(path, only=...)."
    )

    def __init__(self, files: StateFiles, current: list[Node], request: Request) -> None:
        super().__init__(files, current, request)
        self.expects_same_setup = not request.config_changed
        self.pairing = ResumePairing(self.saved_setup, current, request)
        if request.config_changed:
            ReplacedObjects(self.saved, self.saved_setup, current, self.pairing).apply_new_config()

    @staticmethod
    def select_objects(files: StateFiles, roots: dict[str, Any], setup: Walk, walk: NewWalk) -> Walk:
        stored = stored_handlers(files.setup)
        for node in setup.nodes:
            handler = handler_for_node(node)
            saved_by = stored.get(node.get("class", ""), handler)
            if saved_by is not handler and saved_by.kind not in handler.older_kinds and not handler.stateless:
                as_stored = Baseline(walk(stored)).walk
                as_stored.memo = setup.memo  # later saves read what the restore notes there
                return as_stored
        return setup

    def paired_rows(self) -> dict[int, int]:
        return pair_rows(self.saved_setup, self.current, self.pairing.pairs)

    def pairing_key(self, number: int) -> int | None:
        return self.saved[number].get("origin")

    def keeps_live_object(self, number: int) -> bool:
        """An array that the new config initializes differently, and that training never changed."""
        if self.pairing_key(number) in self.pairing.now_left_out:
            return True
        if not self.request.config_changed:
            return False
        node = self.saved[number]
        same_start = self.saved_setup[node["origin"]].get("hashes") == self.current_node(number).get("hashes")
        if same_start or handler_for_node(node).is_weight(node):
            return False
        if self._arrays_unchanged_since_setup(number):
            self._warn(f"{node['path']} follows the new config, since training never changed it.")
            return True
        if "shape" in node and not self.mismatch(number):
            self._warn(
                f"The new config changes how {node['path']} starts, but training has changed it since, "
                "so it keeps the checkpoint's value."
            )
        return False

    def final_problems(self, restored_in_place: list[int]) -> list[str]:
        """Report a changed shape or class even if training replaced the object."""
        checked = {self.pairing_key(number) for number in restored_in_place}
        problems = []
        for key, mismatch in self.pairing.mismatches.items():
            if key is None or key in checked:
                continue
            if not self.pairing.accept_if_allowed(self.saved_setup[key]["path"]):
                problems.append(mismatch)
        return problems

    def changed_class(self, number: int, live: Any) -> bool:
        node = self.saved[number]
        if "origin" not in node or not handler_for_node(node).class_may_change:
            return False
        class_at_setup = self.saved_setup[node["origin"]]["class"]
        return node["class"] != class_at_setup and class_name(type(live)) == class_at_setup

    def stopped_being_view(self, number: int) -> bool:
        return "view" in self.current_node(number) and "view" not in self.saved[number]

    def changed_device(self, number: int) -> bool:
        node = self.saved[number]
        return "origin" in node and self.saved_setup[node["origin"]]["device"] != node["device"]

    def choose_parts(self, number: int) -> EncodedParts:
        parts, path = super().choose_parts(number), self.saved[number]["path"]
        if not self.request.not_saved:
            return parts
        return {label: value for label, value in parts.items() if not self.request.skips(join(path, label))}

    def _setup_may_differ(self) -> bool:
        return self.request.config_changed or self.pairing.used_allow_missing

    def _items_line_up(self, node: Node, parts: PartVersions) -> bool:
        if self._setup_may_differ() or not handler_for_node(node).is_container:
            return True
        in_only_one_setup = parts.saved_setup.keys() ^ parts.current.keys()
        return not any(label[0] == "[" for label in in_only_one_setup)

    def _uses_current_order(self, parts: PartVersions) -> bool:
        """Only if training did not add, remove or reorder any part."""
        return list(parts.saved) == list(parts.saved_setup)

    def _choose(self, number: int, parts: PartVersions) -> EncodedParts:
        node, chosen = self.saved[number], {}
        for label, saved in parts.saved.items():
            if (node["origin"], label) not in self.pairing.skipped:
                saved_setup, current = parts.saved_setup.get(label, ABSENT), parts.current.get(label, ABSENT)
                chosen[label] = self._choose_value(number, label, saved, saved_setup, current)
        for label, current in parts.current.items():
            if label not in parts.saved_setup and label not in parts.saved:  # new in the code
                chosen[label] = LiveValue(current)
        return chosen

    def _choose_value(self, number: int, label: str, saved: Any, saved_setup: Any, current: Any) -> Any:
        if saved_setup is ABSENT:  # training added it
            return saved
        node = self.saved[number]
        setups_agree = self._setups_agree(saved_setup, current)
        is_rate = self.request.config_changed and learning_rates.is_learning_rate(node, label)
        if setups_agree and not is_rate:
            return saved
        path = join(node["path"], label)
        if self._unchanged_since_setup(saved, saved_setup):
            return self._choose_unchanged_value(path, not node["path"], saved, saved_setup, current)

        # Both training and the new setup have changed it.
        if is_rate and (rescaled := self._rescaled_rate(number, label)) is not None:
            return values.encode(rescaled)
        if self.request.config_changed and not setups_agree and not learning_rates.is_copy_of_rate(path):
            self._warn(
                f"The new config makes {path} {_show(current)} instead of {_show(saved_setup)}, but training "
                f"has changed it since, so it keeps {_show(saved)}. To apply the config, compute the value "
                "from self.config in each step."
            )
        return saved

    def _choose_unchanged_value(
        self, path: str, is_root: bool, saved: Any, saved_setup: Any, current: Any
    ) -> Any:
        """Training never changed this part, but `setup` now gives it another value."""
        if node_ref(saved_setup) is not None:
            # If the object still exists and the code is the same, setup only picked another one at random.
            still_exists = node_ref(saved_setup) in self.pairing.pairs
            return saved if still_exists and not self._setup_may_differ() else keep_live(current)
        if self.request.config_changed or node_ref(current) is not None:
            return keep_live(current)
        if current is ABSENT:
            return ABSENT if is_root else saved
        if values.is_path_or_device(saved_setup) or self._is_handle(path, current):
            return LiveValue(current)
        self._warn(f"{path} keeps the checkpoint's {_show(saved)}; setup now gives {_show(current)}.")
        return saved

    def _is_handle(self, path: str, current: Any) -> bool:
        """Whether a value that differs from one run of `setup` to the next is valid in its process only."""
        if type(current) is not int:
            return False
        omitted = (
            join(node["path"], "." + name) for node in self.current for name in node.get("omitted", ())
        )
        return current == os.getpid() or bool(_NAME_OF_HANDLE.search(path)) or is_under(path, omitted)

    def _setups_agree(self, saved_setup: Any, current: Any) -> bool:
        setup_number, current_number = node_ref(saved_setup), node_ref(current)
        if setup_number is None:
            return same_plain_value(saved_setup, current)
        return current_number is not None and self.pairing.pairs.get(setup_number) == current_number

    def _rescaled_rate(self, number: int, label: str) -> Any:
        """The same point of the schedule, scaled to the new starting rate. None if that is undefined."""
        node = self.saved[number]
        old_start = values.decode(learning_rates.starting_rate(self.saved_setup[node["origin"]], label))
        new_start = values.decode(learning_rates.starting_rate(self.current_node(number), label))
        rate = values.decode(node["parts"][label])
        if all(isinstance(value, Real) for value in (old_start, new_start, rate)) and old_start != 0:
            return rate * (new_start / old_start)
        return None

    def _warn(self, text: str) -> None:
        self.pairing.warnings.append(text)


def _show(value: Any) -> str:
    if value is ABSENT:
        return "nothing"
    return "an object" if node_ref(value) is not None else repr(values.decode(value))
