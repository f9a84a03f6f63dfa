"""What a user's `save_checkpoint` returns, recorded so that `load_checkpoint` gets it back anywhere."""

import os
from pathlib import Path
from typing import Any

import cloudpickle

DICT_FILE = "_dict_checkpoint.pkl"  # Ray's name for it, so that a plain Trainable can read it too


def record(returned: object, folder: Path) -> dict[str, str]:
    if returned is None:
        return {"kind": "folder"}
    if isinstance(returned, dict):
        with (folder / DICT_FILE).open("wb") as file:
            cloudpickle.dump(returned, file)
        return {"kind": "dict"}
    if not isinstance(returned, (str, os.PathLike)):
        raise TypeError(
            f"save_checkpoint returned a {type(returned).__name__}; return None, a dict or a path"
        )
    text = os.fspath(returned)
    path, inside = (folder / text).resolve(), folder.resolve()
    # A relative path may as well be a file that was written in the working directory.
    names_a_file = os.path.isabs(text) or any(n.name.startswith(path.name) for n in path.parent.glob("*"))
    if not (path.is_relative_to(inside) and names_a_file):
        raise ValueError(
            f"save_checkpoint returned {text!r}, which is outside the checkpoint's folder, so a resume "
            "would not find it. Write every file inside the folder that save_checkpoint is given"
        )
    relative = path.relative_to(inside).as_posix() + "/" * text.endswith(("/", os.sep))
    return {"kind": "path", "path": relative, "type": "str" if isinstance(returned, str) else "Path"}


def replay(recorded: dict[str, str], folder: Path) -> Any:
    if recorded["kind"] == "dict":
        with (folder / DICT_FILE).open("rb") as file:
            return cloudpickle.load(file)
    relative = recorded.get("path", ".")
    path = str(folder) if relative == "." else os.path.join(folder, relative)
    return Path(path) if recorded.get("type") == "Path" else path


def guess(folder: Path) -> dict[str, str]:
    """For a checkpoint that Ray alone made."""
    return {"kind": "dict" if (folder / DICT_FILE).exists() else "folder"}
