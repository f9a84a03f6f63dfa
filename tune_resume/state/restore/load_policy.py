"""`load` and `initialize_from`: the named objects get what was learned.

Their modes, hooks, settings, devices and dtypes stay the caller's, and so do the global random generators.
"""

from typing import Any

from tune_resume.state import values
from tune_resume.state.format import kinds
from tune_resume.state.format.document import ROOTS, Node, StateFiles, join, node_ref
from tune_resume.state.handlers.base import Handler
from tune_resume.state.names import ABSENT
from tune_resume.state.paths import is_under
from tune_resume.state.registry import handler_for_node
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
from tune_resume.state.save.overrides import stored_handlers
from tune_resume.state.save.walk import Walk


def _unwrapped(graph: list[Node], number: int) -> int:
    """The model inside wrappers such as `DataParallel` and `torch.compile`, or else the node itself."""
    inner = handler_for_node(graph[number]).wrapped_model(graph[number])
    return number if inner is None else _unwrapped(graph, inner)


def _is_new_pickle(node: Node) -> bool:
    return "origin" not in node and node["kind"] == kinds.PICKLE


class LoadPairing(Pairing):
    """Pairs the saved state itself with the caller's objects."""

    def __init__(self, stored: list[Node], live: list[Node], request: Request) -> None:
        self._stored_paths: set[str] = set()
        super().__init__(stored, live, request)
        for name in request.only or ():
            self._check_exists(name)

    def _check_exists(self, name: str) -> None:
        """A misspelt name would otherwise load nothing, with no error."""
        if name in self._stored_paths or is_under(name, self._request.not_saved):
            return
        if any(is_under(name, [node["path"]]) and handler_for_node(node).is_actor for node in self._stored):
            return  # the actor checks it
        available = ", ".join(label[1:] for label in self._stored[ROOTS]["parts"])
        self.problems.append(f"missing: {name}: the checkpoint holds {available}")

    def _skips(self, path: str, parent: int, in_stored: bool, in_live: bool) -> bool:
        if in_stored:
            self._stored_paths.add(path)
        only = self._request.only
        if parent == ROOTS and not in_live and only and path not in only:
            return True  # such as "agent", when the caller gave only "agent.model"
        return self._request.skips(path)

    def _nodes_to_pair(self, stored: int, live: int) -> tuple[int, int]:
        return _unwrapped(self._stored, stored), _unwrapped(self._live, live)

    def _kinds_match(self, stored: Handler, live: Handler, parent: int) -> bool:
        if stored.matched_by_owner and parent != ROOTS:
            return False
        return stored is live or (stored.is_mapping and live.is_mapping)

    def _dtypes_match(self, stored: Node, live: Node) -> bool:
        return handler_for_node(stored).converts_dtype or stored["dtype"] == live["dtype"]

    def _report(self, part: UnpairedPart, only_stored: list[Node], only_live: list[Node]) -> None:
        if part.parent != ROOTS:
            is_empty = not self._live[self.pairs[part.parent]]["parts"]
            if is_empty or handler_for_node(self._stored[part.parent]).builds_lazily:
                return
            # Only a model's own weights must match. The saved state also has what training added, and
            # a container is simply refilled.
            only_stored = [node for node in only_stored if "origin" in node and "in_model" in node]
            only_live = [node for node in only_live if "in_model" in node]
        elif part.live is not ABSENT and node_ref(part.live) is None:
            only_stored = []  # such as `self.best = None`, which training later sets to a model
        if only_stored or only_live:
            self._report_weights(part, only_stored, only_live)
        elif part.parent == ROOTS:
            self._report_root(part)


class LoadPolicy(Policy):
    is_partial = True
    keeps_live_arrays = True
    expects_same_setup = False
    start_nodes = (ROOTS,)
    mismatch_advice = "Build the objects as the run that saved it did, or name fewer of them."

    def __init__(self, files: StateFiles, current: list[Node], request: Request) -> None:
        super().__init__(files, current, request)
        self.pairing = LoadPairing(self.saved, current, request)

    @staticmethod
    def select_objects(files: StateFiles, roots: dict[str, Any], setup: Walk, walk: NewWalk) -> Walk:
        for name in roots:
            files.expose_path(name)
        # An object that training made may be pickled only because there was none to restore it into.
        return walk(stored_handlers(node for node in files.nodes if not _is_new_pickle(node)))

    def pairing_key(self, number: int) -> int:
        return number

    def keeps_live_object(self, number: int) -> bool:
        """A pickle that training never changed is a setting, and so does not need `allow_pickle`."""
        return handler_for_node(self.saved[number]).is_pickle and self._arrays_unchanged_since_setup(number)

    def _choose(self, number: int, parts: PartVersions) -> EncodedParts:
        handler, chosen = handler_for_node(self.saved[number]), {}
        path, is_named_data = self.saved[number]["path"], self._is_named_plain_data(number, parts)
        kept = []
        for label, saved in parts.saved.items():
            saved_setup, current = parts.saved_setup.get(label, ABSENT), parts.current.get(label, ABSENT)
            if (number, label) in self.pairing.skipped or handler.load_skips(label):
                chosen[label] = keep_live(current)
            elif node_ref(saved) is None and (
                is_named_data or join(path, label) in self.request.named_by_user
            ):
                chosen[label] = saved
            elif node_ref(saved) is None:
                chosen[label] = self._choose_plain_value(handler, saved, saved_setup, current)
                if isinstance(chosen[label], LiveValue) and self._may_not_be_a_setting(
                    handler, saved, current
                ):
                    kept.append(join(path, label))
            else:
                chosen[label] = self._choose_object(number, saved, saved_setup, current)
        if kept:
            more = f" and {len(kept) - 3} more" if len(kept) > 3 else ""
            self.pairing.warnings.append(
                f"initialize_from did not load {', '.join(kept[:3])}{more}: the earlier run had another "
                "value, but never changed it, so it counts as a setting. To load it, name it in `only`."
            )
        is_refilled = handler.is_container and number != ROOTS
        if not is_refilled:
            for label, current in parts.current.items():
                chosen.setdefault(label, LiveValue(current))
        return chosen

    def _is_named_plain_data(self, number: int, parts: PartVersions) -> bool:
        """Whether the user named a container of plain values, such as a list of weights, to be loaded."""
        handler = handler_for_node(self.saved[number])
        if self.saved[number]["path"] not in self.request.named_by_user or not handler.is_container:
            return False
        if any(node_ref(value) is not None for value in parts.saved.values()):
            return False
        # A dict that training changed may hold settings beside what was learned.
        return not handler.is_mapping or parts.saved == parts.saved_setup

    def _may_not_be_a_setting(self, handler: Handler, saved: Any, current: Any) -> bool:
        """Whether a value that stays the caller's differs from the saved one, for no evident reason."""
        if handler.has_settings or values.is_path_or_device(saved) or same_plain_value(saved, current):
            return False
        return repr(current) not in self.request.config_values

    def _choose_plain_value(self, handler: Handler, saved: Any, saved_setup: Any, current: Any) -> Any:
        if saved_setup is ABSENT or not self._unchanged_since_setup(saved, saved_setup):
            return saved
        if current is ABSENT and handler.is_container:
            return saved
        is_setting = self.request.config_changed or handler.has_settings or values.is_path_or_device(saved)
        return keep_live(current) if is_setting else saved

    def _choose_object(self, parent: int, saved: Any, saved_setup: Any, current: Any) -> Any:
        if current is ABSENT:
            code_defines_parts = handler_for_node(self.saved[parent]).code_defines_parts
            removed_from_code = code_defines_parts and self._unchanged_since_setup(saved, saved_setup)
            return ABSENT if removed_from_code else saved
        (number,) = saved
        if parent != ROOTS and handler_for_node(self.saved[number]).stateless:
            return LiveValue(current)
        model, current_number = _unwrapped(self.saved, number), node_ref(current)
        if current_number is None or model not in self.pairing.pairs:
            return saved
        either_is_wrapped = model != number or _unwrapped(self.current, current_number) != current_number
        return LiveValue(current, filled_from=model) if either_is_wrapped else saved
