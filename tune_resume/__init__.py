"""Ray Tune searches that survive dead processes and bad checkpoints."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tune_resume.errors import (
    CannotResume,
    CheckpointDamaged,
    ResumeDiffers,
    SaveFailed,
    StateMismatch,
    StorageUnavailable,
    TrialRestarted,
    TuneResumeError,
    UnsavableState,
    UnsupportedVersion,
)

if TYPE_CHECKING:
    from tune_resume.adapters.check import check_resume
    from tune_resume.adapters.hyperband import SafeBOHB, SafeHyperBand
    from tune_resume.adapters.loop import Loop
    from tune_resume.adapters.trainable import ResumableTrainable
    from tune_resume.adapters.wrapper import SafeScheduler
    from tune_resume.state.load import load

__version__ = "0.1.0"

# Imported on first use, so that `import tune_resume` pays for neither Ray nor torch.
_HOMES = {
    "Loop": "adapters.loop",
    "ResumableTrainable": "adapters.trainable",
    "SafeBOHB": "adapters.hyperband",
    "SafeHyperBand": "adapters.hyperband",
    "SafeScheduler": "adapters.wrapper",
    "check_resume": "adapters.check",
    "load": "state.load",
}

__all__ = [
    "CannotResume",
    "CheckpointDamaged",
    "Loop",
    "ResumableTrainable",
    "ResumeDiffers",
    "SafeBOHB",
    "SafeHyperBand",
    "SafeScheduler",
    "SaveFailed",
    "StateMismatch",
    "StorageUnavailable",
    "TrialRestarted",
    "TuneResumeError",
    "UnsavableState",
    "UnsupportedVersion",
    "check_resume",
    "load",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tune_resume' has no attribute {name!r}")
    return getattr(import_module(f"tune_resume.{_HOMES[name]}"), name)
