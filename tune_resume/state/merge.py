"""Decide, slot by slot, between the saved value and the one that `setup` has just built.

Three graphs meet here: what setup built then, what training made of it, and what setup builds now.
"""

import re
from dataclasses import dataclass
from numbers import Real
from typing import Any

from tune_resume.state import values
from tune_resume.state.format.document import ROOTS, Node, join, target
from tune_resume.state.kinds.base import ABSENT
from tune_resume.state.kinds.containers import KEY
from tune_resume.state.pairing import CONTAINERS, STATELESS, Pairing, unwrapped
from tune_resume.state.request import Request

_PATH_OR_DEVICE = re.compile(r"(/|[A-Za-z]:[\\/]|\w+://).*|(cpu|cuda|mps|xpu)(:\d+)?", re.DOTALL)
_CALLERS_OWN = {
    ("module", ".training"),
    ("wrapper", ".training"),
    ("tensor", ".requires_grad"),
    ("tensor", ".grad"),
    ("keras", ".optimizer"),
}


@dataclass(frozen=True)
class Live:
    """A value in the form of the live graph, where `[n]` is one of its nodes."""

    value: Any
    filled_from: int | None = None  # a saved node that goes into something inside it


def _same(a: Any, b: Any) -> bool:
    return repr(a) == repr(b)  # 1, 1.0 and True differ


def _belongs_to_process(value: Any) -> bool:
    if type(value) is dict:
        return "path" in value or "torch_device" in value
    return type(value) is str and bool(_PATH_OR_DEVICE.fullmatch(value))


class Merge:
    def __init__(
        self, saved: list[Node], then: list[Node], now: list[Node], pairing: Pairing, request: Request
    ) -> None:
        self._saved, self._then, self._now, self._pairing = saved, then, now, pairing
        self._filling, self._adapting, self._notes = request.filling, request.adapting, pairing.notes

    def anchor(self, number: int) -> int | None:
        """A saved node's number in the graph that was paired."""
        return number if self._filling else self._saved[number].get("origin")

    def partner(self, number: int) -> int | None:
        return self._pairing.pairs.get(self.anchor(number))

    def is_untouched(self, number: int) -> bool:
        """Whether the node's own arrays are still the ones that setup built."""
        node = self._saved[number]
        return "origin" in node and "hashes" in (self._saved[node["view"]["of"]] if "view" in node else node)

    def slots(self, number: int) -> dict[str, Any]:
        """The node's parts, each a saved value or a `Live` one."""
        node, partner = self._saved[number], self.partner(number)
        saved = {label: v for label, v in node["parts"].items() if not self._lost_its_key(node, label)}
        if partner is None:
            return saved
        now, items = self._now[partner]["parts"], {}
        then = self._then[node["origin"]]["parts"] if "origin" in node else {}
        follows = self._adapting or self._pairing.excused
        renumbered = node["kind"] in CONTAINERS and any(k[0] == "[" for k in then.keys() ^ now.keys())
        uneven = renumbered and not (follows or self._filling)
        if uneven or "columns" in node or "columns" in self._now[partner]:
            # Its items do not line up with setup's, so they are taken as saved.
            items = {label: value for label, value in saved.items() if label[0] != ":"}
            saved, then, now = (
                {k: v for k, v in parts.items() if k[0] == ":"} for parts in (saved, then, now)
            )
        if self._filling:
            slots = {
                k: self._fill(number, k, v, then.get(k, ABSENT), now.get(k, ABSENT)) for k, v in saved.items()
            }
            refilled = node["kind"] in CONTAINERS and number != ROOTS
            slots |= {k: Live(v) for k, v in now.items() if k not in saved and not refilled}
        else:
            slots = {
                label: self._choose(
                    node, label, value, then.get(label, ABSENT), now.get(label, ABSENT), follows
                )
                for label, value in saved.items()
                if (node["origin"], label) not in self._pairing.skipped
            }
            slots |= {k: Live(v) for k, v in now.items() if k not in then and k not in saved}
        slots = {label: value for label, value in slots.items() if value is not ABSENT}
        if (
            node["kind"] == "module"
            and slots.keys() <= now.keys()
            and (self._filling or list(saved) == list(then))
        ):
            return {label: slots[label] for label in now if label in slots}  # the code orders the layers
        return items | slots

    def _choose(self, node: Node, label: str, value: Any, old: Any, new: Any, follows: bool) -> Any:
        agree = old is ABSENT or self._agree(old, new)
        if agree and not (old is not ABSENT and self._is_rate(node, label)):
            return value
        path, live = join(node["path"], label), ABSENT if new is ABSENT else Live(new)
        if not self._is_as_at_setup(value, old):
            if (factor := self._rate_factor(node, label, old, new)) is not None:
                return values.encode(values.decode(value) * factor)
            if self._adapting and not agree and "_last_lr" not in path:  # a scheduler's copy of the rate
                self._notes.append(
                    f"The new config makes {path} {_show(new)} instead of {_show(old)}, but training has "
                    f"changed it since, so it keeps {_show(value)}. To apply the config, work the value out "
                    "from self.config in each step."
                )
            return value
        if target(old) is not None:
            # If the object is still there and the code is the same, setup just chose another at random.
            return value if target(old) in self._pairing.pairs and not follows else live
        if self._adapting or target(new) is not None or (new is ABSENT and not node["path"]):
            return live
        if new is not ABSENT and _belongs_to_process(old):
            return live
        if new is not ABSENT:
            self._notes.append(f"{path} keeps the checkpoint's {_show(value)}; setup now gives {_show(new)}.")
        return value

    def _fill(self, number: int, label: str, value: Any, old: Any, new: Any) -> Any:
        """Filling by hand brings what was learned. Modes, hooks and settings stay the caller's."""
        kind, inner = self._saved[number]["kind"], target(value)
        live = ABSENT if new is ABSENT else Live(new)
        if (number, label) in self._pairing.skipped or (kind, label) in _CALLERS_OWN:
            return live
        if kind in ("module", "tensor", "keras") and label[0] == ":":  # hooks, and how it was compiled
            return live
        untouched = old is not ABSENT and self._is_as_at_setup(value, old)
        if inner is None:
            is_setting = self._adapting or kind in ("module", "keras") or _belongs_to_process(value)
            return (
                live if untouched and is_setting and (new is not ABSENT or kind not in CONTAINERS) else value
            )
        if new is ABSENT:
            return ABSENT if untouched and kind == "module" else value
        if self._saved[inner]["kind"] in STATELESS and number != ROOTS:
            return live
        return Live(new, unwrapped(self._saved, inner)) if self._is_wrapped(inner, new) else value

    def _is_wrapped(self, number: int, new: Any) -> bool:
        if (partner := target(new)) is None or unwrapped(self._saved, number) not in self._pairing.pairs:
            return False
        return unwrapped(self._saved, number) != number or unwrapped(self._now, partner) != partner

    def _lost_its_key(self, node: Node, label: str) -> bool:
        """As Adam's moments have, when their parameter was allowed to be missing."""
        key = target(node["parts"].get(label.removesuffix(KEY) + KEY)) if self._pairing.excused else None
        if key is None or (anchor := self.anchor(key)) is None:
            return False
        return anchor not in self._pairing.pairs or anchor in self._pairing.misfits

    def _agree(self, old: Any, new: Any) -> bool:
        if (number := target(old)) is not None:
            return target(new) is not None and self._pairing.pairs.get(number) == target(new)
        return _same(old, new)

    def _is_as_at_setup(self, value: Any, old: Any) -> bool:
        if (number := target(value)) is not None:
            return target(old) is not None and self._saved[number].get("origin") == target(old)
        return _same(value, old)

    def _is_rate(self, node: Node, label: str) -> bool:
        return self._adapting and (label == ":lr" or (label == ".lr" and ".params" in node["parts"]))

    def _rate_factor(self, node: Node, label: str, old: Any, new: Any) -> float | None:
        """A scheduled learning rate goes on from the same point of the schedule, scaled to the new start."""
        if not self._is_rate(node, label):
            return None
        then, now = self._then[node["origin"]], self._now[self._pairing.pairs[node["origin"]]]
        # A warm-up starts at 0, so the scheduler's base rate says more.
        old, new = then["parts"].get(".initial_lr", old), now["parts"].get(".initial_lr", new)
        old, new, saved = map(values.decode, (old, new, node["parts"][label]))
        return new / old if all(isinstance(n, Real) for n in (old, new, saved)) and old else None


def _show(value: Any) -> str:
    if value is ABSENT or target(value) is not None:
        return "nothing" if value is ABSENT else "an object"
    return repr(values.decode(value))
