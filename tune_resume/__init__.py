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
    from tune_resume.data.endless import batches
    from tune_resume.distributed.loop import DistributedLoop
    from tune_resume.loop import Loop
    from tune_resume.registration import register
    from tune_resume.state.load import load
    from tune_resume.testing.check_resume import check_resume
    from tune_resume.tune.driver.schedulers import SafeBOHB, SafeHyperBand, SafeScheduler
    from tune_resume.tune.worker.trainable import ResumableTrainable

__version__ = "0.2.0"

# The module of each name that is imported on first use, so that `import tune_resume` loads neither Ray
# nor torch.
_LAZY_MODULES = {
    "DistributedLoop": "distributed.loop",
    "Loop": "loop",
    "ResumableTrainable": "tune.worker.trainable",
    "SafeBOHB": "tune.driver.schedulers",
    "SafeHyperBand": "tune.driver.schedulers",
    "SafeScheduler": "tune.driver.schedulers",
    "batches": "data.endless",
    "check_resume": "testing.check_resume",
    "load": "state.load",
    "register": "registration",
}

__all__ = [
    "CannotResume",
    "CheckpointDamaged",
    "DistributedLoop",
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
    "batches",
    "check_resume",
    "load",
    "register",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'tune_resume' has no attribute {name!r}")
    module = import_module(f"tune_resume.{_LAZY_MODULES[name]}")
    return _with_public_path(getattr(module, name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _with_public_path(class_or_function: Any) -> Any:
    """Make pickles name it `tune_resume.X`, so that they still load after its module has moved."""
    class_or_function.__module__ = __name__
    return class_or_function


for _name in __all__:
    if _name not in _LAZY_MODULES:
        _with_public_path(globals()[_name])
