"""Under a new config: the objects that training replaced, as each step does with immutable state.

Such an object is not one that `setup` built, so it is compared with the one that `setup` put in its place.
"""

from collections import deque
from numbers import Real
from typing import Any

from tune_resume.state import values
from tune_resume.state.format.document import ROOTS, Node, join, node_ref
from tune_resume.state.handlers import learning_rates
from tune_resume.state.names import ABSENT
from tune_resume.state.registry import handler_for_node
from tune_resume.state.restore.pairing import Pairing
from tune_resume.state.restore.policy import same_plain_value

MAX_NAMED_ARRAYS = 3


class ReplacedObjects:
    """Gives a scalar array the new config's value, as its node's "new_scalar", and warns about the rest."""

    def __init__(self, saved: list[Node], saved_setup: list[Node], current: list[Node], pairing: Pairing):
        self._saved, self._saved_setup, self._current, self._pairing = saved, saved_setup, current, pairing
        self._other_arrays: list[str] = []

    def apply_new_config(self) -> None:
        queue, seen = deque([(ROOTS, ROOTS)]), {ROOTS}
        while queue:
            number, setup_number = queue.popleft()
            partner = self._pairing.pairs.get(setup_number)
            if partner is None:
                continue
            node, at_setup, now = self._saved[number], self._saved_setup[setup_number], self._current[partner]
            if "origin" not in node and not learning_rates.is_copy_of_rate(node["path"]):
                self._compare_arrays(node, at_setup, now)
                self._compare_parts(node, at_setup, now)
            for label, value in node["parts"].items():
                part = node_ref(value)
                if part is None or part in seen:
                    continue
                setup_part = self._saved[part].get("origin", node_ref(at_setup["parts"].get(label)))
                if setup_part is not None:
                    seen.add(part)
                    queue.append((part, setup_part))
        self._warn_about_other_arrays()

    def _compare_arrays(self, node: Node, at_setup: Node, now: Node) -> None:
        if at_setup.get("hashes") == now.get("hashes") or handler_for_node(now).is_weight(now):
            return
        if not all("scalar" in version for version in (node, at_setup, now)):
            self._other_arrays.append(node["path"])
            return
        value, old_start, new_start = (values.decode(version["scalar"]) for version in (node, at_setup, now))
        if same_plain_value(value, old_start):
            node["new_scalar"] = now["scalar"]
        elif learning_rates.is_optax_rate(node["path"]) and isinstance(value, Real) and old_start != 0:
            node["new_scalar"] = values.encode(value * (new_start / old_start))
        else:
            self._warn(node["path"], f"{new_start:g}", f"{old_start:g}", f"{value:g}")

    def _compare_parts(self, node: Node, at_setup: Node, now: Node) -> None:
        for label, saved in node["parts"].items():
            old, new = at_setup["parts"].get(label, ABSENT), now["parts"].get(label, ABSENT)
            if old is ABSENT or new is ABSENT or node_ref(old) in self._pairing.pairs:
                continue
            is_same = node_ref(old) is None and same_plain_value(old, new)
            if not is_same and not same_plain_value(saved, new):
                shown = _show(new, self._current), _show(old, self._saved_setup), _show(saved, self._saved)
                self._warn(join(node["path"], label), *shown)

    def _warn(self, path: str, new: str, old: str, kept: str) -> None:
        self._pairing.warnings.append(
            f"The new config makes {path} {new} instead of {old}, but training has replaced it since, so it "
            f"keeps {kept}. To apply the config, compute the value from self.config in each step."
        )

    def _warn_about_other_arrays(self) -> None:
        if not self._other_arrays:
            return
        named = ", ".join(self._other_arrays[:MAX_NAMED_ARRAYS])
        if len(self._other_arrays) > MAX_NAMED_ARRAYS:
            named += f" and {len(self._other_arrays) - MAX_NAMED_ARRAYS} more"
        self._pairing.warnings.append(
            f"The new config may start {named} differently, but training has replaced that since, so the "
            "checkpoint's value stays. To apply the config, compute the value from self.config in each step."
        )


def _show(value: Any, graph: list[Node]) -> str:
    number = node_ref(value)
    if number is None:
        return repr(values.decode(value))
    node = graph[number]
    return repr(values.decode(node["scalar"])) if "scalar" in node else node.get("name", "an object")
