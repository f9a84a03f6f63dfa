"""Keeps the best model of Lightning's `ModelCheckpoint` through a resume.

`ModelCheckpoint` stores only paths. Its folder is a new one at each start under the default logger, it may be
on a machine that is gone, and a file is deleted as soon as there is a better one.
"""

import os
from pathlib import Path
from typing import Any

import fsspec

from tune_resume.log import logger


def save_best_models(trainer: Any, folder: Path) -> None:
    for number, callback in enumerate(trainer.checkpoint_callbacks):
        # With no `monitor`, the "best" model is just the latest one.
        if getattr(callback, "monitor", None) and callback.best_model_path:
            files, path = fsspec.url_to_fs(callback.best_model_path)
            # Not a hard link, because Lightning may write over the file.
            files.get_file(path, str(_best_copy(folder, number)))


def restore_best_models(trainer: Any, folder: Path, callback_states: dict[str, Any]) -> None:
    """Put each best model in today's `dirpath`, and point the states that Lightning will load at it."""
    for number, callback in enumerate(trainer.checkpoint_callbacks):
        state = callback_states.get(callback.state_key, {})
        if "best_k_models" in state:
            _move_state(state, callback.dirpath, _best_copy(folder, number))


def _move_state(state: dict[str, Any], dirpath: str, best_copy: Path) -> None:
    def moved(old_path: str) -> str:
        return os.path.join(dirpath, os.path.relpath(old_path, state["dirpath"]))

    def located(old_path: str) -> str:
        return moved(old_path) if old_path and _exists(moved(old_path)) else old_path

    if best_copy.exists():
        files, path = fsspec.url_to_fs(moved(state["best_model_path"]))
        files.makedirs(os.path.dirname(path), exist_ok=True)
        files.put_file(str(best_copy), path)
    for key in ("best_model_path", "kth_best_model_path", "last_model_path"):
        state[key] = located(state[key])
    state["best_k_models"] = {located(path): score for path, score in state["best_k_models"].items()}
    state["dirpath"] = dirpath
    if missing := [path for path in state["best_k_models"] if not _exists(path)]:
        logger.warning(
            "ModelCheckpoint lists files that are gone: %s. Only its best model is kept in a checkpoint.",
            ", ".join(missing),
        )


def _best_copy(folder: Path, number: int) -> Path:
    return folder / f"best-{number}.ckpt"


def _exists(url: str) -> bool:
    files, path = fsspec.url_to_fs(url)
    return bool(files.exists(path))
