"""Every error that the package raises on purpose. Each takes one message, so it crosses Ray whole."""


class TuneResumeError(Exception):
    """The base of the errors below."""


class CheckpointDamaged(TuneResumeError):
    """A checkpoint is missing, or its files are not the ones that were saved."""


class SaveFailed(TuneResumeError):
    """A checkpoint was not committed. The earlier ones are untouched."""


class UnsavableState(TuneResumeError):
    """An attribute cannot be saved."""


class StateMismatch(TuneResumeError):
    """An intact checkpoint does not fit the objects that the code builds now."""


class StorageUnavailable(TuneResumeError):
    """The storage kept failing. This says nothing about what is stored there."""


class UnsupportedVersion(TuneResumeError):
    """A stored format, or the installed Ray, is not one that this release can work with."""


class CannotResume(TuneResumeError):
    """Going on would not give the search that was started."""


class TrialRestarted(TuneResumeError):
    """A trial went back to an earlier iteration under `on_restart="raise"`."""


class ResumeDiffers(TuneResumeError, AssertionError):
    """`check_resume` found a resumed run that differs from a straight one."""
