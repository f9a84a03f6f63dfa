"""Records what a user's `save_checkpoint` returned, so that `load_checkpoint` gets it after a move too."""

import os
from pathlib import Path
from typing import Any

import cloudpickle

DICT_FILE = "_dict_checkpoint.pkl"  # Ray's name for it, so that a plain Trainable can read it too


def record_returned(returned: object, folder: Path) -> dict[str, str]:
    """The manifest's `returned` field. A dict is pickled into `folder`; a path is made relative to it."""
    if returned is None:
        return {"kind": "folder"}
    if isinstance(returned, dict):
        with (folder / DICT_FILE).open("wb") as file:
            cloudpickle.dump(returned, file)
        return {"kind": "dict"}
    if isinstance(returned, (str, os.PathLike)):
        return {
            "kind": "path",
            "path": _relative_path(os.fspath(returned), folder),
            "type": "str" if isinstance(returned, str) else "Path",
        }
    raise TypeError(f"save_checkpoint returned a {type(returned).__name__}; return None, a dict or a path")


def rebuild_returned(recorded: dict[str, str], folder: Path) -> Any:
    """The argument for `load_checkpoint`, for a checkpoint that is now in `folder`."""
    if recorded["kind"] == "dict":
        with (folder / DICT_FILE).open("rb") as file:
            return cloudpickle.load(file)
    relative = recorded.get("path", ".")
    path = str(folder) if relative == "." else os.path.join(folder, relative)
    return Path(path) if recorded.get("type") == "Path" else path


def infer_returned(folder: Path) -> dict[str, str]:
    """The `returned` field for a checkpoint that Ray wrote, which has no manifest."""
    return {"kind": "dict" if (folder / DICT_FILE).exists() else "folder"}


def _relative_path(returned: str, folder: Path) -> str:
    path = (folder / returned).resolve()
    folder = folder.resolve()
    is_inside = path.is_relative_to(folder)
    if is_inside and not os.path.isabs(returned):
        # It could also name a file in the working directory, so look for a file with that prefix here.
        is_inside = any(file.name.startswith(path.name) for file in path.parent.glob("*"))
    if not is_inside:
        raise ValueError(
            f"save_checkpoint returned {returned!r}, which is outside the checkpoint's folder, so a resume "
            "would not find it. Write every file inside the folder that save_checkpoint is given"
        )
    relative = path.relative_to(folder).as_posix()
    if returned.endswith(("/", os.sep)):
        relative += "/"  # the user's code may append a file name to it
    return relative
