"""Every error that the package raises on purpose. docs/recovery.md says what to do about each message.

Each takes only a message, so that it survives being pickled from a worker to the driver.
"""


class TuneResumeError(Exception):
    """The base class of all the package's errors.

    Args:
        message: What was found, and what to do next.

    Example:
        >>> from tune_resume import TuneResumeError, load
        >>> try:
        ...     load("no/such/checkpoint", weights=[])
        ... except TuneResumeError as error:
        ...     print(type(error).__name__)
        CheckpointDamaged
    """


class CheckpointDamaged(TuneResumeError):
    """A checkpoint is missing, or its files are not the ones that were saved.

    Raised by `load`, `initialize_from` and a `restore` that you call. A trial that resumes falls back
    to an older checkpoint instead, with a warning.

    Args:
        message: The file, and what is wrong with it.

    Example:
        >>> from tune_resume import CheckpointDamaged, load
        >>> try:
        ...     load("no/such/checkpoint", weights=[])
        ... except CheckpointDamaged:
        ...     print("try another checkpoint")
        try another checkpoint
    """


class SaveFailed(TuneResumeError):
    """A checkpoint was not written. The earlier ones are intact.

    Raised when the disk is full, `save_checkpoint` fails, an actor does not answer, or the folder to
    save in is not empty.

    Args:
        message: The checkpoint and the cause.

    Example:
        >>> from tune_resume import ResumableTrainable, SaveFailed
        >>> trainable = ResumableTrainable()
        >>> saved = trainable.save("used_twice")
        >>> try:
        ...     trainable.save("used_twice")
        ... except SaveFailed:
        ...     print("pass a new folder")
        pass a new folder
    """


class UnsavableState(TuneResumeError):
    """An attribute or a tracked object cannot be saved, or cannot be restored in place.

    Raised after the first step, at a save, and by `Loop.track`. Keep the value in another form, or list
    it in `not_saved`.

    Args:
        message: Each such object by name, and what to do about it.

    Example:
        >>> from tune_resume import Loop, UnsavableState
        >>> try:
        ...     Loop("runs/unsavable", best_loss=0.5)
        ... except UnsavableState:
        ...     print("a number belongs in loop.state")
        a number belongs in loop.state
    """


class StateMismatch(TuneResumeError):
    """An intact checkpoint does not fit the objects that the code builds now.

    Raised by a restore, `initialize_from` and `load`. Go back to the code that saved the checkpoint, or
    list new attributes in `allow_missing`.

    Args:
        message: Each part that does not fit, and what has changed since the save.

    Example:
        >>> from tune_resume import Loop, StateMismatch
        >>> list(Loop("runs/mismatch", losses=[]).steps(1))
        [0]
        >>> try:
        ...     Loop("runs/mismatch", losses=[], rewards=[1.0]).restore()
        ... except StateMismatch:
        ...     print("the checkpoint has no rewards")
        the checkpoint has no rewards
    """


class StorageUnavailable(TuneResumeError):
    """The storage kept failing through all retries. What is stored there may well be intact.

    Raised by anything that reads or writes files. Fix the storage, then resume.

    Args:
        message: The path, and the storage's own error.

    Example:
        >>> from tune_resume import StorageUnavailable, load
        >>> try:  # doctest: +SKIP
        ...     load("s3://bucket/search/trial/checkpoint_000003", model=model)
        ... except StorageUnavailable:
        ...     print("try again later")
    """


class UnsupportedVersion(TuneResumeError):
    """A newer release wrote the files, or the installed Ray or torch lacks something that this one needs.

    Raised when such a file is read, before any trial starts on such a Ray, and before the first step on a
    torch older than 2.3.

    Args:
        message: The version that was found, and those that work.

    Example:
        >>> from tune_resume import UnsupportedVersion, load
        >>> try:  # doctest: +SKIP
        ...     load("downloads/checkpoint_000003", model=model)
        ... except UnsupportedVersion:
        ...     print("upgrade tune_resume")
    """


class CannotResume(TuneResumeError):
    """The search or the run cannot continue as it was started, so it stops instead of giving other results.

    Raised, for example, when the scheduler's arguments have changed, or another driver is using the folder.

    Args:
        message: The reason, and what to do next.

    Example:
        >>> from tune_resume import CannotResume, Loop
        >>> try:
        ...     Loop("runs/too_early").report({"loss": 1.0})
        ... except CannotResume:
        ...     print("call steps() or restore() first")
        call steps() or restore() first
    """


class TrialRestarted(TuneResumeError):
    """A trial reported an iteration that it had already passed.

    Raised only by a scheduler that was given `on_restart="raise"`. It stops the search.

    Args:
        message: The trial and the two iterations.

    Example:
        >>> from ray import tune
        >>> from tune_resume import SafeBOHB, TrialRestarted
        >>> try:  # doctest: +SKIP
        ...     tune.run(train, scheduler=SafeBOHB(on_restart="raise"), metric="loss", mode="min")
        ... except TrialRestarted as error:
        ...     print(error)
    """


class ResumeDiffers(TuneResumeError, AssertionError):
    """A resumed run differs from an uninterrupted one.

    Raised by `check_resume`. It is an `AssertionError` too, so test runners report it as a failed test.

    Args:
        message: The first step that differs, and the results and attributes that do.

    Example:
        >>> from tune_resume import ResumeDiffers, check_resume
        >>> try:  # doctest: +SKIP
        ...     check_resume(MyTrainable, {"lr": 0.01})
        ... except ResumeDiffers as error:
        ...     print(error)
    """
