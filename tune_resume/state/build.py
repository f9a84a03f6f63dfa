"""Turn a saved graph into live objects: in place where `setup` built them, anew where training did."""

from __future__ import annotations

import sys
from bisect import bisect_right
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import numpy as np

from tune_resume.checkpoint.state_files import GENERATORS, ROOTS, StateFiles, join, target
from tune_resume.checkpoint.verify import THREADS
from tune_resume.errors import StateMismatch, TuneResumeError
from tune_resume.state import names, rows, values
from tune_resume.state.kinds import kind_named
from tune_resume.state.kinds.base import ABSENT, Parts, class_name, undotted
from tune_resume.state.kinds.containers import Columns, Container
from tune_resume.state.merge import Live, Merge
from tune_resume.state.pairing import Pairing
from tune_resume.state.walk import Walk

PIECE = 4 << 20
_HARMLESS = (
    dict,
    list,
    tuple,
    set,
    frozenset,
    deque,
    OrderedDict,
    defaultdict,
    Counter,
    SimpleNamespace,
    int,
    float,
)
_BIT_GENERATORS = tuple(getattr(np.random, n) for n in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"))


class Builder:
    """Making one only plans, and fills `problems`. `build` changes the objects."""

    def __init__(
        self,
        files: StateFiles,
        now: Walk,
        pairing: Pairing,
        merge: Merge,
        trusted: bool,
        skips: Callable[[str], bool],
        rebuilt: dict[str, np.ndarray],
        owner: Any,
    ) -> None:
        self.nodes, self.owner, self.filling = files.nodes, owner, merge.filling
        self._files, self.now, self._pairing, self._merge = files, now, pairing, merge
        self._trusted, self._skips, self._rebuilt = trusted, skips, rebuilt
        self.problems = pairing.problems
        self.found = _classes_in_use(now)
        self.live: dict[int, Any] = {}
        self._slots: dict[int, dict[str, Any]] = {}
        self._made: dict[int, Any] = {}
        self._columns: dict[int, Columns] = {}
        self._rows: dict[int, Any] = {}
        self._reads: list[tuple[str, np.ndarray]] = []
        for number in range(len(self.nodes)):
            partner = merge.partner(number)
            if partner is not None and now.objects[partner] is not None:
                self.live[number] = now.objects[partner]
        self._packed = sorted(
            (node["first_row"], n) for n, node in enumerate(self.nodes) if "columns" in node
        )
        self.order = list(self._plan([ROOTS] if self.filling else [GENERATORS, ROOTS]))
        for number in sorted(self.order, key=lambda n: (self.nodes[n]["kind"] == "keras_optimizer", n)):
            kind_named(self.nodes[number]["kind"]).prepare(number, self)
            for name in rows.classes_in(self.nodes[number].get("columns", [])):
                self.find_class(number, name)

    # Planning

    def _plan(self, starts: list[int]) -> Iterator[int]:
        """The nodes to restore, each after its parts unless they form a cycle."""
        seen: set[int] = set()
        stack = [(start, False) for start in starts]
        while stack:
            number, expanded = stack.pop()
            if expanded:
                yield number
            elif number not in seen:
                seen.add(number)
                if self._stays(number):
                    self._made[number] = self.live[number]
                    if self.nodes[number]["kind"] != "pickle":
                        continue
                else:
                    stack.append((number, True))
                stack += [(inner, False) for inner in self._needs(number)]

    def _needs(self, number: int) -> Iterator[int]:
        node = self.nodes[number]
        slots = self._merge.slots(number)
        if not self.filling:
            slots = {label: v for label, v in slots.items() if not self._skips(join(node["path"], label))}
        self._slots[number] = slots
        for value in slots.values():
            inner = self._holder(value["row"]) if type(value) is dict and "row" in value else target(value)
            if (inner := value.filled_from if isinstance(value, Live) else inner) is not None:
                yield inner
        if "view" in node:
            yield node["view"]["of"]

    def _stays(self, number: int) -> bool:
        """Whether the live object is left just as it is."""
        if number not in self.live:
            return False
        node, merge = self.nodes[number], self._merge
        then = self._files.setup[node["origin"]] if "origin" in node else {}
        now = self.now.nodes[merge.partner(number)]  # type: ignore[index]
        misfit = self._pairing.misfits.get(merge.anchor(number))  # type: ignore[arg-type]
        weight = "in_model" in node and (self.filling or node.get("class", "").endswith("Parameter"))
        if merge.is_untouched(number):
            if self.filling and node["kind"] == "pickle":
                return True
            if merge.adapting and not self.filling and not weight and then.get("hashes") != now.get("hashes"):
                merge.notes.append(f"{node['path']} follows the new config, since training never changed it.")
                return True
        elif merge.adapting and not self.filling and "shape" in node and not weight and not misfit:
            if then.get("hashes") != now.get("hashes"):
                merge.notes.append(
                    f"The new config changes how {node['path']} starts, but training has changed it since, "
                    "so it keeps the checkpoint's value."
                )
        if misfit and not self._pairing.allows(now["path"]):
            self.problem(f"{'reshaped' if 'shape' in node else 'replaced'}: {misfit}")
        return bool(misfit)

    def check_replaced(self) -> None:
        """Training has put others in their place, and those were made to fit the old code."""
        restored = {self._merge.anchor(number) for number in self.live}
        for anchor, misfit in self._pairing.misfits.items():
            if anchor not in restored and not self._pairing.allows(self._files.setup[anchor]["path"]):
                self.problem(f"reshaped: {misfit}")

    def differs(self, path: str, how: str, description: str) -> None:
        self._pairing.differs(path, how, description)

    def problem(self, text: str) -> None:
        self.problems.append(text)

    def needs_trust(self, number: int, why: str) -> None:
        if not self._trusted:
            self.problem(
                f"untrusted: {self.nodes[number]['path']} {why}, so loading it needs allow_pickle=True"
            )

    def find_class(self, number: int, name: str) -> None:
        if name in self.found:
            return
        if not self._trusted:
            self.needs_trust(number, f"names {name}, which the given objects do not use")
        elif (found := names.find(name)) is ABSENT:
            self.problem(f"unknown: {self.nodes[number]['path']} needs {name}, which the code no longer has")
        else:
            self.found[name] = found

    def keeps_class(self, number: int) -> bool:
        """Whether the node has a live object, whose class training did not change."""
        node = self.nodes[number]
        if number not in self.live or node["kind"] != "module" or "origin" not in node:
            return number in self.live
        then = self._files.setup[node["origin"]]["class"]
        return then == node["class"] or class_name(type(self.live[number])) != then

    def class_of(self, number: int) -> Any:
        return (
            type(self.live[number]) if self.keeps_class(number) else self.found[self.nodes[number]["class"]]
        )

    def was_view(self, number: int) -> bool:
        """Whether the live array shares memory that the saved one no longer did."""
        partner = self._merge.partner(number)
        shares = partner is not None and "view" in self.now.nodes[partner]
        return shares and "view" not in self.nodes[number] and not self.filling

    def was_moved(self, number: int) -> bool:
        """Whether training moved the tensor to another device."""
        node = self.nodes[number]
        return "origin" in node and self._files.setup[node["origin"]]["device"] != node["device"]

    # Building

    def build(self, roots: dict[str, Any]) -> Any:
        """Returns the saved state of the global generators."""
        self.live[ROOTS] = roots
        kinds = {number: kind_named(self.nodes[number]["kind"]) for number in self.order}
        for number in self.order:
            if not kinds[number].immutable and "view" not in self.nodes[number]:
                self._guarded(number, self.object)
        self._finish_reads()
        for number in self.order:
            self._guarded(number, self._complete)
        return self._made.get(GENERATORS)

    def _guarded(self, number: int, action: Callable[[int], Any]) -> None:
        try:
            action(number)
        except (TuneResumeError, OSError, MemoryError):
            raise
        except Exception as error:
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

    def object(self, number: int) -> Any:
        if number not in self._made:
            kind, live = kind_named(self.nodes[number]["kind"]), self.live.get(number, ABSENT)
            if kind.immutable:
                self._made[number] = kind.make(live, number, self._parts(number), self)
            else:
                self._made[number] = kind.create(live, number, self)
        return self._made[number]

    def _parts(self, number: int) -> Parts:
        node = self.nodes[number]
        kind, slots = kind_named(node["kind"]), self._slots[number]
        parts = {label: self._value(value) for label, value in slots.items()}
        path = (
            self.now.nodes[partner]["path"]
            if (partner := self._merge.partner(number)) is not None
            else node["path"]
        )
        incomplete = any(value is ABSENT for value in parts.values())
        if number in self.live and "columns" not in node and (incomplete or self._skips(path + ".")):
            # What is left out keeps its live value.
            for label, value in kind.parts(self.live[number]).items():
                if parts.get(label) is ABSENT or (label not in parts and self._skips(join(path, label))):
                    parts[label] = value
        if not incomplete:
            return parts
        holds_place = number not in self.live or (kind.is_container and number != ROOTS)
        return {
            label: None if v is ABSENT else v for label, v in parts.items() if v is not ABSENT or holds_place
        }

    def _value(self, value: Any) -> Any:
        if isinstance(value, Live):
            number = target(value.value)
            if number is None:
                return (
                    ABSENT
                    if type(value.value) is dict and "row" in value.value
                    else values.decode(value.value)
                )
            return ABSENT if self.now.objects[number] is None else self.now.objects[number]
        if type(value) is list:
            return self.object(value[0])
        return self._row(value["row"]) if type(value) is dict and "row" in value else values.decode(value)

    def _holder(self, row: int) -> int:
        return self._packed[bisect_right(self._packed, (row, len(self.nodes))) - 1][1]

    def _row(self, row: int) -> Any:
        if row not in self._rows:
            holder = self._holder(row)
            for name in rows.classes_in(self.nodes[holder]["columns"]):
                self.find_class(holder, name)
            self.columns(holder)
        return self._rows[row]

    def columns(self, number: int) -> Columns:
        node = self.nodes[number]
        if "columns" in node and number not in self._columns:
            parts = _OnDemand(node["parts"], self._value)
            read = lambda index, memory: self.read(number, index, memory)  # noqa: E731
            unpacker = rows.Unpacker(self._rows, node["first_row"], parts, self.found, read, self._row)
            unpacker.make_rows(node["columns"])
            self._columns[number] = [unpacker.column(column) for column in node["columns"]]
        return self._columns.get(number, [])

    # Reading

    def read(self, number: int, index: int = 0, into: np.ndarray | None = None) -> np.ndarray:
        name = self.nodes[number]["data"][index]
        if (rebuilt := self._rebuilt.get(self._files.file_of[name])) is not None:
            if into is not None:
                into[:] = rebuilt
            return rebuilt
        into = np.empty(self._files.span(name)[1], np.uint8) if into is None else into
        self._files.read_into(name, into)
        return into

    def read_soon(self, number: int, into: Any) -> None:
        """The memory is filled, by several threads, before any object gets its parts."""
        name = self.nodes[number]["data"][0]
        if len(into) < PIECE // 16 or self._files.file_of[name] in self._rebuilt:
            self.read(number, into=into)
        else:
            self._reads.append((name, into))

    def _finish_reads(self) -> None:
        pieces = [
            (name, into[at : at + PIECE], at)
            for name, into in self._reads
            for at in range(0, len(into), PIECE)
        ]
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(lambda piece: self._files.read_into(*piece), pieces))


class _OnDemand(dict):
    """An item's node may refer to the rows before it, so it is made only when its turn comes."""

    def __init__(self, stored: dict[str, Any], decode: Callable[[Any], Any]) -> None:
        self._stored, self._decode = stored, decode

    def get(self, label: str, default: Any = None) -> Any:
        value = self._decode(self._stored.get(label))
        return None if value is ABSENT else value


def _classes_in_use(now: Walk) -> dict[str, Any]:
    """What may be built without trusting the file: these classes' instances are only data."""
    classes = [*_HARMLESS, *_BIT_GENERATORS, *now.packer.classes]
    if torch := sys.modules.get("torch"):
        layers = [
            cls
            for cls in vars(torch.nn).values()
            if isinstance(cls, type) and issubclass(cls, torch.nn.Module)
        ]
        classes += [torch.Tensor, torch.nn.Parameter, *layers]
    found = {class_name(cls): cls for cls in classes}
    for node, obj in zip(now.nodes, now.objects, strict=True):
        if obj is not None and node["kind"] == "named":
            found[node["name"]] = obj
        elif obj is not None and node["kind"] not in ("left_out", "pickle", "owner", "actor"):
            found[class_name(type(obj))] = type(obj)
    return found
