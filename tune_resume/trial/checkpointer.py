"""Saves and restores one trial, for `ResumableTrainable` and `Loop` alike."""

import time
import uuid
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Protocol

from tune_resume.checkpoint.fallback import CheckpointSelector, RestoreOutcome
from tune_resume.checkpoint.history import (
    Identity,
    checkpoints,
    discard,
    ensure_identity,
    next_checkpoint,
    predates_package,
)
from tune_resume.checkpoint.manifest import Manifest, read_manifest
from tune_resume.checkpoint.verify import open_verified
from tune_resume.checkpoint.writer import CheckpointWriter
from tune_resume.errors import CheckpointDamaged, SaveFailed, TuneResumeError
from tune_resume.log import logger
from tune_resume.state.tracker import LiveState
from tune_resume.storage.path import StoragePath
from tune_resume.storage.records import to_json
from tune_resume.trial import provenance
from tune_resume.trial.progress import Progress

AUTOMATIC_SAVES_KEPT = 2  # so that the ladder has one to fall back on


class Subject(Protocol):
    """What is being trained."""

    name: str
    source_file: str
    config: Mapping[str, Any]
    seed: int
    state: LiveState
    allow_missing: Iterable[str]

    def roots(self) -> dict[str, Any]: ...
    def put(self, roots: dict[str, Any]) -> None: ...
    def write_own(self, folder: Path) -> dict[str, str] | None: ...
    def read_own(self, folder: Path, manifest: Manifest) -> None: ...
    def read_unverified(self, checkpoint: StoragePath) -> Progress | None: ...
    def set_up_again(self, seed: int) -> None: ...


class TrialCheckpointer:
    _described = False  # the size of the state is logged once a process

    def __init__(
        self, subject: Subject, folder: StoragePath | None, trial_id: str, pool: StoragePath | None
    ) -> None:
        """`folder` is the trial's. A trainable that is run by hand has none, and so no ladder."""
        self._subject, self.folder, self._pool = subject, folder, pool
        self.identity = ensure_identity(folder, trial_id) if folder else Identity(trial_id, uuid.uuid4().hex)
        self._parent: str | None = None
        self._origin: dict[str, Any] | None = None
        self._saved_at, self._saved_iteration = time.monotonic(), 0
        self._background: Future[None] | None = None
        self._news: dict[str, str] = {}
        self.skipped_start: tuple[StoragePath, Iterable[str] | None] | None = None
        self.undelivered: tuple[dict[str, Any], StoragePath] | None = None

    def ladder(self, pointer: StoragePath | None) -> CheckpointSelector:
        assert self.folder
        return CheckpointSelector(self.folder, self.identity, pointer, to_json(self._subject.config))

    def stamp(self, result: dict[str, Any], redelivered: bool = False) -> dict[str, Any]:
        """Add the package's keys. Every result has all of them, or progress.csv would get ragged rows."""
        news, self._news = {"resume_note": "", "restored_from": "", **self._news}, {}
        result.update(experiment_id=self.identity.experiment_id, redelivered=redelivered, **news)
        return result

    def resume(self, pointer: StoragePath | None) -> Progress | None:
        """Load what the ladder finds. None means step 0."""
        landing = self.ladder(pointer).descend(self._load_or_none)
        progress, self.undelivered = Progress(), None
        if manifest := landing.manifest:
            progress = Progress(manifest.training_iteration, manifest.counters, manifest.result)
        elif landing.checkpoint:
            progress = self._load_unverified(landing.checkpoint)
        self._saved_at, self._saved_iteration = time.monotonic(), progress.iteration
        if landing.passed_over:
            self._tell(landing, progress)
        if landing.checkpoint is None:
            return None
        self.skipped_start = None
        if landing.unreported and progress.result:
            self.undelivered = (dict(progress.result), landing.checkpoint)
        if landing.adopted:
            self._origin = {"how": "restore", "id": self._parent, "path": str(landing.checkpoint)}
            self._news["restored_from"] = str(landing.checkpoint)
            # At once, so that a crash cannot undo it even if the other trial prunes that checkpoint.
            progress.result = None
            self.save_next(progress, "automatic")
        return progress

    def restore(self, checkpoint: StoragePath) -> Progress:
        """Load this checkpoint or raise."""
        try:
            manifest = self._load_or_none(checkpoint)
        except CheckpointDamaged as error:
            raise CheckpointDamaged(
                f"{checkpoint.parent}/{error}. Nothing was loaded. Restore from another checkpoint."
            ) from None
        if manifest is None:
            return self._load_unverified(checkpoint)
        if self.folder is None:
            self.identity = Identity(self.identity.trial_id, manifest.experiment_id)
        return Progress(manifest.training_iteration, manifest.counters, manifest.result)

    def initialize_from(self, checkpoint: StoragePath, only: Iterable[str] | None) -> None:
        if self.folder and checkpoints(self.folder):
            self.skipped_start = (checkpoint, only)  # wanted after all if none of them proves intact
            return
        subject, roots = self._subject, self._subject.roots()
        names = tuple(roots) if only is None else (only,) if isinstance(only, str) else tuple(only)
        subject.state.note_setup(roots)
        with open_verified(checkpoint) as verified:
            context = self._changes_since(verified.manifest)
            subject.state.restore(roots, verified, config=subject.config, only=names, context=context)
        subject.put(roots)
        self.skipped_start = None
        self._origin = {"how": "initialize_from", "id": verified.manifest.id, "path": str(checkpoint)}

    def save_if_due(self, progress: Progress, every_s: float | None) -> None:
        """The timer's save. It commits in the background; a failure is raised by a later call."""
        if self._background and self._background.done():
            self.wait()
        due = every_s is not None and time.monotonic() - self._saved_at >= every_s
        if due and self.folder and self.is_behind(progress):
            self.save_next(progress, "automatic", background=True)

    def is_behind(self, progress: Progress) -> bool:
        return progress.iteration != self._saved_iteration

    def save_next(
        self, progress: Progress, reason: str, highest: int = -1, background: bool = False
    ) -> StoragePath:
        """Save in the trial's folder. `highest` is the highest checkpoint number in Ray's records."""
        assert self.folder
        self.wait()
        target = next_checkpoint(self.folder, highest)
        self.save(target, progress, reason, background)
        self._saved_at, self._saved_iteration = time.monotonic(), progress.iteration
        return target

    def save(
        self, target: StoragePath, progress: Progress, reason: str = "asked", background: bool = False
    ) -> None:
        self.wait()
        subject, manifest = self._subject, self._manifest(progress, reason)
        with ExitStack() as stack:
            stack.push(lambda _, error, __: self._explain(error, target, manifest))
            writer = stack.enter_context(CheckpointWriter(target, self._pool))
            capture = subject.state.capture(subject.roots(), detached=background)
            try:
                manifest.returned = subject.write_own(writer.folder)
            finally:
                capture.restore_generators()
            manifest.pickled = capture.pickled
            unfinished = stack.pop_all()

        def finish() -> None:
            with unfinished:
                writer.take_user_files()
                capture.write(writer)
                writer.commit(manifest)
            if not TrialCheckpointer._described:
                TrialCheckpointer._described = True
                logger.info("A checkpoint of %s holds %s", subject.name, capture.describe())
            self._prune()

        if background:
            pool = ThreadPoolExecutor(1, "tune_resume save")
            self._background = pool.submit(finish)
            self._background.add_done_callback(
                lambda f: logger.error("%s", e) if (e := f.exception()) else None
            )
            pool.shutdown(wait=False)
        else:
            finish()
        self._parent = manifest.id

    def wait(self) -> None:
        """For the background save, raising its failure."""
        pending, self._background = self._background, None
        if pending:
            pending.result()

    def finish(self) -> None:
        """Wait for the background save when the trial ends. It has logged its own failure."""
        if self._background:
            wait([self._background])

    def _manifest(self, progress: Progress, reason: str) -> Manifest:
        subject = self._subject
        return Manifest(
            self.identity.experiment_id,
            self.identity.trial_id,
            progress.iteration,
            reason=reason,
            seed=subject.seed,
            counters=to_json(progress.counters),
            result=to_json(progress.result and {k: v for k, v in progress.result.items() if k != "config"}),
            config=to_json(subject.config),
            class_name=subject.name,
            versions=provenance.versions(),
            git_commit=provenance.git_commit(subject.source_file),
            parent=self._parent,
            origin=self._origin,
        )

    def _explain(self, error: BaseException | None, target: StoragePath, manifest: Manifest) -> None:
        if isinstance(error, Exception) and not isinstance(error, TuneResumeError):
            raise SaveFailed(
                f"Trial {manifest.trial_id}: {target} (iteration {manifest.training_iteration}) was not "
                f"saved. {type(error).__name__}: {error}. The earlier checkpoints are whole; mend the "
                "cause, and resume from them."
            ) from error

    def _prune(self) -> None:
        # Each save moves a checkpoint one place down the list, so a look just past the kept ones finds all.
        for checkpoint in checkpoints(self.folder)[AUTOMATIC_SAVES_KEPT:][:2] if self.folder else ():
            with suppress(CheckpointDamaged):  # it stays, for the audit to report
                if read_manifest(checkpoint).reason == "automatic":
                    discard(checkpoint)

    def _load_or_none(self, checkpoint: StoragePath) -> Manifest | None:
        """None, with nothing loaded, for another folder's checkpoint from before this package."""
        subject = self._subject
        is_own = self.folder is not None and checkpoint.parent.path == self.folder.path
        if not is_own and predates_package(checkpoint):
            return None
        self.wait()
        if (seed := read_manifest(checkpoint).seed) != subject.seed:
            with open_verified(checkpoint, lambda _, entry: entry.from_setup):
                subject.set_up_again(seed)
        with open_verified(checkpoint, subject.state.can_do_without) as verified:
            manifest, roots = verified.manifest, subject.roots()

            def then() -> None:
                subject.put(roots)
                subject.read_own(verified.folder, manifest)

            notes = subject.state.restore(
                roots,
                verified,
                config=subject.config,
                allow_missing=subject.allow_missing,
                then=then,
                context=self._changes_since(manifest),
            )
        for note in notes:
            logger.warning("Trial %s: %s", self.identity.trial_id, note)
        self._parent, self._origin = manifest.id, manifest.origin
        return manifest

    def _load_unverified(self, checkpoint: StoragePath) -> Progress:
        progress = self._subject.read_unverified(checkpoint)
        if progress is None:
            raise CheckpointDamaged(
                f"{checkpoint} has no manifest, and {self._subject.name} has no load_checkpoint that could "
                "read it. If it is from before tune_resume, keep the old load_checkpoint in the class."
            )
        logger.warning("%s is from before tune_resume, so it was loaded unverified.", checkpoint)
        return progress

    def _changes_since(self, manifest: Manifest) -> str:
        subject = self._subject
        commit = provenance.git_commit(subject.source_file)
        return provenance.changes_since(manifest, to_json(subject.config), subject.name, commit)

    def _tell(self, landing: RestoreOutcome, progress: Progress) -> None:
        if landing.checkpoint:
            outcome = f"Resuming from {landing.checkpoint.name} (iteration {progress.iteration})"
        else:
            outcome = "No intact checkpoint is left, so it starts again from step 0"
        note = f"{'; '.join(landing.passed_over)}. {outcome}; later iterations will run again."
        self._news["resume_note"] = note
        logger.warning("CheckpointDamaged: trial %s, %s", self.identity.trial_id, note)
