"""The objects that a `Loop` tracks, and a framework's own checkpoint folder, as a `StateSource`."""

import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

from tune_resume.errors import CannotResume, UnsavableState
from tune_resume.log import logger
from tune_resume.state.tracker import LiveState
from tune_resume.storage.layout import PACKAGE_DIR, RAY_METADATA
from tune_resume.storage.path import StoragePath
from tune_resume.trial.progress import Progress
from tune_resume.trial.trainer_folders import warning_for


class HasState(Protocol):
    state: dict[str, Any]


class LoopSource:
    def __init__(self, loop: HasState, state: LiveState, allow_missing: Iterable[str]) -> None:
        self._loop = loop
        self.seed = 0
        self.state = state  # of the tracked objects
        self.allow_missing = allow_missing
        self.objects: dict[str, Any] = {}
        self.is_restored = False  # whether `Loop.restore` has run
        self.reported_folder: str | os.PathLike[str] | None = None  # from this step's `report(folder=...)`
        self.restored_folder: Path | None = None  # a copy of the one that the loaded checkpoint holds
        self._has_warned = False

    def roots(self) -> dict[str, Any]:
        return {**self.objects, "state": self._loop.state}

    def set_roots(self, roots: dict[str, Any]) -> None:
        replaced = [name for name, value in self.objects.items() if roots.get(name) is not value]
        if replaced:
            raise UnsavableState(
                f"{', '.join(replaced)} cannot be restored in place, so your variable would keep its old "
                f"value. Keep it in loop.state[{replaced[0]!r}], and read it from there."
            )
        self._loop.state = roots["state"]

    def save_user_files(self, folder: Path) -> dict[str, str] | None:
        user_folder = self.reported_folder
        if not user_folder and not self.is_restored:
            # This save is part of a restore: it copies another trial's checkpoint, with that one's folder.
            user_folder = self.restored_folder
        if user_folder is None:
            return None
        _copy_user_files(user_folder, folder)
        self._warn_once_about(folder)
        return {"kind": "folder"}

    def load_user_files(self, folder: Path, returned: dict[str, str]) -> None:
        # A copy, because frameworks write into the folder that they resume from. It lasts as long as `self`.
        self._temporary_folder = tempfile.TemporaryDirectory(prefix="tune_resume-")
        self.restored_folder = Path(self._temporary_folder.name)
        _copy_user_files(folder, self.restored_folder)
        self._warn_once_about(folder)

    def _warn_once_about(self, folder: Path) -> None:
        if not self._has_warned and (warning := warning_for(folder)):
            self._has_warned = True
            logger.warning("%s", warning)

    def load_unverified(self, checkpoint: StoragePath) -> Progress:
        raise CannotResume(
            f"{checkpoint} was not made by Loop, which cannot tell how to load it. Load it yourself "
            "before loop.steps(), in a new run."
        )

    def set_up_again(self, seed: int) -> None:
        raise CannotResume(
            f"The newest intact checkpoint was made under seed {seed}, and this run was set up under "
            f"{self.seed}. Run it again: the next start uses the right one."
        )


def _copy_user_files(source: str | os.PathLike[str], target: Path) -> None:
    not_the_users = shutil.ignore_patterns(PACKAGE_DIR, RAY_METADATA)
    shutil.copytree(source, target, ignore=not_the_users, dirs_exist_ok=True)
