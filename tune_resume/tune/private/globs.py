"""Lets Ray find its saved state in a folder whose name has brackets, such as `mlp[64, 64]`."""

import glob
import os
import pkgutil
from typing import Any

from tune_resume.tune.private import names


class _GlobInLiteralFolder:
    """The `glob` module, with the difference that only a path's last part is a pattern."""

    def glob(self, pattern: str, **options: Any) -> list[str]:
        folder, name = os.path.split(pattern)
        return glob.glob(os.path.join(glob.escape(folder), name), **options)

    iglob = glob

    def __getattr__(self, name: str) -> Any:
        return getattr(glob, name)


def escape_folder_names() -> None:
    """Ray joins the experiment's name to a pattern without escaping it. Call this before Ray resumes."""
    for entry in names.DRIVER_NAMES:
        if entry.why == names.ESCAPE_FOLDER and names.is_present(entry):
            setattr(pkgutil.resolve_name(entry.owner), entry.name, _GlobInLiteralFolder())
