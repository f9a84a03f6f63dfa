"""The restore ladder: a trial's newest intact checkpoint, else the one before, else step 0, loudly."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from tune_resume.checkpoint.history import Identity, checkpoint_number, checkpoints, damaged_path
from tune_resume.checkpoint.manifest import Manifest, read_manifest
from tune_resume.checkpoint.verify import find_damage
from tune_resume.errors import CheckpointDamaged
from tune_resume.storage.path import StoragePath

# A store that has only just come back can answer "not found" for what it holds.
SECOND_LOOK_S = 2.0

Load = Callable[[StoragePath], Manifest | None]


@dataclass
class RestoreOutcome:
    checkpoint: StoragePath | None = None  # None for step 0
    manifest: Manifest | None = None  # None for a checkpoint from before this package, not yet loaded
    adopted: bool = False  # it is another trial's
    unreported: bool = False  # it is newer than any that Ray knows, so its result may have been missed
    passed_over: list[str] = field(default_factory=list)


class CheckpointSelector:
    """`pointer` is the checkpoint that Ray's records name, if any."""

    def __init__(
        self, trial: StoragePath, identity: Identity, pointer: StoragePath | None, config: dict[str, Any]
    ) -> None:
        self._trial, self._identity, self._pointer, self._config = trial, identity, pointer, config

    def likely_seed(self) -> int | None:
        """The seed of the checkpoint that `descend` will load, if that proves intact."""
        if (source := self._source()) and (manifest := _peek(source)):
            damage = find_damage(source, manifest)
            if all(manifest.files[item.name].from_setup for item in damage):
                return manifest.seed
        return newest.seed if (newest := self._newest()) else None

    def descend(self, load: Load) -> RestoreOutcome:
        """`load` verifies before it touches anything. Only damage leads down: other errors pass through."""
        landing = RestoreOutcome()
        if source := self._source():
            try:
                return RestoreOutcome(source, _twice_if_remote(load, source), adopted=True)
            except CheckpointDamaged as error:
                if self._newest() is None:
                    raise
                landing.passed_over.append(f"the checkpoint to take over, {source.parent.name}/{error}")
        known = self._pointer if self._pointer and self._pointer.parent.path == self._trial.path else None
        known_number = _number(known)
        found = checkpoints(self._trial)
        if known and all(_number(checkpoint) < known_number for checkpoint in found):
            landing.passed_over.append(f"{known.name} is missing")
        for checkpoint in found:
            if checkpoint.name in self._identity.unverified:
                if _number(checkpoint) != known_number:
                    continue  # only Ray's records know its iteration
                landing.checkpoint = checkpoint
                break
            try:
                landing.manifest = _twice_if_remote(lambda place: self._load_own(load, place), checkpoint)
            except CheckpointDamaged as error:
                checkpoint.move_to(aside := damaged_path(checkpoint))
                landing.passed_over.append(f"{error} (kept as {aside.name})")
            else:
                landing.checkpoint, landing.unreported = checkpoint, _number(checkpoint) > known_number
                break
        return landing

    def _load_own(self, load: Load, checkpoint: StoragePath) -> Manifest | None:
        if why := self._identity.ownership_error(read_manifest(checkpoint)):
            raise CheckpointDamaged(f"{checkpoint.name} {why}")
        return load(checkpoint)

    def _newest(self) -> Manifest | None:
        manifests = map(_peek, checkpoints(self._trial))
        return next((m for m in manifests if m and not self._identity.ownership_error(m)), None)

    def _source(self) -> StoragePath | None:
        """Another trial's checkpoint that this one was pointed at, and has not taken over yet."""
        if self._pointer is None or self._pointer.parent.path == self._trial.path:
            return None
        newest = self._newest()
        if newest and newest.origin and newest.config == self._config:
            source = _peek(self._pointer)
            if newest.origin["id"] == source.id if source else newest.origin["path"] == str(self._pointer):
                return None
        return self._pointer


def _number(checkpoint: StoragePath | None) -> int:
    number = checkpoint_number(checkpoint.name) if checkpoint else None
    return -1 if number is None else number


def _peek(checkpoint: StoragePath) -> Manifest | None:
    with suppress(CheckpointDamaged):  # `descend` reports it
        return read_manifest(checkpoint)
    return None


def _twice_if_remote(load: Load, checkpoint: StoragePath) -> Manifest | None:
    if not checkpoint.is_local:
        with suppress(CheckpointDamaged):
            return load(checkpoint)
        time.sleep(SECOND_LOOK_S)
    return load(checkpoint)
