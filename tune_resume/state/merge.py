"""Decide, slot by slot, between the saved value and the one that `setup` has just built.

Three graphs meet here: what setup built then, what training made of it, and what setup builds now.
"""

import re
from dataclasses import dataclass
from numbers import Real
from typing import Any

from tune_resume.checkpoint.state_files import ROOTS, Node, join, target
from tune_resume.state import values
from tune_resume.state.kinds.base import ABSENT
from tune_resume.state.kinds.containers import KEY
from tune_resume.state.pairing import Pairing, unwrapped

_PATH_OR_DEVICE = re.compile(r"(/|[A-Za-z]:[\\/]|\w+://).*|(cpu|cuda|mps|xpu)(:\d+)?", re.DOTALL)
_SEQUENCES = ("list", "tuple", "deque", "set", "frozenset")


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
        self,
        saved: list[Node],
        then: list[Node],
        now: list[Node],
        pairing: Pairing,
        filling: bool,
        adapting: bool,
    ) -> None:
        """`adapting`: the config has changed, so what training never changed follows the new setup."""
        self._saved, self._then, self._now, self._pairing = saved, then, now, pairing
        self.filling, self.adapting = filling, adapting
        self.notes: list[str] = []

    def anchor(self, number: int) -> int | None:
        """A saved node's number in the graph that was paired."""
        return number if self.filling else self._saved[number].get("origin")

    def partner(self, number: int) -> int | None:
        return self._pairing.pairs.get(self.anchor(number))  # type: ignore[arg-type]

    def is_untouched(self, number: int) -> bool:
        """Whether the node's own arrays are still the ones that setup built."""
        node = self._saved[number]
        return (
            self.is_untouched(node["view"]["of"]) and "origin" in node if "view" in node else "hashes" in node
        )

    def slots(self, number: int) -> dict[str, Any]:
        """The node's parts, each a saved value or a `Live` one."""
        node, partner = self._saved[number], self.partner(number)
        saved = {label: v for label, v in node["parts"].items() if not self._lost_its_key(node, label)}
        if partner is None or "columns" in node or "columns" in self._now[partner]:
            return saved
        now = self._now[partner]["parts"]
        then = self._then[node["origin"]]["parts"] if "origin" in node else {}
        if self.filling:
            return self._when_filling(number, saved, then, now)
        follows = self.adapting or self._pairing.excused
        if node["kind"] in _SEQUENCES and not follows and list(then) != list(now):
            return saved
        slots = {}
        for label, value in saved.items():
            old, new = then.get(label, ABSENT), now.get(label, ABSENT)
            if (node["origin"], label) not in self._pairing.skipped:
                slots[label] = self._choose(node, label, value, old, new, follows)
        added = {
            label: Live(value) for label, value in now.items() if label not in then and label not in saved
        }
        return {label: value for label, value in (slots | added).items() if value is not ABSENT}

    def _choose(self, node: Node, label: str, value: Any, old: Any, new: Any, follows: bool) -> Any:
        path = join(node["path"], label)
        if old is ABSENT or self._agree(old, new) and not self._is_rate(node, label):
            return value
        if self._is_as_at_setup(value, old):
            if follows if target(old) is not None else self.adapting:
                return ABSENT if new is ABSENT else Live(new)
            if target(old) is not None or target(new) is not None:
                kept = target(old) in self._pairing.pairs  # it is still there, and setup chose another
                return value if kept else ABSENT if new is ABSENT else Live(new)
            if _belongs_to_process(old) and new is not ABSENT:
                return Live(new)
            if new is ABSENT and node["path"] == "":
                return ABSENT
            if new is not ABSENT and not self._agree(old, new):
                self.notes.append(
                    f"{path} keeps the checkpoint's {_show(value)}; setup now gives {_show(new)}."
                )
            return value
        if self.adapting and (factor := self._rate_factor(node, label, old, new)) is not None:
            return values.encode(values.decode(value) * factor)
        if self.adapting and not self._agree(old, new) and "_last_lr" not in path:
            self.notes.append(
                f"The new config makes {path} {_show(new)} instead of {_show(old)}, but training has changed it "
                f"since, so it keeps {_show(value)}. To apply the config, work it out from self.config in step."
            )
        return value

    def _when_filling(
        self, number: int, saved: dict[str, Any], then: dict[str, Any], now: dict[str, Any]
    ) -> Any:
        kind, slots = self._saved[number]["kind"], {}
        for label, value in saved.items():
            new, inner = now.get(label, ABSENT), target(value)
            untouched = label in then and self._is_as_at_setup(value, then[label])
            stateless = inner is not None and self._saved[inner]["kind"] in (
                "named",
                "left_out",
                "method",
                "owner",
            )
            settings = self.adapting or kind in ("module", "keras") or _belongs_to_process(value)
            if (
                (number, label) in self._pairing.skipped
                or (
                    kind in ("module", "wrapper", "tensor")
                    and label in (".training", ".requires_grad", ".grad")
                )
                or (kind in ("module", "keras") and label[0] == ":")  # hooks, and how it was compiled
                or (kind == "keras" and label == ".optimizer" and (self.adapting or target(new) is None))
                or (untouched and settings and (inner is None or (new is ABSENT and kind == "module")))
                or (stateless and number != ROOTS and (new is not ABSENT or (untouched and kind == "module")))
            ):
                slots[label] = ABSENT if new is ABSENT else Live(new)
            elif inner is not None and self._is_wrapped(inner, new):
                slots[label] = Live(new, unwrapped(self._saved, inner))
            else:
                slots[label] = value
        if number == ROOTS or kind not in (*_SEQUENCES, "dict", "OrderedDict", "defaultdict"):
            slots |= {
                label: Live(value) for label, value in now.items() if label not in saved and label != ".grad"
            }
        return {label: value for label, value in slots.items() if value is not ABSENT}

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
        return self.adapting and (label == ":lr" or (label == ".lr" and ".params" in node["parts"]))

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
