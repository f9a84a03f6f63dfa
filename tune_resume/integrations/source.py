"""What a callback saves, as a `StateSource`: a few objects, and the files that its framework writes."""

import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tune_resume.errors import CannotResume
from tune_resume.state.tracker import LiveState
from tune_resume.storage.layout import PACKAGE_DIR, RAY_METADATA
from tune_resume.storage.path import StoragePath
from tune_resume.trial.progress import Progress


class FrameworkSource:
    allow_missing: Iterable[str] = ()

    def __init__(self) -> None:
        self.seed = 0
        self.state = LiveState()
        self.objects: dict[str, Any] = {}
        self.saved_folder: Path | None = None  # of the checkpoint that the run resumes from
        self.write_files: Callable[[Path], None] = self._copy_saved_files

    def roots(self) -> dict[str, Any]:
        return dict(self.objects)

    def set_roots(self, roots: dict[str, Any]) -> None:
        """The objects are models, loaders and dicts, which are all restored in place."""

    def save_user_files(self, folder: Path) -> dict[str, str]:
        self.write_files(folder)
        return {"kind": "folder"}

    def load_user_files(self, folder: Path, returned: dict[str, str]) -> None:
        """The framework has read them from `saved_folder` already."""

    def load_unverified(self, checkpoint: StoragePath) -> Progress:
        raise not_from_callback(checkpoint)

    def set_up_again(self, seed: int) -> None:
        raise CannotResume(
            f"The newest intact checkpoint was made under seed {seed}, and this run was set up under "
            f"{self.seed}. Run it again: the next start uses the right one."
        )

    def _copy_saved_files(self, folder: Path) -> None:
        """For the save that makes another trial's checkpoint this trial's own."""
        assert self.saved_folder
        ours = shutil.ignore_patterns(PACKAGE_DIR, RAY_METADATA)
        shutil.copytree(self.saved_folder, folder, ignore=ours, dirs_exist_ok=True)


def not_from_callback(checkpoint: object) -> CannotResume:
    return CannotResume(
        f"{checkpoint} was not saved by this ResumeCallback. Finish that run with the code that began it, "
        "or use a new folder."
    )
