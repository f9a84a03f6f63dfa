"""The state of one trial: what `setup` built, what to save, and how to put it back."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tune_resume.checkpoint.manifest import FileEntry
from tune_resume.checkpoint.verify import Verified
from tune_resume.errors import StateMismatch, UnsavableState
from tune_resume.state import gradients
from tune_resume.state.arrays import bytes_of, entry_alone
from tune_resume.state.build import Builder
from tune_resume.state.capture import SMALLEST_SHARED, Baseline, Capture
from tune_resume.state.format.document import StateFiles
from tune_resume.state.plan import Plan
from tune_resume.state.reader import Reader
from tune_resume.state.remote import Remote
from tune_resume.state.request import Request, as_names, inside
from tune_resume.state.rng import get_rng_state, set_rng_state
from tune_resume.state.staging import Staging
from tune_resume.state.walk import Walk
from tune_resume.storage.layout import PACKAGE_DIR
from tune_resume.storage.records import to_json

logger = logging.getLogger(__name__)


class LiveState:
    """`roots` maps attribute names to objects. Unless `strict`, what cannot be saved is only a warning."""

    def __init__(
        self,
        not_saved: Iterable[str] = (),
        strict: bool = True,
        remote: Remote | None = None,
        owner: Any = None,
    ) -> None:
        self._not_saved, self._strict = as_names(not_saved), strict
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
        for _, handle, path in _actors(walk):
            self._call(handle, path, "note_setup", inside(path, self._not_saved))

    def refusals(self, roots: dict[str, Any]) -> dict[str, str]:
        walk = self._walk(roots, {}, self._baseline.walk)
        for _, handle, path in _actors(walk):
            walk.refusals |= {
                f"{path}.{name}": why for name, why in self._call(handle, path, "refusals").items()
            }
        return walk.refusals

    def check(self, roots: dict[str, Any]) -> None:
        self.refuse(self.refusals(roots))

    def capture(self, roots: dict[str, Any], detached: bool = False) -> Capture:
        """Unless `detached`, the arrays are the live ones, so write them before training goes on."""
        capture, refusals = self.capture_what_can_be(roots)
        self.refuse(refusals)
        if detached:
            self._staging.detach(capture.arrays)
        return capture

    def capture_what_can_be(self, roots: dict[str, Any]) -> tuple[Capture, dict[str, str]]:
        generators, self._roots = get_rng_state(), dict(roots)
        walk = self._walk(roots, generators, self._baseline.walk)
        self._baseline.release_unreached(walk)
        capture = Capture(walk, self._baseline, generators)
        for number, handle, path in _actors(walk):
            files, pickled, refusals = self._call(handle, path, "capture")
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
        rebuilt = {
            name.removeprefix(f"{PACKAGE_DIR}/"): found[listed[name].hash] for name in verified.rebuilt
        }
        filling, names = only is not None, None if only is None else as_names(only)
        adapting = config is not None and (filling or to_json(config) != verified.manifest.config)
        request = Request(filling, adapting, allow_pickle, names, as_names(allow_missing), ())
        plan, carry_out = self.prepare(roots, StateFiles.of(verified), request, rebuilt)
        if plan.problems:
            raise StateMismatch(_mismatch(verified, plan.problems, context, filling))
        generators = carry_out(roots)
        if then:
            then()
        if generators:
            set_rng_state(generators)
        return [
            f"{verified.source.name}/{PACKAGE_DIR}/{name} is damaged; setup rebuilt it." for name in rebuilt
        ] + plan.notes

    def prepare(
        self, roots: dict[str, Any], files: StateFiles, request: Request, rebuilt: dict[str, np.ndarray]
    ) -> tuple[Plan, Callable[[dict[str, Any]], Any]]:
        """Touches nothing, except to build a Keras model that is not built yet.

        The function carries the plan out, and returns the saved state of the global generators.
        """
        now = self._walk(dict(roots), {}, None) if request.filling else self._baseline.walk
        for name in roots if request.filling else ():
            files.lift(name)
        plan = Plan(files, now, replace(request, not_saved=self._not_saved))
        held = [n for n in plan.order if files.nodes[n]["kind"] == "actor" and n in plan.live]
        actors = [n for n in held if self._prepare_actor(plan, n, files.of_actor(n))]

        def carry_out(roots: dict[str, Any]) -> Any:
            self._baseline.changed.clear()
            for number in actors:
                self._call(plan.live[number], files.nodes[number]["path"], "carry_out")
            return Builder(plan, Reader(files, rebuilt), self._owner).build(roots)

        return plan, carry_out

    def _prepare_actor(self, plan: Plan, number: int, files: StateFiles) -> bool:
        path = plan.nodes[number]["path"]
        data = {name: np.frombuffer(files.read(name), np.uint8) for name in files.names}
        problems, notes = self._call(plan.live[number], path, "prepare", data, plan.request.for_actor(path))
        if problems and plan.pairing.allows(path):
            return False
        plan.problems += [problem.replace(": ", f": {path}.", 1) for problem in problems]
        plan.notes += [f"In {path}: {note}" for note in notes]
        return True

    def _walk(self, roots: dict[str, Any], generators: dict[str, Any], setup: Walk | None) -> Walk:
        return Walk(roots, generators, setup, self._not_saved, self._remote, self._owner)

    def _call(self, handle: Any, path: str, method: str, *arguments: Any) -> Any:
        assert self._remote
        return self._remote.call(handle, path, method, *arguments)

    def refuse(self, refusals: dict[str, str]) -> None:
        lines = {
            path: f"{path} {why}, or list {path!r} in not_saved."
            for path, why in refusals.items()
            if path not in self._not_saved
        }
        if self._strict and lines:
            raise UnsavableState("\n".join(lines.values()))
        for path in lines.keys() - self._warned:
            logger.warning("Not saved automatically, so your save_checkpoint must see to it: %s", lines[path])
        self._warned.update(lines)


def _actors(walk: Walk) -> list[tuple[int, Any, str]]:
    return [
        (n, walk.objects[n], node["path"]) for n, node in enumerate(walk.nodes) if node["kind"] == "actor"
    ]


def _mismatch(verified: Verified, problems: list[str], context: str, filling: bool) -> str:
    if not filling:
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
