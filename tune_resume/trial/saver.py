"""Writes one checkpoint: capture the state, write the files, commit, and delete old automatic saves."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager

from tune_resume.checkpoint.manifest import Manifest
from tune_resume.checkpoint.recent import RecentCheckpoints
from tune_resume.checkpoint.writer import CheckpointWriter
from tune_resume.errors import SaveFailed, StorageUnavailable, TuneResumeError
from tune_resume.log import logger
from tune_resume.state.save.capture import Capture
from tune_resume.storage.path import StoragePath
from tune_resume.trial.source import StateSource, TrialInfo


class CheckpointSaver:
    """At most one save is under way at a time."""

    _has_logged_size = False  # shared by all instances, so that it is logged once in a process

    def __init__(self, source: StateSource, trial: TrialInfo) -> None:
        self._source = source
        self._trial = trial
        self.recent = RecentCheckpoints(trial.folder) if trial.folder else None
        self._background_save: Future[None] | None = None

    def save(self, target: StoragePath, manifest: Manifest, background: bool) -> None:
        """With `background`, return once the state is copied, and write that copy in another thread."""
        self.wait()
        with reporting_failure(target, manifest):
            writer = CheckpointWriter(target, self._trial.pool)
            try:
                capture = self._capture(writer, manifest, background)
            except BaseException:
                writer.close()
                raise
        if background:
            executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="tune_resume save")
            self._background_save = executor.submit(self._write, writer, capture, target, manifest)
            self._background_save.add_done_callback(_log_failure)
            executor.shutdown(wait=False)
        else:
            self._write(writer, capture, target, manifest)

    def wait(self) -> None:
        """Wait for the background save, and raise its error if it failed."""
        background_save = self._background_save
        self._background_save = None
        if background_save:
            background_save.result()

    def raise_if_failed(self) -> None:
        """Raise the error of a background save that has failed. Does not wait."""
        if self._background_save and self._background_save.done():
            self.wait()

    def wait_without_raising(self) -> None:
        """For when the trial ends. A background save that fails has already logged its error."""
        if self._background_save:
            wait([self._background_save])

    def _capture(self, writer: CheckpointWriter, manifest: Manifest, background: bool) -> Capture:
        """The part of a save that reads the user's objects, so that training must wait for it."""
        source = self._source
        capture = source.state.capture(source.roots(), detached=background)
        try:
            self._save_user_files(writer, manifest)
        finally:
            # The user's code may draw random numbers, and a save must not change the run.
            capture.restore_generators()
        manifest.pickled = capture.pickled
        return capture

    def _save_user_files(self, writer: CheckpointWriter, manifest: Manifest) -> None:
        manifest.returned = self._source.save_user_files(writer.folder)

    def _write(
        self, writer: CheckpointWriter, capture: Capture, target: StoragePath, manifest: Manifest
    ) -> None:
        with reporting_failure(target, manifest), writer:
            writer.add_user_files()
            capture.write(writer)
            writer.commit(manifest)
        if not CheckpointSaver._has_logged_size:
            CheckpointSaver._has_logged_size = True
            logger.info("A checkpoint of %s holds %s", self._trial.class_name, capture.describe())
        if self.recent:
            self.recent.prune_after(target)


@contextmanager
def reporting_failure(target: StoragePath, manifest: Manifest) -> Iterator[None]:
    """Turn a disk's errors, and any that is not one of the package's, into `SaveFailed`."""
    try:
        yield
    except Exception as error:
        is_disk_error = isinstance(error, StorageUnavailable) and target.backend.has_os_paths
        if isinstance(error, TuneResumeError) and not is_disk_error:
            raise
        cause = (error.__cause__ or error) if is_disk_error else error
        raise SaveFailed(
            f"Trial {manifest.trial_id}: {target} (iteration {manifest.training_iteration}) was not "
            f"saved. {type(cause).__name__}: {cause}. The earlier checkpoints are intact; fix the "
            "cause, and resume from them."
        ) from error


def _log_failure(background_save: Future[None]) -> None:
    if error := background_save.exception():
        logger.error("%s", error)
