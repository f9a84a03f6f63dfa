"""A trial's folder: whose it is, its numbered checkpoints, and how they are renamed and deleted."""

from __future__ import annotations

import re
import uuid
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field

from tune_resume.checkpoint.manifest import AUTOMATIC, RAY_METADATA_KEYS, Manifest, read_manifest
from tune_resume.errors import CheckpointDamaged, StorageUnavailable
from tune_resume.log import logger
from tune_resume.storage.layout import (
    DAMAGE_NOTE,
    DAMAGED_PREFIX,
    IDENTITY,
    MANIFEST,
    PACKAGE_DIR,
    RAY_METADATA,
)
from tune_resume.storage.local import is_out_of_space
from tune_resume.storage.path import ABSENT, TEMPORARY_PREFIX, StoragePath
from tune_resume.storage.records import (
    ChecksumError,
    decode_record,
    encode_record,
    field_names,
    refuse_unknown,
)
from tune_resume.storage.unfit import refuse_unfit_store

AUTOMATIC_SAVES_KEPT = 2  # so that there is one to fall back on
# Each save moves a checkpoint down the list by one, so there is no need to read every manifest.
CHECKPOINTS_SEEN_BY_PRUNING = AUTOMATIC_SAVES_KEPT + 2
_CHECKPOINT_NAME = re.compile(rf"(?P<damaged>{DAMAGED_PREFIX})?checkpoint_(?P<number>\d+)")


@dataclass(frozen=True)
class Identity:
    """Which trial a folder belongs to. The names of the fields are stored."""

    trial_id: str
    experiment_id: str
    # Checkpoints that were here before the trial began to use this package. They have no manifest.
    unverified: list[str] = field(default_factory=list)

    def ownership_error(self, manifest: Manifest) -> str | None:
        """None if this trial saved the checkpoint. Otherwise, text to follow the checkpoint's name."""
        if manifest.trial_id == self.trial_id and manifest.experiment_id == self.experiment_id:
            return None
        return (
            f"was saved by trial {manifest.trial_id} (experiment_id {manifest.experiment_id}); "
            f"its folder belongs to trial {self.trial_id} (experiment_id {self.experiment_id})"
        )


def read_identity(trial: StoragePath) -> Identity | None:
    """None if the identity file is missing or damaged. Raises `UnsupportedVersion` for a newer one."""
    file = trial / IDENTITY
    try:
        body = decode_record(file.read(), file)
        refuse_unknown("field", body, field_names(Identity), file)
        return Identity(**body)
    except (*ABSENT, ChecksumError, TypeError):
        return None


def ensure_identity(trial: StoragePath, trial_id: str) -> Identity:
    """The trial's identity, which is written on first use."""
    stored = read_identity(trial)
    if stored is None:
        refuse_unfit_store(trial)
        identity = _identity_from_checkpoints(trial, trial_id)
    elif stored.trial_id != trial_id:
        identity = Identity(trial_id, uuid.uuid4().hex)
    else:
        return stored
    (trial / IDENTITY).write(encode_record(asdict(identity)))
    return identity


def _identity_from_checkpoints(trial: StoragePath, trial_id: str) -> Identity:
    """Rebuild a lost identity from the newest of the trial's manifests, or make a new one."""
    unverified = []
    own_manifests = []
    for checkpoint in checkpoints(trial):
        if predates_package(checkpoint):
            unverified.append(checkpoint.name)
            continue
        with suppress(CheckpointDamaged):  # the resume reports it
            manifest = read_manifest(checkpoint)
            if manifest.trial_id == trial_id:
                own_manifests.append(manifest)
    if own_manifests:
        return Identity(trial_id, own_manifests[0].experiment_id)
    return Identity(trial_id, uuid.uuid4().hex, unverified)


def checkpoint_number(name: str) -> int | None:
    """3 for `checkpoint_000003`. None for any other name, including `damaged_checkpoint_000003`."""
    match = _CHECKPOINT_NAME.fullmatch(name)
    if match is None or match["damaged"]:
        return None
    return int(match["number"])


def checkpoints(trial: StoragePath) -> list[StoragePath]:
    """The folders that are named like checkpoints, newest first, but none that was set aside."""
    return checkpoints_among(trial, trial.names())


def checkpoints_among(trial: StoragePath, listed: Iterable[str]) -> list[StoragePath]:
    """`checkpoints`, from the names in the trial's folder."""
    numbers = {}
    names = set(listed)
    for name in sorted(names):
        number = checkpoint_number(name)
        if number is not None and not has_damage_note(name, names):
            numbers[name] = number
    newest_first = sorted(numbers, key=lambda name: numbers[name], reverse=True)
    return [trial / name for name in newest_first]


def has_damage_note(checkpoint_name: str, names_in_trial: Container[str]) -> bool:
    return DAMAGE_NOTE.format(checkpoint=checkpoint_name) in names_in_trial


def newest_if_trial_folder(path: StoragePath) -> StoragePath:
    """The newest checkpoint in a trial's or a `Loop`'s folder. Any other path is returned as it is."""
    if (path / IDENTITY).exists() and (found := checkpoints(path)):
        logger.info("%s holds a run, so its newest checkpoint, %s, is loaded.", path, found[0].name)
        return found[0]
    return path


def next_checkpoint(trial: StoragePath, rays_highest_number: int = -1) -> StoragePath:
    """A path with a number above any in the folder, damaged ones included, and any in Ray's records."""
    highest = rays_highest_number
    for name in trial.names():
        if match := _CHECKPOINT_NAME.match(name):
            highest = max(highest, int(match["number"]))
    return numbered(trial, highest + 1)


def numbered(trial: StoragePath, number: int) -> StoragePath:
    return trial / f"checkpoint_{number:06d}"


def is_taken(checkpoint: StoragePath) -> bool:
    """Whether a checkpoint has this path, or had it before it was found damaged."""
    return checkpoint.exists() or (checkpoint.parent / f"{DAMAGED_PREFIX}{checkpoint.name}").exists()


def predates_package(checkpoint: StoragePath) -> bool:
    """Whether it holds files but no trace of this package, so that a missing manifest is not damage."""
    names = checkpoint.names()
    if not names or PACKAGE_DIR in names:
        return False
    if RAY_METADATA not in names:
        return True
    metadata = (checkpoint / RAY_METADATA).read()
    has_our_keys = all(f'"{key}"'.encode() in metadata for key in RAY_METADATA_KEYS)
    return not has_our_keys


def damaged_path(checkpoint: StoragePath) -> StoragePath:
    """An unused path to rename a damaged checkpoint to. A damaged checkpoint is never deleted."""
    name = f"{DAMAGED_PREFIX}{checkpoint.name}"
    if (checkpoint.parent / name).exists():
        name += f"_{uuid.uuid4().hex[:6]}"
    return checkpoint.parent / name


def set_aside(checkpoint: StoragePath, problem: str, renamed: StoragePath | None = None) -> str:
    """Take a damaged checkpoint out of use, and keep its files. Returns what was done, for a message.

    An object store moves a file by copying it, which S3 refuses above 5 GiB. So there, and where a rename
    is blocked, a note is put beside the checkpoint.
    """
    if checkpoint.backend.renames_folders:
        renamed = renamed or damaged_path(checkpoint)
        with suppress(StorageUnavailable):
            checkpoint.move_to(renamed)
            return f"renamed to {renamed.name}"
    note = checkpoint.parent / DAMAGE_NOTE.format(checkpoint=checkpoint.name)
    note.write(f"{problem}\nResumes pass over {checkpoint.name} while this file is here.\n".encode())
    return f"marked by {note.name}"


def is_unfinished_upload(checkpoint: StoragePath) -> bool:
    """Whether this package began to save it on an object store, and wrote neither of the last two files."""
    if checkpoint.backend.renames_folders:
        return False
    names = checkpoint.names()
    is_ours = not names or PACKAGE_DIR in names
    return is_ours and RAY_METADATA not in names and not (checkpoint / MANIFEST).exists()


def temporary_folders(trial: StoragePath) -> list[StoragePath]:
    """The folders of saves and deletions that are under way, or that a kill has left."""
    folders = (entry.base_name for entry in trial.entries() if not entry.is_file)
    return [trial / name for name in folders if name.startswith(TEMPORARY_PREFIX)]


def remove_leftovers(folders: Iterable[StoragePath]) -> None:
    """Delete what killed saves have left. An upload that has been committed since stays."""
    for folder in folders:
        with _warning_if_not_deleted(folder):
            if folder.name.startswith(TEMPORARY_PREFIX) or is_unfinished_upload(folder):
                folder.remove()


@contextmanager
def _warning_if_not_deleted(folder: StoragePath) -> Iterator[None]:
    try:
        yield
    except StorageUnavailable as error:
        logger.warning(
            "%s is no longer needed, but could not be deleted (%s). Training goes on. If another program has "
            "one of its files open, close it; `python -m tune_resume gc` frees the space.",
            folder,
            error.__cause__,
        )


def prune_automatic_saves(newest_first: list[StoragePath]) -> None:
    """After a save, delete older automatic saves. Ray does not know of them, so it never would."""
    for checkpoint in newest_first[AUTOMATIC_SAVES_KEPT:CHECKPOINTS_SEEN_BY_PRUNING]:
        # A damaged one stays, for the audit to report.
        with suppress(CheckpointDamaged), _warning_if_not_deleted(checkpoint):
            if read_manifest(checkpoint).reason == AUTOMATIC:
                discard(checkpoint)


def discard(checkpoint: StoragePath) -> None:
    """Delete a checkpoint. Its commit is undone first, so that a kill midway leaves no damaged one."""
    if checkpoint.backend.renames_folders:
        renamed = checkpoint.parent / f"{TEMPORARY_PREFIX}{uuid.uuid4().hex}"
        try:
            checkpoint.move_to(renamed)
            checkpoint = renamed
        except StorageUnavailable as error:
            if not is_out_of_space(error):  # on a full disk even a rename can fail, and deleting must go on
                raise
    else:
        (checkpoint / MANIFEST).remove()
    checkpoint.remove()
