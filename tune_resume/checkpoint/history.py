"""A trial's folder: its identity, its numbered checkpoints, and those that were set aside."""

from __future__ import annotations

import re
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from tune_resume.checkpoint.manifest import SHOWN, Manifest, read_manifest
from tune_resume.errors import CheckpointDamaged
from tune_resume.storage.layout import IDENTITY, OWN, RAY_METADATA, SET_ASIDE_PREFIX
from tune_resume.storage.place import ABSENT, TEMPORARY_PREFIX, Place
from tune_resume.storage.sealed import BrokenSeal, seal, unseal

FORMAT = 1
_NUMBERED = re.compile(rf"({SET_ASIDE_PREFIX})?checkpoint_(\d+)")


@dataclass(frozen=True)
class Identity:
    trial_id: str
    experiment_id: str
    # Checkpoints that were here before the trial adopted this package. They have no manifest.
    unverified: list[str] = field(default_factory=list)

    def disowns(self, manifest: Manifest) -> str | None:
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


def read_identity(trial: Place) -> Identity | None:
    try:
        return Identity(**unseal((trial / IDENTITY).read(), FORMAT, trial / IDENTITY))
    except (*ABSENT, BrokenSeal, TypeError):
        return None


def checkpoints(trial: Place) -> list[Place]:
    """The folders that are named like checkpoints, newest first."""
    numbers = {name: n for name in trial.names() if (n := checkpoint_number(name)) is not None}
    return [trial / name for name in sorted(numbers, key=numbers.__getitem__, reverse=True)]


def next_checkpoint(trial: Place, highest_elsewhere: int = -1) -> Place:
    """A name that no checkpoint of this trial has had, here or in Ray's records."""
    numbers = [int(match[2]) for name in trial.names() if (match := _NUMBERED.match(name))]
    return trial / f"checkpoint_{max([highest_elsewhere, *numbers]) + 1:06d}"


def predates_package(checkpoint: Place) -> bool:
    """Whether it holds files, and no trace of this package."""
    names = checkpoint.names()
    shown = (checkpoint / RAY_METADATA).read() if RAY_METADATA in names else b""
    stamped = all(f'"{key}"'.encode() in shown for key in SHOWN)
    return bool(names) and OWN not in names and not stamped


def claim(trial: Place, trial_id: str) -> Identity:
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
    (trial / IDENTITY).write(seal(asdict(identity), FORMAT))
    return identity


def set_aside_place(checkpoint: Place) -> Place:
    """Where a damaged checkpoint goes. It is never deleted."""
    target = checkpoint.parent / f"{SET_ASIDE_PREFIX}{checkpoint.name}"
    return target.parent / f"{target.name}_{uuid.uuid4().hex[:6]}" if target.exists() else target


def discard(checkpoint: Place) -> None:
    """Delete a checkpoint so that a kill midway leaves nothing that looks like a damaged one."""
    if checkpoint.is_local:
        doomed = checkpoint.parent / f"{TEMPORARY_PREFIX}{uuid.uuid4().hex}"
        checkpoint.move_to(doomed)
        checkpoint = doomed
    checkpoint.remove()
