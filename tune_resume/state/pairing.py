"""Match a stored graph with a live one, place by place, and list where they do not fit."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from tune_resume.state import values
from tune_resume.state.format.document import ROOTS, Node, describe, join, target
from tune_resume.state.kinds.base import ABSENT
from tune_resume.state.request import Request, is_under
from tune_resume.state.walk import MODELS

STATELESS = frozenset({"left_out", "owner", "lock", "logger", "named", "method"})
_WEIGHTY = frozenset({"tensor", "array", "actor"})
_MEANING = {"missing": "the code has it, the checkpoint does not", "unexpected": "only the checkpoint has it"}
CONTAINERS = frozenset({"dict", "OrderedDict", "defaultdict", "list", "tuple", "deque", "set", "frozenset"})
_DICTS = frozenset({"dict", "OrderedDict", "defaultdict"})


class Pairing:
    """`stored` is what setup built at the save or, when `filling` objects by hand, the saved state itself."""

    def __init__(self, stored: list[Node], live: list[Node], request: Request) -> None:
        self._stored, self._live, self._request, self._filling = stored, live, request, request.filling
        self.pairs: dict[int | None, int] = {ROOTS: ROOTS}
        self._taken = {ROOTS}
        self.skipped: set[tuple[int, str]] = set()  # slots that stay as they are
        self.misfits: dict[int | None, str] = {}  # paired, but of another shape or class
        self.problems: list[str] = []
        self.notes: list[str] = []
        self.excused = False
        self._odd: list[tuple[str, int, Any, Any]] = []
        self._visited: set[str] = set()
        self._queue = deque([(ROOTS, ROOTS, "")])
        self._models: deque[tuple[int, int, str]] = deque()  # go first, as in the walk
        while waiting := self._models or self._queue:
            self._compare(*waiting.popleft())
        self._reported: tuple[set[Any], set[int]] = (set(self.pairs), set(self._taken))
        for slot in self._odd:
            self._explain(*slot)
        self._require(request.only or ())

    def allows(self, path: str) -> bool:
        if allowed := is_under(path, self._request.allow_missing):
            self.excused = True
            self.notes.append(f"{path} does not match the checkpoint, and stays as setup made it.")
        return allowed

    def _require(self, names: tuple[str, ...]) -> None:
        """A name that neither side has is a slip, which would otherwise load nothing in silence."""
        actors = [node["path"] for node in self._stored if node["kind"] == "actor"]
        held = ", ".join(label[1:] for label in self._stored[ROOTS]["parts"])
        for name in names:
            if name not in self._visited and not is_under(name, [*actors, *self._request.not_saved]):
                self.problems.append(f"missing: {name}: the checkpoint holds {held}")

    def _compare(self, old: int, new: int, path: str) -> None:
        before, now = self._stored[old]["parts"], self._live[new]["parts"]
        for label in {**before, **now}:
            slot = join(path, label)
            if self._filling and label in before:
                self._visited.add(slot)
            # A root that is only on the way to a lifted name, such as "agent.model", is not asked for.
            passed = old == ROOTS and label not in now and slot not in (self._request.only or [slot])
            if passed or self._request.skips(slot):
                self.skipped.add((old, label))
            elif not self._pair(a := before.get(label, ABSENT), b := now.get(label, ABSENT), slot, old):
                self._odd.append((slot, old, a, b))

    def _pair(self, a: Any, b: Any, path: str, parent: int) -> bool:
        old, new = target(a), target(b)
        if old is None or new is None:
            return old is new and a is not ABSENT and b is not ABSENT
        if self._filling:
            old, new = unwrapped(self._stored, old), unwrapped(self._live, new)
        if old in self.pairs or new in self._taken:
            return self.pairs.get(old) == new
        before, now = self._stored[old], self._live[new]
        if before["kind"] != now["kind"] and not (self._filling and {before["kind"], now["kind"]} <= _DICTS):
            return False
        if before["kind"] == "keras_variable" and self._filling and parent != ROOTS:
            return False  # they are matched once their model is built
        if before["kind"] == "named" and before["name"] != now["name"]:
            return False
        if "in_model" in before and "in_model" in now and self._stored[parent]["kind"] not in MODELS:
            return False  # two weights that only an optimizer's list brings together
        self.pairs[old] = new
        self._taken.add(new)
        if misfit := self._misfit(before, now):
            self.misfits[old] = f"{'reshaped' if 'shape' in before else 'replaced'}: {path} is {misfit}"
        if before["kind"] in MODELS:
            self._models.append((old, new, path))
        elif not misfit:
            self._queue.append((old, new, path))
        return True

    def _misfit(self, before: Node, now: Node) -> str | None:
        if "shape" in before:
            lazy = before["shape"] is None or now["shape"] is None
            converts = self._filling and before["kind"] != "array"
            fits = lazy or (before["shape"] == now["shape"] and (converts or before["dtype"] == now["dtype"]))
        else:
            by_contents = before["kind"] in MODELS | STATELESS | CONTAINERS
            fits = by_contents or _short_class(before) == _short_class(now)
        return None if fits else f"{describe(before)} in the checkpoint, {describe(now)} now"

    def differs(self, path: str, how: str, description: str) -> None:
        if not self.allows(path):
            self.problems.append(f"{how}: {path} ({description}): {_MEANING[how]}")

    def _explain(self, path: str, parent: int, a: Any, b: Any) -> None:
        """A slot that only one side has, or in which they hold different kinds of thing."""
        lost, gained = list(self._unpaired(0, a)), list(self._unpaired(1, b))
        parent_kind = self._stored[parent]["kind"]
        if self._filling and parent != ROOTS:
            # The saved state also has what training made, a container is simply refilled, and a
            # Keras object may not be built yet.
            exact = self._live[self.pairs[parent]]["parts"] and not parent_kind.startswith("keras")
            lost = [node for node in lost if exact and "origin" in node and "in_model" in node]
            gained = [node for node in gained if exact and "in_model" in node]
        elif self._filling and b is not ABSENT and target(b) is None:
            lost = []  # it is None, say, until training sets it
        lines = [(node["path"], "unexpected", describe(node)) for node in lost]
        lines += [(node["path"], "missing", describe(node)) for node in gained]
        if not lines and parent == ROOTS:
            lines = self._explain_root(path, a, b)
        elif not lines and not self._filling and a is ABSENT and parent_kind == "object":
            self.notes.append(f"{path} is new since the checkpoint, and stays as setup made it.")
        if lines and not self.allows(path):
            for line in lines:
                self.differs(*line)

    def _explain_root(self, path: str, a: Any, b: Any) -> list[tuple[str, str, str]]:
        if a is not ABSENT and b is not ABSENT:
            return []
        how, graph, value = ("missing", self._live, b) if a is ABSENT else ("unexpected", self._stored, a)
        if (number := target(value)) is None:
            return [(path, how, repr(values.decode(value)))]
        harmless = graph[number]["kind"] in STATELESS | {"dataset"} and not self._filling
        return [] if harmless else [(path, how, describe(graph[number]))]

    def _unpaired(self, side: int, value: Any) -> Iterator[Node]:
        """The arrays and actors under a value that have no partner and were not listed before."""
        graph, seen = (self._stored, self._live)[side], self._reported[side]
        queue = deque([value])
        while queue:
            number = target(queue.popleft())
            if number is not None and number not in seen:
                seen.add(number)
                if graph[number]["kind"] in _WEIGHTY:
                    yield graph[number]
                else:
                    queue.extend(graph[number]["parts"].values())


def _short_class(node: Node) -> str:
    # The module is `__main__` in a script, and has its real name when that script is imported.
    return str(node.get("class", "")).rpartition(":")[2].rpartition(".")[2]


def unwrapped(graph: list[Node], number: int) -> int:
    """The model inside `DataParallel` or `torch.compile`."""
    parts = graph[number]["parts"]
    inner = target(parts.get("._orig_mod", parts.get(".module")))
    return unwrapped(graph, inner) if graph[number]["kind"] == "wrapper" and inner is not None else number
