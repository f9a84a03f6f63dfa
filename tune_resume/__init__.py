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
    from tune_resume.state.load import load
    from tune_resume.testing.check_resume import check_resume
    from tune_resume.trial.loop import Loop
    from tune_resume.tune.driver.hyperband import SafeBOHB, SafeHyperBand
    from tune_resume.tune.driver.wrapper import SafeScheduler
    from tune_resume.tune.worker.trainable import ResumableTrainable

__version__ = "0.1.0"

# Imported on first use, so that `import tune_resume` pays for neither Ray nor torch.
_HOMES = {
    "Loop": "trial.loop",
    "ResumableTrainable": "tune.worker.trainable",
    "SafeBOHB": "tune.driver.hyperband",
    "SafeHyperBand": "tune.driver.hyperband",
    "SafeScheduler": "tune.driver.wrapper",
    "check_resume": "testing.check_resume",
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
