"""Verify each checkpoint in a trial's folder, and classify what failed saves and restores left there."""

import re
from dataclasses import dataclass
from enum import Enum, auto

from tune_resume.audit.read.field_types import check_field_types
from tune_resume.audit.read.files import ACCESS_ERRORS, Listing, Malformed, describe_error, list_tree
from tune_resume.checkpoint.history import Identity, checkpoint_number, has_damage_note
from tune_resume.checkpoint.manifest import Manifest, read_manifest
from tune_resume.checkpoint.verify import find_damage
from tune_resume.errors import CheckpointDamaged, UnsupportedVersion
from tune_resume.storage.layout import DAMAGED_PREFIX, MANIFEST, PACKAGE_DIR
from tune_resume.storage.path import TEMPORARY_PREFIX, StoragePath

TUNE_METADATA = ".tune_metadata"  # older Rays save it with each checkpoint, and cannot restore without it
# Ray 0.x pauses and resumes a trial through these folders, and removes them only if all went well.
_RAY_SAVE_DIR = re.compile(r"tmp\w*save_to_object")
_RAY_RESTORE_DIR = re.compile(r"tmp\w*restore_from_object")


class Condition(Enum):
    INTACT = auto()
    UNVERIFIED = auto()  # it has no hashes, and nothing is visibly wrong
    REBUILDABLE = auto()  # only files that `setup` can build again are damaged
    DAMAGED = auto()
    FOREIGN = auto()  # another trial saved it
    NO_METADATA = auto()
    UNREADABLE = auto()
    TOO_NEW = auto()
    HAS_BAD_LINK = auto()
    # The rest are folders that a trial never restores from.
    MARKED_DAMAGED = auto()  # renamed to damaged_checkpoint_*, or with a note of that name beside it
    SAVE_UNFINISHED = auto()
    SAVE_FAILED = auto()
    RESTORE_FAILED = auto()


USABLE = (Condition.INTACT, Condition.UNVERIFIED, Condition.REBUILDABLE)


@dataclass(slots=True)
class CheckpointInfo:
    """A checkpoint, or a folder that a failed save or restore left behind."""

    name: str
    condition: Condition
    problem: str = ""  # what is wrong, as a sentence that names the folder
    size: int = 0  # without the files that it shares with other checkpoints
    number: int | None = None  # None for a folder that a trial never restores from
    needs_manifest: bool = False  # this package saved it, not stock Ray
    iteration: int | None = None
    is_automatic: bool = False  # the trial saved it without Ray asking
    pool_hashes: frozenset[str] = frozenset()  # of its files that are shared through the pool


@dataclass(frozen=True)
class OwningTrial:
    """What the rest of the trial's folder says about its checkpoints."""

    trial_id: str | None
    identity: Identity | None
    listing: Listing
    needs_tune_metadata: bool


def is_checkpoint_dir(name: str) -> bool:
    """Whether it is named like a checkpoint, or like what a failed save or restore leaves."""
    return (
        checkpoint_number(name) is not None
        or name.startswith((TEMPORARY_PREFIX, f"{DAMAGED_PREFIX}checkpoint_"))
        or bool(_RAY_SAVE_DIR.fullmatch(name) or _RAY_RESTORE_DIR.fullmatch(name))
    )


def needs_manifest(folder: StoragePath, contents: Listing, identity: Identity | None) -> bool:
    """Whether this package saved the checkpoint. `identity` is that of the trial whose folder it is in."""
    if PACKAGE_DIR in contents.folders:
        return True
    return identity is not None and folder.name not in identity.unverified


def read_valid_manifest(folder: StoragePath) -> Manifest:
    """Like `read_manifest`, but a field of the wrong type also raises `CheckpointDamaged`."""
    manifest = read_manifest(folder)
    try:
        for record in (manifest, *manifest.files.values()):
            check_field_types(record)
    except Malformed as error:
        raise CheckpointDamaged(f"{folder.name}/{MANIFEST} {error}") from None
    return manifest


def read_checkpoint(
    folder: StoragePath, root: StoragePath, trial: OwningTrial, quick: bool
) -> CheckpointInfo:
    info = CheckpointInfo(folder.name, Condition.UNVERIFIED, number=checkpoint_number(folder.name))
    try:
        contents = list_tree(folder, root)
        info.size = sum(contents.files.values())
        if has_damage_note(info.name, trial.listing.files):
            info.condition, info.number = Condition.MARKED_DAMAGED, None
        elif info.number is None:
            info.condition, info.problem = _classify_leftover(info.name, contents)
        elif contents.bad_links:
            info.condition, info.problem = Condition.HAS_BAD_LINK, f"{info.name}/{contents.bad_links[0]}"
        elif needs_manifest(folder, contents, trial.identity):
            info.needs_manifest = True
            _verify_against_manifest(info, folder, contents, trial, quick)
        else:
            info.condition, info.problem = _classify_stock_checkpoint(info, contents, trial)
    except CheckpointDamaged as error:
        info.condition, info.problem = Condition.DAMAGED, str(error)
    except UnsupportedVersion as error:
        info.condition, info.problem = Condition.TOO_NEW, str(error)
    except ACCESS_ERRORS as error:
        info.condition = Condition.UNREADABLE
        info.problem = f"{info.name} could not be read: {describe_error(error)}"
    return info


def _verify_against_manifest(
    info: CheckpointInfo, folder: StoragePath, contents: Listing, trial: OwningTrial, quick: bool
) -> None:
    if MANIFEST not in contents.files:
        if folder.backend.renames_folders:
            raise CheckpointDamaged(f"{info.name}/{MANIFEST} is missing")
        # An object store cannot rename a folder, so there the manifest is written last to commit a save.
        info.condition, info.number = Condition.SAVE_UNFINISHED, None
        return
    manifest = read_valid_manifest(folder)
    info.iteration = manifest.training_iteration
    info.is_automatic = manifest.reason == "automatic"
    shared_files = [entry for entry in manifest.files.values() if entry.from_setup]
    info.pool_hashes = frozenset(entry.hash for entry in shared_files)
    if folder.backend.has_os_paths:  # these are hard links into the pool, so deleting them frees nothing
        info.size -= sum(entry.size for entry in shared_files if not entry.pooled)
    # If the trial's identity file is lost, trust the manifest, as a resume does.
    identity = trial.identity or Identity(trial.trial_id or manifest.trial_id, manifest.experiment_id)
    if reason := identity.ownership_error(manifest):
        info.condition, info.problem = Condition.FOREIGN, f"{info.name} {reason}"
    elif damage := find_damage(folder, manifest, quick):
        fatal = [file for file in damage if not manifest.files[file.name].from_setup]
        info.condition = Condition.DAMAGED if fatal else Condition.REBUILDABLE
        worst = fatal or damage
        info.problem = "; ".join(f"{info.name}/{file.name} {file.found}" for file in worst[:3])
    else:
        info.condition = Condition.INTACT


def _classify_stock_checkpoint(
    info: CheckpointInfo, contents: Listing, trial: OwningTrial
) -> tuple[Condition, str]:
    # The metadata is beside whatever `_save` returned: in the folder, or before Ray 0.8 perhaps next to it.
    metadata_sizes = {name: size for name, size in contents.files.items() if name.endswith(TUNE_METADATA)}
    sibling = info.name + TUNE_METADATA
    if sibling in trial.listing.files:
        metadata_sizes[f"../{sibling}"] = trial.listing.files[sibling]
    if metadata_sizes:
        if not any(metadata_sizes.values()):
            return Condition.DAMAGED, f"{info.name}/{min(metadata_sizes)} is empty"
    elif trial.needs_tune_metadata or ".is_checkpoint" in contents.files:
        return Condition.NO_METADATA, f"{info.name} holds no *{TUNE_METADATA} file"
    elif info.size == 0:
        return Condition.DAMAGED, f"{info.name} holds no data"
    return Condition.UNVERIFIED, ""


def _classify_leftover(name: str, contents: Listing) -> tuple[Condition, str]:
    if name.startswith(DAMAGED_PREFIX):
        return Condition.MARKED_DAMAGED, ""
    if name.startswith(TEMPORARY_PREFIX):
        return Condition.SAVE_UNFINISHED, ""
    metadata_files = sorted(file for file in contents.files if file.endswith(TUNE_METADATA))
    if _RAY_SAVE_DIR.fullmatch(name):
        problem = f"A save did not finish, leaving {name}/"
        # Ray names the metadata after the path that `_save` returned.
        returned = metadata_files[0].removesuffix(TUNE_METADATA).rstrip("/") if metadata_files else None
        if returned and returned not in contents.files and returned not in contents.folders:
            problem += f": `_save` returned {returned}, which does not exist"
        return Condition.SAVE_FAILED, problem
    if not metadata_files:
        return Condition.NO_METADATA, f"A restore left {name}/, with no *{TUNE_METADATA}"
    if TUNE_METADATA in metadata_files:
        return Condition.NO_METADATA, (
            f"A restore left {name}/. `_save` returned the folder itself, so {TUNE_METADATA} was unpacked "
            "one level above where Ray looks for it"
        )
    return Condition.RESTORE_FAILED, f"A restore did not finish, leaving {name}/"
