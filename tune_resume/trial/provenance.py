"""The library versions and git commit that a checkpoint was saved with, and what has changed since."""

import functools
import os
import platform
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from tune_resume.checkpoint.manifest import Manifest
from tune_resume.storage.configs import changed_keys, config_to_json
from tune_resume.trial.source import TrialInfo

LIBRARIES = ("tune_resume", "ray", "numpy", "torch", "keras", "sklearn")


def versions() -> dict[str, str]:
    """Of Python, and of those libraries that this process has imported."""
    found = {"python": platform.python_version()}
    for library in LIBRARIES:
        version = getattr(sys.modules.get(library), "__version__", None)
        if version:
            found[library] = str(version)
    return found


@functools.cache
def git_commit(source_file: str) -> str | None:
    """The commit of the repository that holds the training code, if there is one."""
    command = ["git", "-C", os.path.dirname(os.path.abspath(source_file)), "rev-parse", "HEAD"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None


def changes_since(manifest: Manifest, trial: TrialInfo) -> str:
    """A sentence for a `StateMismatch` message that names the likely causes."""
    saved = {"class": manifest.class_name, "git commit": manifest.git_commit, **manifest.versions}
    current = {"class": trial.class_name, "git commit": git_commit(trial.source_file), **versions()}
    changes = []
    for name in saved:
        if name in current and current[name] != saved[name]:
            changes.append(f"{name} {saved[name]} -> {current[name]}")
    changes += config_changes(manifest, trial)
    if not changes:
        return "Config, library versions and git commit are as they were at the save."
    return f"Changed since the save: {'; '.join(changes)}."


def config_changes(manifest: Manifest, trial: TrialInfo) -> list[str]:
    before, after = config_to_json(manifest.config), config_to_json(trial.config)
    return [
        f"config[{key!r}] {_describe(before, key)} -> {_describe(after, key)}"
        for key in changed_keys(manifest.config, trial.config)
    ]


def _describe(config: Mapping[str, Any], key: str) -> str:
    return f"{config[key]!r:.200}" if key in config else "absent"
