"""Decides when a trial saves and what it resumes from, for `ResumableTrainable` and `Loop` alike.

`saver.py` writes a checkpoint, `checkpoint/fallback.py` picks the one to resume from, and `loader.py`
loads it.
"""

import time
import uuid
from typing import Any, NamedTuple, Protocol

from tune_resume.checkpoint.fallback import CheckpointSelector, Load, RestoreOutcome
from tune_resume.checkpoint.history import (
    Identity,
    checkpoint_number,
    checkpoints,
    ensure_identity,
    next_checkpoint,
    predates_package,
    remove_leftovers,
    temporary_folders,
)
from tune_resume.checkpoint.manifest import ASKED, AUTOMATIC, Manifest
from tune_resume.checkpoint.verify import Verified
from tune_resume.errors import CannotResume, CheckpointDamaged
from tune_resume.log import logger
from tune_resume.storage.configs import config_to_json
from tune_resume.storage.json_data import to_json
from tune_resume.storage.path import StoragePath
from tune_resume.trial import loader, provenance
from tune_resume.trial.progress import Progress
from tune_resume.trial.results import ReservedKeys, with_plain_numbers
from tune_resume.trial.saver import CheckpointSaver
from tune_resume.trial.source import StateSource, TrialInfo


class UnreportedResult(NamedTuple):
    """The result of a checkpoint that Ray does not know of. The driver may never have seen it."""

    result: dict[str, Any]
    checkpoint: StoragePath


class Selector(Protocol):
    """A `CheckpointSelector`, or one that picks for several ranks."""

    unfinished: list[StoragePath]

    def likely_manifest(self) -> Manifest | None: ...

    def load_newest_intact(self, load: Load) -> RestoreOutcome: ...


class TrialCheckpointer:
    def __init__(self, source: StateSource, trial: TrialInfo) -> None:
        self.folder = trial.folder
        self.saver = CheckpointSaver(source, trial)
        # After `resume`, the caller must act on these two if they are set.
        self.unreported_result: UnreportedResult | None = None
        self.deferred_initialize: loader.StartingPoint | None = (
            None  # put off, since the trial has checkpoints
        )

        self.resumed_from: Manifest | None = None  # what the last `resume` loaded
        self.warnings: list[str] = []  # about state that is not saved; each manifest records them

        self._source = source
        self._trial = trial
        if trial.folder:
            self._identity = ensure_identity(trial.folder, trial.trial_id)
        else:
            self._identity = Identity(trial.trial_id, uuid.uuid4().hex)
        # The `parent` and `origin` of the next manifest.
        self._parent: str | None = None
        self._origin: dict[str, Any] | None = None
        self._next_result_keys: dict[str, str] = {}
        self._next_number: int | None = None  # that a save may get, if no one else saves in the folder
        self._reserved_keys = ReservedKeys()
        self._leftovers: list[StoragePath] = []  # of killed saves, as `resume` found them
        self._timer_may_save = True
        self._mark_saved(0)

    def add_result_keys(self, result: dict[str, Any], redelivered: bool = False) -> dict[str, Any]:
        """Add the package's keys. Every result has all of them, so that progress.csv keeps its columns."""
        own_keys = {
            "experiment_id": self._identity.experiment_id,
            "redelivered": redelivered,
            "resume_note": self._next_result_keys.pop("resume_note", ""),
            "restored_from": self._next_result_keys.pop("restored_from", ""),
        }
        if not redelivered:  # a stored result has had them added once already
            self._reserved_keys.rename_users_values(result, own_keys)
        result.update(own_keys)
        return result

    # Saving

    def save_if_due(self, progress: Progress, every_s: float | None) -> None:
        """The timer's save. It is written in the background, so a later call raises its error."""
        self.saver.raise_if_failed()
        if self._timer_may_save and self._is_due(every_s) and self.has_unsaved_steps(progress):
            self.save_next(progress, AUTOMATIC, background=True)

    def announce_timer(self, result: dict[str, Any], every_s: float | None) -> None:
        """On an object store the driver must upload its log first: the steps up to a save never run again."""
        if self.folder and not self.folder.backend.can_append:
            result["save_follows"] = self._timer_may_save = self._is_due(every_s)

    def _is_due(self, every_s: float | None) -> bool:
        return (
            self.folder is not None and every_s is not None and time.monotonic() - self._saved_at >= every_s
        )

    def has_unsaved_steps(self, progress: Progress) -> bool:
        return progress.iteration != self.saved_iteration

    def save_next(
        self, progress: Progress, reason: str, rays_highest_number: int = -1, background: bool = False
    ) -> StoragePath:
        """Save in the trial's folder, under a number above any that the folder or Ray's records hold."""
        self.saver.wait()  # a background save takes its number only when it commits
        target = self._prepare_next_target(rays_highest_number)
        self.save(target, progress, reason, background)
        self._mark_saved(progress.iteration)
        return target

    def _prepare_next_target(self, rays_highest_number: int) -> StoragePath:
        assert self.saver.recent
        target = self.saver.recent.next_checkpoint(rays_highest_number)
        self._refuse_if_another_saved(target)
        self.remove_leftovers()
        return target

    def remove_leftovers(self) -> None:
        """Not part of `resume`: a process that only restores may be looking at another's save under way."""
        if self._leftovers:
            self.saver.wait()
            remove_leftovers(self._leftovers)
            self._leftovers = []

    def expect_to_be_the_only_writer(self) -> None:
        """From now on, refuse to save after a checkpoint that something else has put in the folder."""
        assert self.folder
        self._next_number = checkpoint_number(next_checkpoint(self.folder).name)

    def _refuse_if_another_saved(self, target: StoragePath) -> None:
        number = checkpoint_number(target.name)
        if self._next_number is None or number is None:
            return
        if number > self._next_number:
            raise CannotResume(
                f"Another Loop has saved in {self.folder} since this one restored, so this one stops, or "
                "their checkpoints would mix. Make a new Loop to continue from the newest checkpoint, or "
                "give each Loop a folder of its own."
            )
        self._next_number = number + 1

    def save(
        self, target: StoragePath, progress: Progress, reason: str = ASKED, background: bool = False
    ) -> None:
        self.saver.wait()
        manifest = self._new_manifest(progress, reason)
        self.saver.save(target, manifest, background)
        self._parent = manifest.id

    def _new_manifest(self, progress: Progress, reason: str) -> Manifest:
        result = progress.result
        if result is not None:
            result = with_plain_numbers({key: value for key, value in result.items() if key != "config"})
        return Manifest(
            experiment_id=self._identity.experiment_id,
            trial_id=self._identity.trial_id,
            training_iteration=progress.iteration,
            reason=reason,
            seed=self._source.seed,
            counters=to_json(progress.counters),
            result=to_json(result),
            config=config_to_json(self._trial.config),
            class_name=self._trial.class_name,
            versions=provenance.versions(),
            git_commit=provenance.git_commit(self._trial.source_file),
            parent=self._parent,
            origin=self._origin,
            warnings=list(self.warnings),
        )

    def _mark_saved(self, iteration: int) -> None:
        self._saved_at = time.monotonic()
        self.saved_iteration = iteration

    # Restoring

    def likely_seed(self, rays_checkpoint: StoragePath | None) -> int | None:
        """The seed of the checkpoint that `resume` will probably load, so that `setup` can use it."""
        if self.folder is None:
            return None
        manifest = self._selector(rays_checkpoint).likely_manifest()
        return manifest.seed if manifest else None

    def preview_resume(self, rays_checkpoint: StoragePath | None, verify: Load) -> RestoreOutcome:
        """Pick the checkpoint that `resume` will load, for a framework that reads its own files first.

        It changes nothing, so ranks that are not connected yet may all do it at once.
        """
        assert self.folder
        config = self._trial.config
        selector = CheckpointSelector(self.folder, self._identity, rays_checkpoint, config, read_only=True)
        return selector.load_newest_intact(verify)

    def resume(self, rays_checkpoint: StoragePath | None) -> Progress | None:
        """Load the trial's newest intact checkpoint. Returns None if there is none.

        `rays_checkpoint` is the one that Ray's records name, if any. It may be stale, or another trial's.
        """
        assert self.folder and self.saver.recent
        selector = self._selector(rays_checkpoint)
        outcome = selector.load_newest_intact(self._load_verified)
        self.saver.recent.forget()
        self._leftovers = selector.unfinished + temporary_folders(self.folder)
        self.unreported_result = None
        self.resumed_from = outcome.manifest
        if outcome.manifest:
            progress = _progress_in(outcome.manifest)
        elif outcome.checkpoint:
            progress = self._load_unverified(outcome.checkpoint)
        else:
            progress = Progress()
        self._mark_saved(progress.iteration)
        if outcome.skipped:
            self._warn_fallback(outcome, progress)
        if outcome.checkpoint is None:
            return None

        self.deferred_initialize = None
        if outcome.is_unknown_to_ray and progress.result:
            self.unreported_result = UnreportedResult(dict(progress.result), outcome.checkpoint)
        if outcome.is_from_another_trial:
            self._origin = {"how": "restore", "id": self._parent, "path": str(outcome.checkpoint)}
            self._next_result_keys["restored_from"] = str(outcome.checkpoint)
            progress.result = None  # it is the other trial's
            # Save now: after a crash, the other trial may have deleted that checkpoint.
            self.save_next(progress, AUTOMATIC)
        return progress

    def restore(self, checkpoint: StoragePath) -> Progress:
        """Load exactly this checkpoint, or raise. There is no fallback."""
        try:
            manifest = self._load_verified(checkpoint)
        except CheckpointDamaged as error:
            raise CheckpointDamaged(
                f"{checkpoint.parent}/{error}. Nothing was loaded. Restore from another checkpoint."
            ) from None
        if manifest is None:
            return self._load_unverified(checkpoint)
        if self.folder is None:
            self._identity = Identity(self._identity.trial_id, manifest.experiment_id)
        return _progress_in(manifest)

    def initialize_from(self, start: loader.StartingPoint) -> None:
        """Start a new trial from another run's objects. Put off if this trial has checkpoints."""
        if self._has_checkpoints():
            # It is still needed if none of them turns out to be intact.
            self.deferred_initialize = start
            return
        loaded = self._load_named(start)
        self.deferred_initialize = None
        self._origin = {"how": "initialize_from", "id": loaded.manifest.id, "path": str(loaded.source)}

    def _has_checkpoints(self) -> bool:
        return bool(self.folder and checkpoints(self.folder))

    def _load_all(self, checkpoint: StoragePath) -> Manifest:
        return loader.load_all(checkpoint, self._source, self._trial)

    def _load_named(self, start: loader.StartingPoint) -> Verified:
        return loader.load_named(start, self._source, self._trial)

    def _selector(self, rays_checkpoint: StoragePath | None) -> Selector:
        assert self.folder
        return CheckpointSelector(self.folder, self._identity, rays_checkpoint, self._trial.config)

    def _load_verified(self, checkpoint: StoragePath) -> Manifest | None:
        """Returns None, and loads nothing, for a checkpoint elsewhere that this package did not write."""
        is_in_own_folder = self.folder is not None and checkpoint.parent.path == self.folder.path
        if not is_in_own_folder and predates_package(checkpoint):
            return None
        self.saver.wait()
        manifest = self._load_all(checkpoint)
        self._parent = manifest.id
        self._origin = manifest.origin
        return manifest

    def _load_unverified(self, checkpoint: StoragePath) -> Progress:
        progress = self._source.load_unverified(checkpoint)
        logger.warning("%s is from before tune_resume, so it was loaded unverified.", checkpoint)
        return progress

    def _warn_fallback(self, outcome: RestoreOutcome, progress: Progress) -> None:
        if outcome.checkpoint:
            action = f"Resuming from {outcome.checkpoint.name} (iteration {progress.iteration})"
        else:
            action = "No intact checkpoint is left, so it starts again from step 0"
        note = f"{'; '.join(outcome.skipped)}. {action}; later iterations will run again."
        self._next_result_keys["resume_note"] = note
        logger.warning("CheckpointDamaged: trial %s, %s", self._identity.trial_id, note)


def _progress_in(manifest: Manifest) -> Progress:
    return Progress(manifest.training_iteration, manifest.counters, manifest.result)
