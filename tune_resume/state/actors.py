"""The side of a save or a restore that runs inside a trial's actor."""

import io
import logging
from typing import Any

import numpy as np

from tune_resume.checkpoint.manifest import FileEntry
from tune_resume.checkpoint.writer import Chunks
from tune_resume.state.format.document import StateFiles
from tune_resume.state.paths import as_names
from tune_resume.state.remote import Remote
from tune_resume.state.restore.policy import Policy
from tune_resume.state.restore.request import Request
from tune_resume.state.rng import set_rng_state
from tune_resume.state.tracker import LiveState
from tune_resume.storage.layout import PACKAGE_DIR

logger = logging.getLogger(__name__)

ATTRIBUTE = "_tune_resume_state"
Files = dict[str, np.ndarray]  # arrays of bytes, which Ray passes without a copy


class ActorState:
    """Lives on the actor as `ATTRIBUTE`. The trial's `LiveState` calls its methods through a `Remote`."""

    def __init__(self, instance: Any, remote: Remote | None, ray_prefix: str) -> None:
        """Attributes whose names start with `ray_prefix` are Ray's own, and are not saved."""
        self._instance, self._remote, self._ray_prefix = instance, remote, ray_prefix

    def roots(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self._instance).items()
            if name != ATTRIBUTE and not name.startswith(self._ray_prefix)
        }

    def note_setup(self, not_saved: tuple[str, ...], strict: bool) -> None:
        own = as_names(getattr(self._instance, "not_saved", ()))
        self._state = LiveState((*not_saved, *own), strict, remote=self._remote, owner=self._instance)
        self._state.note_setup(self.roots())

    def refusals(self) -> dict[str, str]:
        return self._state.refusals(self.roots())

    def capture(self) -> tuple[Files, list[str], dict[str, str]]:
        capture, refusals = self._state.capture_with_refusals(self.roots())
        writer = _MemoryWriter()
        capture.write(writer)
        return writer.files, capture.pickled, refusals

    def prepare(self, data: Files, policy: type[Policy], request: Request) -> tuple[list[str], list[str]]:
        """Returns the problems and the warnings."""
        files = {name: array.tobytes() for name, array in data.items()}
        stored = StateFiles(lambda name: io.BytesIO(files[name]), frozenset(files))
        self._prepared = self._state.prepare(self.roots(), stored, policy, request)
        return self._prepared.plan.problems, self._prepared.plan.warnings

    def apply(self) -> None:
        roots = self.roots()
        rng_state = self._state.apply(self._prepared, roots, {})
        del self._prepared
        for name in self.roots().keys() - roots.keys():
            del vars(self._instance)[name]
        vars(self._instance).update(roots)
        for warning in self._state.finish_restore(roots):
            logger.warning(warning)
        if rng_state:
            set_rng_state(rng_state)


class _MemoryWriter:
    def __init__(self) -> None:
        self.files: Files = {}

    def write(self, name: str, chunks: Chunks) -> None:
        self.files[name.removeprefix(f"{PACKAGE_DIR}/")] = np.frombuffer(b"".join(chunks()), np.uint8)

    def write_from_setup(self, name: str, chunks: Chunks, entry: FileEntry, is_input: bool) -> None:
        self.write(name, chunks)
