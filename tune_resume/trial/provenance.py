"""What made a checkpoint: library versions and the git commit, and how they differ today."""

import functools
import os
import platform
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from tune_resume.checkpoint.manifest import Manifest

LIBRARIES = ("tune_resume", "ray", "numpy", "torch", "keras", "sklearn")


def versions() -> dict[str, str]:
    in_use = {name: getattr(sys.modules.get(name), "__version__", None) for name in LIBRARIES}
    return {"python": platform.python_version(), **{name: str(v) for name, v in in_use.items() if v}}


@functools.cache
def git_commit(source_file: str) -> str | None:
    """The commit of the repository that holds the training code, if there is one."""
    command = ["git", "-C", os.path.dirname(os.path.abspath(source_file)), "rev-parse", "HEAD"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None


def changes_since(saved: Manifest, config: Mapping[str, Any], class_name: str, commit: str | None) -> str:
    """For a mismatch error: the likely causes."""
    then = {"class": saved.class_name, "git commit": saved.git_commit, **saved.versions}
    now = {"class": class_name, "git commit": commit, **versions()}
    changes = [
        f"{name} {then[name]} -> {now[name]}" for name in then if now.get(name, then[name]) != then[name]
    ]
    for key in sorted({*saved.config, *config}):
        before, after = (repr(side[key]) if key in side else "absent" for side in (saved.config, config))
        if before != after:
            changes.append(f"config[{key!r}] {before} -> {after}")
    if not changes:
        return "Config, library versions and git commit are as they were at the save."
    return f"Changed since the save: {'; '.join(changes)}."
