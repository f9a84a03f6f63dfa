"""Picks what a trial resumes from: its newest intact checkpoint, else the one before, else nothing."""

import functools
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tune_resume.checkpoint.history import (
    Identity,
    checkpoint_number,
    checkpoints,
    is_unfinished_upload,
    set_aside,
)
from tune_resume.checkpoint.manifest import Manifest, read_manifest
from tune_resume.checkpoint.verify import find_damage
from tune_resume.errors import CheckpointDamaged, StorageUnavailable
from tune_resume.storage.configs import changed_keys
from tune_resume.storage.path import StoragePath

# An object store that has just recovered can answer "not found" for a file that it holds. So a remote
# checkpoint that looks damaged is tried once more, after this long.
REMOTE_RECHECK_S = 2.0

# Verifies a checkpoint, then loads it. Returns None, and loads nothing, if this package did not write it.
# It may raise `CheckpointDamaged` only about that checkpoint, and only before it has changed anything.
Load = Callable[[StoragePath], Manifest | None]


@dataclass
class RestoreOutcome:
    checkpoint: StoragePath | None = None  # None if the trial starts from step 0
    manifest: Manifest | None = None  # None if this package did not write it; the caller must then load it
    is_from_another_trial: bool = False  # as after a PBT exploit
    is_unknown_to_ray: bool = False  # newer than Ray's records, so the driver may have missed its result
    skipped: list[str] = field(default_factory=list)  # what was wrong with each one that was not used


class CheckpointSelector:
    """The trial's folder decides. `rays_checkpoint`, the one that Ray's records name, can be stale."""

    def __init__(
        self,
        folder: StoragePath,
        identity: Identity,
        rays_checkpoint: StoragePath | None,
        config: Mapping[str, Any],
        read_only: bool = False,
    ) -> None:
        self._folder = folder
        self._identity = identity
        self._config = config
        self._read_only = read_only  # if so, damaged checkpoints are passed over, and not set aside
        self.unfinished: list[StoragePath] = []  # uploads that `load_newest_intact` passed over
        # Ray's checkpoint is either this trial's own, or another trial's that this one is to copy.
        self._recorded: StoragePath | None = None
        self._other_trials: StoragePath | None = None
        if rays_checkpoint and rays_checkpoint.parent.path == folder.path:
            self._recorded = rays_checkpoint
        else:
            self._other_trials = rays_checkpoint

    def likely_manifest(self) -> Manifest | None:
        """That of the checkpoint that `load_newest_intact` will load, if that one is intact."""
        to_copy = self._checkpoint_to_copy()
        manifest = _manifest_or_none(to_copy) if to_copy else None
        if to_copy and manifest:
            damage = find_damage(to_copy, manifest)
            if all(manifest.files[item.name].from_setup for item in damage):  # `setup` may rebuild those
                return manifest
        return self._newest_own_manifest()

    def load_newest_intact(self, load: Load) -> RestoreOutcome:
        """Only `CheckpointDamaged` leads to an older checkpoint. Any other error is passed on."""
        skipped = []
        if to_copy := self._checkpoint_to_copy():
            try:
                return RestoreOutcome(to_copy, _load_with_recheck(load, to_copy), is_from_another_trial=True)
            except CheckpointDamaged as error:
                if self._newest_own_manifest() is None:
                    raise
                skipped.append(f"the checkpoint to copy, {to_copy.parent.name}/{error}")

        newest_first = checkpoints(self._folder)
        recorded_number = _number(self._recorded)
        if self._recorded and all(_number(checkpoint) < recorded_number for checkpoint in newest_first):
            skipped.append(f"{self._recorded.name} is missing")

        load_if_own = functools.partial(self._load_if_own, load)
        for checkpoint in newest_first:
            if checkpoint.name in self._identity.unverified:
                # It has no manifest, so it is usable only if Ray's records give its iteration.
                if _number(checkpoint) == recorded_number:
                    return RestoreOutcome(checkpoint, skipped=skipped)
                continue
            try:
                manifest = _load_with_recheck(load_if_own, checkpoint)
            except CheckpointDamaged as error:
                if _number(checkpoint) > recorded_number and is_unfinished_upload(checkpoint):
                    self.unfinished.append(checkpoint)
                elif not self._read_only:
                    skipped.append(f"{error} ({_try_to_set_aside(checkpoint, error)})")
                continue
            is_unknown_to_ray = _number(checkpoint) > recorded_number
            return RestoreOutcome(checkpoint, manifest, is_unknown_to_ray=is_unknown_to_ray, skipped=skipped)
        return RestoreOutcome(skipped=skipped)

    def _load_if_own(self, load: Load, checkpoint: StoragePath) -> Manifest | None:
        if problem := self._identity.ownership_error(read_manifest(checkpoint)):
            raise CheckpointDamaged(f"{checkpoint.name} {problem}")
        return load(checkpoint)

    def _newest_own_manifest(self) -> Manifest | None:
        for checkpoint in checkpoints(self._folder):
            manifest = _manifest_or_none(checkpoint)
            if manifest and not self._identity.ownership_error(manifest):
                return manifest
        return None

    def _checkpoint_to_copy(self) -> StoragePath | None:
        """Another trial's checkpoint that Ray named, unless this trial has already copied it."""
        if self._other_trials is None or self._has_copied(self._other_trials):
            return None
        return self._other_trials

    def _has_copied(self, checkpoint: StoragePath) -> bool:
        newest = self._newest_own_manifest()
        if newest is None or not newest.origin or changed_keys(newest.config, self._config):
            return False
        manifest = _manifest_or_none(checkpoint)
        if manifest is None:  # the other trial may have deleted it since
            return newest.origin["path"] == str(checkpoint)
        return newest.origin["id"] == manifest.id


def _try_to_set_aside(checkpoint: StoragePath, damage: CheckpointDamaged) -> str:
    """The one before it is loaded even from a folder that cannot be written."""
    try:
        return set_aside(checkpoint, str(damage))
    except StorageUnavailable as error:
        return f"left as it is: {error.__cause__}"


def _number(checkpoint: StoragePath | None) -> int:
    """The number in the checkpoint's name, or -1, which is below every number."""
    number = checkpoint_number(checkpoint.name) if checkpoint else None
    return -1 if number is None else number


def _manifest_or_none(checkpoint: StoragePath) -> Manifest | None:
    try:
        return read_manifest(checkpoint)
    except CheckpointDamaged:  # `load_newest_intact` reports it
        return None


def _load_with_recheck(load: Load, checkpoint: StoragePath) -> Manifest | None:
    try:
        return load(checkpoint)
    except CheckpointDamaged:
        if not checkpoint.backend.may_lag:
            raise
    time.sleep(REMOTE_RECHECK_S)
    return load(checkpoint)
