"""The state of one trial: what `setup` built, what to save, and how to put it back."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tune_resume.checkpoint.manifest import FileEntry
from tune_resume.checkpoint.state_files import StateFiles, target
from tune_resume.checkpoint.verify import Verified
from tune_resume.errors import StateMismatch, UnsavableState
from tune_resume.state import gradients
from tune_resume.state.arrays import bytes_of, entry_alone
from tune_resume.state.build import Builder
from tune_resume.state.capture import SMALLEST_SHARED, Baseline, Capture
from tune_resume.state.generators import read_generators, write_generators
from tune_resume.state.merge import Merge
from tune_resume.state.pairing import Pairing, is_under
from tune_resume.state.remote import Remote
from tune_resume.state.staging import Staging
from tune_resume.state.walk import Walk
from tune_resume.storage.layout import OWN
from tune_resume.storage.sealed import plain

logger = logging.getLogger(__name__)


def _names(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)  # ("env") is an easy slip


def _inside(path: str, names: Iterable[str]) -> tuple[str, ...]:
    return tuple(name.removeprefix(f"{path}.") for name in names if name.startswith(f"{path}."))


class LiveState:
    """`roots` maps attribute names to objects. Unless `strict`, what cannot be saved is only a warning."""

    def __init__(
        self,
        not_saved: Iterable[str] = (),
        strict: bool = True,
        remote: Remote | None = None,
        owner: Any = None,
    ) -> None:
        self._not_saved, self._strict = frozenset(_names(not_saved)), strict
        self._remote, self._owner = remote, owner
        self._baseline = Baseline(self._walk({}, {}, None))
        self._roots: dict[str, Any] = {}
        self._rebuilt: dict[str, np.ndarray] = {}
        self._staging = Staging()
        self._warned: set[str] = set()

    def note_setup(self, roots: dict[str, Any]) -> None:
        gradients.watch()
        self._roots = dict(roots)
        self._baseline = Baseline(walk := self._walk(self._roots, {}, None))
        for number, path in self._actors(walk):
            self._call(walk, number, "note_setup", _inside(path, self._not_saved))

    def refusals(self, roots: dict[str, Any]) -> dict[str, str]:
        walk = self._walk(roots, {}, self._baseline.walk)
        for number, path in self._actors(walk):
            walk.refusals |= {
                f"{path}.{name}": why for name, why in self._call(walk, number, "refusals").items()
            }
        return walk.refusals

    def not_fillable(self, roots: dict[str, Any]) -> list[str]:
        """The names of the roots that a restore can only replace."""
        nodes = self._walk(roots, {}, None).nodes
        kinds = {
            label[1:]: (n := target(value)) and nodes[n]["kind"] for label, value in nodes[0]["parts"].items()
        }
        return [name for name, kind in kinds.items() if kind in (None, "pickle", "bytes")]

    def check(self, roots: dict[str, Any]) -> None:
        self._refuse(self.refusals(roots))

    def capture(self, roots: dict[str, Any], detached: bool = False) -> Capture:
        """Unless `detached`, the arrays are the live ones, so write them before training goes on."""
        capture, refusals = self.capture_what_can_be(roots)
        self._refuse(refusals)
        if detached:
            self._staging.detach(capture.arrays)
        return capture

    def capture_what_can_be(self, roots: dict[str, Any]) -> tuple[Capture, dict[str, str]]:
        generators, self._roots = read_generators(), dict(roots)
        walk = self._walk(roots, generators, self._baseline.walk)
        self._baseline.release_unreached(walk)
        capture = Capture(walk, self._baseline, generators)
        for number, path in self._actors(walk):
            files, pickled, refusals = self._call(walk, number, "capture")
            capture.add_actor(number, files, pickled)
            walk.refusals |= {f"{path}.{name}": why for name, why in refusals.items()}
        return capture, walk.refusals

    def can_do_without(self, name: str, entry: FileEntry) -> bool:
        """Whether a live array has the very bytes that a damaged file should have."""
        if entry.from_setup:
            for arrays in self._walk(self._roots, {}, self._baseline.walk).arrays.values():
                for array in arrays:
                    if (
                        0 < entry.size - array.nbytes < SMALLEST_SHARED
                        and entry_alone(array).hash == entry.hash
                    ):
                        self._rebuilt[entry.hash] = bytes_of(array).copy()
                        return True
        return False

    def restore(
        self,
        roots: dict[str, Any],
        verified: Verified,
        *,
        config: Mapping[str, Any] | None = None,
        allow_missing: Iterable[str] = (),
        only: Iterable[str] | None = None,
        allow_pickle: bool = True,
        then: Callable[[], None] | None = None,
        context: str = "",
    ) -> list[str]:
        """Restore in place, and return notes for the log. `then` runs before the generators are set."""
        listed, found, self._rebuilt = verified.manifest.files, self._rebuilt, {}
        rebuilt = {name.removeprefix(f"{OWN}/"): found[listed[name].hash] for name in verified.rebuilt}
        adapting = config is not None and (only is not None or plain(config) != verified.manifest.config)
        only = None if only is None else _names(only)
        plan = self.plan(
            roots, StateFiles.of(verified), adapting, _names(allow_missing), only, allow_pickle, rebuilt
        )
        if plan.problems:
            raise StateMismatch(_mismatch(verified, plan.problems, context, only is None))
        generators = plan.carry_out(roots)
        if then:
            then()
        if generators:
            write_generators(generators)
        mended = [
            f"{verified.source.name}/{name} is damaged; setup rebuilt it."
            for name in sorted(verified.rebuilt)
        ]
        return mended + plan.notes

    def plan(
        self,
        roots: dict[str, Any],
        files: StateFiles,
        adapting: bool,
        allow_missing: tuple[str, ...],
        only: tuple[str, ...] | None,
        trusted: bool,
        rebuilt: dict[str, np.ndarray],
    ) -> Plan:
        """Touches nothing, except to build a Keras model that is not built yet."""
        filling = only is not None
        now = self._walk(dict(roots), {}, None) if filling else self._baseline.walk

        def skips(path: str) -> bool:
            if path.endswith("."):  # is anything inside it skipped?
                return path == "." or any(name.startswith(path) for name in self._not_saved)
            if only is None or path in self._not_saved:
                return path in self._not_saved
            return not (is_under(path, only) or any(is_under(name, [path]) for name in only))

        pairing = Pairing(files.nodes if filling else files.setup, now.nodes, filling, skips, allow_missing)
        merge = Merge(files.nodes, files.setup, now.nodes, pairing, filling, adapting)
        builder = Builder(files, now, pairing, merge, trusted, skips, rebuilt, self._owner)
        if only is None:
            builder.check_replaced()
            self._baseline.changed.clear()
        else:
            pairing.require(only)
        plan = Plan(builder, list(builder.problems), pairing.notes + merge.notes)
        for number in builder.order:
            if files.nodes[number]["kind"] == "actor" and number in builder.live and self._remote:
                path, handle, inner = (
                    files.nodes[number]["path"],
                    builder.live[number],
                    files.of_actor(number),
                )
                data = {name: np.frombuffer(inner.read(name), np.uint8) for name in inner.names}
                part = None if only is None else _inside(path, only) if not is_under(path, only) else ("*",)
                arguments = (data, adapting, _inside(path, allow_missing), part, trusted)
                problems, notes = self._remote.call(handle, path, "plan", *arguments)
                if problems and pairing.allows(path):
                    plan.notes.append(pairing.notes[-1])
                    continue
                plan.problems += [problem.replace(": ", f": {path}.", 1) for problem in problems]
                plan.notes += [f"In {path}: {note}" for note in notes]
                plan.actors.append(lambda h=handle, p=path: self._remote.call(h, p, "carry_out"))  # type: ignore
        return plan

    def _walk(self, roots: dict[str, Any], generators: dict[str, Any], setup: Walk | None) -> Walk:
        return Walk(roots, generators, setup, self._not_saved, self._remote, self._owner)

    def _actors(self, walk: Walk) -> list[tuple[int, str]]:
        return [(number, node["path"]) for number, node in enumerate(walk.nodes) if node["kind"] == "actor"]

    def _call(self, walk: Walk, number: int, method: str, *arguments: Any) -> Any:
        assert self._remote
        return self._remote.call(walk.objects[number], walk.nodes[number]["path"], method, *arguments)

    def _refuse(self, refusals: dict[str, str]) -> None:
        lines = {path: f"{path} {why}, or list {path!r} in not_saved." for path, why in refusals.items()}
        if self._strict and lines:
            raise UnsavableState("\n".join(lines.values()))
        for path in lines.keys() - self._warned:
            logger.warning("Not saved automatically, so your save_checkpoint must see to it: %s", lines[path])
        self._warned.update(lines)


class Plan:
    def __init__(self, builder: Builder, problems: list[str], notes: list[str]) -> None:
        self._builder, self.problems, self.notes = builder, problems, notes
        self.actors: list[Callable[[], Any]] = []

    def carry_out(self, roots: dict[str, Any]) -> Any:
        """Returns the saved state of the global generators."""
        for restore_actor in self.actors:
            restore_actor()
        return self._builder.build(roots)


def _mismatch(verified: Verified, problems: list[str], context: str, resuming: bool) -> str:
    if resuming:
        advice = (
            "Resume with the code and config that saved it; or name the parts to do without in "
            "allow_missing; or start a new trial with initialize_from(path, only=...)."
        )
    else:
        advice = "Build the objects as the run that saved it did, or name fewer of them."
    listing = "".join(f"  {problem}\n" for problem in sorted(set(problems)))
    return (
        f"{verified.source} is intact, but does not fit what the code builds now. Nothing was loaded.\n"
        f"{listing}{context + chr(10) if context else ''}{advice} "
        f"`python -m tune_resume inspect {verified.source}` shows what it holds."
    )
