"""The state of each checkpoint in a trial's folder, and of what failed saves and restores left there."""

import re
from dataclasses import dataclass
from enum import Enum

from tune_resume.audit.files import NO_ACCESS, Listing, explain, tree
from tune_resume.checkpoint.history import Identity, checkpoint_number
from tune_resume.checkpoint.manifest import FileEntry, read_manifest
from tune_resume.checkpoint.verify import find_damage
from tune_resume.errors import CheckpointDamaged, UnsupportedVersion
from tune_resume.storage.layout import DAMAGED_PREFIX, MANIFEST, PACKAGE_DIR
from tune_resume.storage.path import TEMPORARY_PREFIX, StoragePath

METADATA = ".tune_metadata"
_TO_OBJECT = re.compile(r"tmp\w*save_to_object")
_FROM_OBJECT = re.compile(r"tmp\w*restore_from_object")


class State(Enum):
    INTACT = "intact"
    UNVERIFIED = "unverified"  # it has no hashes, and nothing is visibly wrong
    REBUILDABLE = "rebuildable"  # only files that `setup` can build again are damaged
    DAMAGED = "damaged"
    FOREIGN = "foreign"
    NO_METADATA = "no metadata"
    UNREADABLE = "unreadable"
    TOO_NEW = "too new"
    LINKED = "linked"
    # The rest are not checkpoints.
    SET_ASIDE = "set aside"
    LEFTOVER = "leftover"
    SAVE_FAILED = "save failed"
    RESTORE_FAILED = "restore failed"


USABLE = (State.INTACT, State.UNVERIFIED, State.REBUILDABLE)


@dataclass(slots=True)
class Save:
    name: str
    state: State
    found: str = ""  # what is wrong, as a sentence that names the folder
    size: int = 0  # less what it shares with other checkpoints
    number: int | None = None  # None if it is not a checkpoint
    is_ours: bool = False
    iteration: int | None = None
    automatic: bool = False
    shared: frozenset[str] = frozenset()  # the hashes of its files in the pool


@dataclass(frozen=True)
class Owner:
    """What the rest of the trial's folder says about its checkpoints."""

    trial_id: str | None
    identity: Identity | None
    beside: Listing
    needs_metadata: bool  # the log is from a Ray that restores from `.tune_metadata`


def is_save(name: str) -> bool:
    return (
        checkpoint_number(name.removeprefix(DAMAGED_PREFIX)) is not None
        or name.startswith((TEMPORARY_PREFIX, f"{DAMAGED_PREFIX}checkpoint_"))
        or bool(_TO_OBJECT.fullmatch(name) or _FROM_OBJECT.fullmatch(name))
    )


def read_save(folder: StoragePath, root: StoragePath, owner: Owner, quick: bool) -> Save:
    save = Save(folder.name, State.UNVERIFIED, number=checkpoint_number(folder.name))
    try:
        held = tree(folder, root)
        save.size = sum(held.files.values())
        if save.number is None:
            _judge_remains(save, held)
        elif held.links:
            save.state, save.found = State.LINKED, f"{save.name}/{held.links[0]}"
        elif is_ours(folder, held, owner.identity):
            _judge_ours(save, folder, held, owner, quick)
        else:
            _judge_stock(save, held, owner)
    except CheckpointDamaged as error:
        save.state, save.found = State.DAMAGED, str(error)
    except UnsupportedVersion as error:
        save.state, save.found = State.TOO_NEW, str(error)
    except NO_ACCESS as error:
        save.state, save.found = State.UNREADABLE, f"{save.name} could not be read: {explain(error)}"
    return save


def is_ours(folder: StoragePath, held: Listing, identity: Identity | None) -> bool:
    """Whether it must have a manifest. `identity` is that of the trial whose folder it is in."""
    return PACKAGE_DIR in held.folders or bool(identity and folder.name not in identity.unverified)


def _judge_ours(save: Save, folder: StoragePath, held: Listing, owner: Owner, quick: bool) -> None:
    save.is_ours = True
    if MANIFEST not in held.files:
        if folder.is_local:
            raise CheckpointDamaged(f"{save.name}/{MANIFEST} is missing")
        save.state, save.number = State.LEFTOVER, None  # on an object store the manifest goes last
        return
    manifest = read_manifest(folder)
    save.iteration, save.automatic = manifest.training_iteration, manifest.reason == "automatic"
    shared: list[FileEntry] = [entry for entry in manifest.files.values() if entry.from_setup]
    save.shared = frozenset(entry.hash for entry in shared)
    save.size -= sum(entry.size for entry in shared if folder.is_local and not entry.pooled)
    # As `claim` does, trust the manifests of a trial that has lost its identity file.
    identity = owner.identity or Identity(owner.trial_id or manifest.trial_id, manifest.experiment_id)
    if why := identity.ownership_error(manifest):
        save.state, save.found = State.FOREIGN, f"{save.name} {why}"
    elif damage := find_damage(folder, manifest, quick):
        fatal = [item for item in damage if not manifest.files[item.name].from_setup]
        save.state = State.DAMAGED if fatal else State.REBUILDABLE
        save.found = "; ".join(f"{save.name}/{item.name} {item.found}" for item in (fatal or damage)[:3])
    else:
        save.state = State.INTACT


def _judge_stock(save: Save, held: Listing, owner: Owner) -> None:
    # It sits beside whatever `_save` returned: in the folder, or before Ray 0.8 perhaps next to it.
    metadata = {name: size for name, size in held.files.items() if name.endswith(METADATA)}
    if save.name + METADATA in owner.beside.files:
        metadata[f"../{save.name}{METADATA}"] = owner.beside.files[save.name + METADATA]
    if not metadata and (owner.needs_metadata or ".is_checkpoint" in held.files):
        save.state, save.found = State.NO_METADATA, f"{save.name} holds no *{METADATA} file"
    elif metadata and not any(metadata.values()):
        raise CheckpointDamaged(f"{save.name}/{min(metadata)} is empty")
    elif not save.size and not metadata:
        raise CheckpointDamaged(f"{save.name} holds no data")


def _judge_remains(save: Save, held: Listing) -> None:
    """Ray 0.x pauses through temporary folders, and removes one only when all went well."""
    metadata = sorted(name for name in held.files if name.endswith(METADATA))
    if save.name.startswith(DAMAGED_PREFIX):
        save.state = State.SET_ASIDE
    elif save.name.startswith(TEMPORARY_PREFIX):
        save.state = State.LEFTOVER
    elif _TO_OBJECT.fullmatch(save.name):
        save.state, save.found = State.SAVE_FAILED, f"A save did not finish, leaving {save.name}/"
        returned = metadata[0].removesuffix(METADATA).rstrip("/") if metadata else None
        if returned and returned not in held.files and returned not in held.folders:
            save.found += f": `_save` returned {returned}, which does not exist"
    elif not metadata:
        save.state, save.found = State.NO_METADATA, f"A restore left {save.name}/, with no *{METADATA}"
    elif METADATA in metadata:
        save.state = State.NO_METADATA
        save.found = (
            f"A restore left {save.name}/. `_save` returned the folder itself, so {METADATA} was unpacked "
            "one level above where Ray looks for it"
        )
    else:
        save.state, save.found = State.RESTORE_FAILED, f"A restore did not finish, leaving {save.name}/"
