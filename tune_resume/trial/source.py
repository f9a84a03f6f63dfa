"""What the checkpointer needs from the thing that is trained: a `ResumableTrainable` or a `Loop`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from tune_resume.state.tracker import LiveState
from tune_resume.storage.path import StoragePath
from tune_resume.trial.progress import Progress


@dataclass(frozen=True)
class TrialInfo:
    """What stays the same for as long as a trial runs in this process."""

    trial_id: str
    folder: StoragePath | None  # None for a trainable that is run by hand, outside Tune
    pool: StoragePath | None  # the folder in which checkpoints share the arrays that `setup` built
    config: Mapping[str, Any]
    class_name: str
    source_file: str  # of the training code, to find its git commit


class StateSource(Protocol):
    """The user's objects, and the user's own save and load code."""

    seed: int  # the one that the objects were built with
    state: LiveState
    allow_missing: Iterable[str]

    def roots(self) -> dict[str, Any]:
        """The objects to save, by name."""

    def set_roots(self, roots: dict[str, Any]) -> None:
        """Accept the objects after a restore. Some may have been added, replaced or removed."""

    def save_user_files(self, folder: Path) -> dict[str, str] | None:
        """Let the user's code write in `folder`. Returns the manifest's `returned` field."""

    def load_user_files(self, folder: Path, returned: dict[str, str]) -> None:
        """Hand back what `save_user_files` wrote."""

    def load_unverified(self, checkpoint: StoragePath) -> Progress:
        """Load a checkpoint that was not written by this package, or raise."""

    def set_up_again(self, seed: int) -> None:
        """Build the objects anew with another seed, or raise."""
