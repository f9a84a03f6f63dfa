"""A trial's folder: its identity, its numbered checkpoints, and those that were set aside."""

from __future__ import annotations

import re
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from tune_resume.checkpoint.manifest import SHOWN, Manifest, read_manifest
from tune_resume.errors import CheckpointDamaged
from tune_resume.storage.layout import DAMAGED_PREFIX, IDENTITY, PACKAGE_DIR, RAY_METADATA
from tune_resume.storage.path import ABSENT, TEMPORARY_PREFIX, StoragePath
from tune_resume.storage.records import ChecksumError, decode_record, encode_record

FORMAT = 1
_NUMBERED = re.compile(rf"({DAMAGED_PREFIX})?checkpoint_(\d+)")


@dataclass(frozen=True)
class Identity:
    trial_id: str
    experiment_id: str
    # Checkpoints that were here before the trial adopted this package. They have no manifest.
    unverified: list[str] = field(default_factory=list)

    def ownership_error(self, manifest: Manifest) -> str | None:
        """Why a checkpoint in this trial's folder is foreign, if it is."""
        if (manifest.trial_id, manifest.experiment_id) == (self.trial_id, self.experiment_id):
            return None
        return (
            f"was saved by trial {manifest.trial_id} (experiment_id {manifest.experiment_id}); "
            f"its folder belongs to trial {self.trial_id} (experiment_id {self.experiment_id})"
        )


def checkpoint_number(name: str) -> int | None:
    """3 for `checkpoint_000003`; None for any other name, a set-aside checkpoint's too."""
    match = _NUMBERED.fullmatch(name)
    return int(match[2]) if match and not match[1] else None


def read_identity(trial: StoragePath) -> Identity | None:
    try:
        return Identity(**decode_record((trial / IDENTITY).read(), FORMAT, trial / IDENTITY))
    except (*ABSENT, ChecksumError, TypeError):
        return None


def checkpoints(trial: StoragePath) -> list[StoragePath]:
    """The folders that are named like checkpoints, newest first."""
    numbers = {name: n for name in trial.names() if (n := checkpoint_number(name)) is not None}
    return [trial / name for name in sorted(numbers, key=numbers.__getitem__, reverse=True)]


def next_checkpoint(trial: StoragePath, highest_elsewhere: int = -1) -> StoragePath:
    """A name that no checkpoint of this trial has had, here or in Ray's records."""
    numbers = [int(match[2]) for name in trial.names() if (match := _NUMBERED.match(name))]
    return trial / f"checkpoint_{max([highest_elsewhere, *numbers]) + 1:06d}"


def predates_package(checkpoint: StoragePath) -> bool:
    """Whether it holds files, and no trace of this package."""
    names = checkpoint.names()
    shown = (checkpoint / RAY_METADATA).read() if RAY_METADATA in names else b""
    stamped = all(f'"{key}"'.encode() in shown for key in SHOWN)
    return bool(names) and PACKAGE_DIR not in names and not stamped


def ensure_identity(trial: StoragePath, trial_id: str) -> Identity:
    """The trial's identity, made on first use. A lost identity file is rebuilt from the manifests."""
    identity = read_identity(trial)
    if identity and identity.trial_id == trial_id:
        return identity
    experiment_id, unverified = None, []
    if identity is None:
        for checkpoint in checkpoints(trial):
            if predates_package(checkpoint):
                unverified.append(checkpoint.name)
                continue
            with suppress(CheckpointDamaged):  # the restore ladder reports it
                if (manifest := read_manifest(checkpoint)).trial_id == trial_id:
                    experiment_id = experiment_id or manifest.experiment_id
    identity = Identity(trial_id, experiment_id or uuid.uuid4().hex, [] if experiment_id else unverified)
    (trial / IDENTITY).write(encode_record(asdict(identity), FORMAT))
    return identity


def damaged_path(checkpoint: StoragePath) -> StoragePath:
    """Where a damaged checkpoint goes. It is never deleted."""
    target = checkpoint.parent / f"{DAMAGED_PREFIX}{checkpoint.name}"
    return target.parent / f"{target.name}_{uuid.uuid4().hex[:6]}" if target.exists() else target


def discard(checkpoint: StoragePath) -> None:
    """Delete a checkpoint so that a kill midway leaves nothing that looks like a damaged one."""
    if checkpoint.is_local:
        doomed = checkpoint.parent / f"{TEMPORARY_PREFIX}{uuid.uuid4().hex}"
        checkpoint.move_to(doomed)
        checkpoint = doomed
    checkpoint.remove()
