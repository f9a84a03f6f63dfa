"""A checkpoint's manifest: who saved it, and the hash of each file. A checkpoint is invalid without one."""

from __future__ import annotations

import time
import uuid
from dataclasses import asdict, dataclass, field
from typing import Any

from tune_resume.errors import CheckpointDamaged
from tune_resume.storage.layout import MANIFEST
from tune_resume.storage.path import ABSENT, StoragePath, stays_inside
from tune_resume.storage.records import (
    ChecksumError,
    decode_record,
    encode_record,
    field_names,
    refuse_unknown,
)

# The fields that are also written where Ray's `Checkpoint.get_metadata` finds them.
RAY_METADATA_KEYS = ("experiment_id", "trial_id", "training_iteration")

# The values of `Manifest.reason`
ASKED = "asked"  # by Ray or by the user
AUTOMATIC = "automatic"  # by the trial itself, which also deletes it


@dataclass(frozen=True)
class FileEntry:
    size: int
    hash: str  # XXH3-128, in hex
    from_setup: bool = False  # holds what `setup` built, unchanged, so `setup` may rebuild it
    pooled: bool = False  # is not in the checkpoint but in the pool, under its hash


@dataclass
class Manifest:
    """The names of the fields are stored. docs/formats.md describes them."""

    experiment_id: str
    trial_id: str
    training_iteration: int
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: float = field(default_factory=time.time)
    reason: str = ASKED
    seed: int = 0
    counters: dict[str, Any] = field(default_factory=dict)
    result: dict[str, Any] | None = None
    config: dict[str, Any] = field(default_factory=dict)
    class_name: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    git_commit: str | None = None
    parent: str | None = None  # the id of the checkpoint that this one descends from
    # The last checkpoint copied from elsewhere: {"how": "restore" | "initialize_from", "id", "path"}
    origin: dict[str, Any] | None = None
    # What the user's `save_checkpoint` returned: {"kind": "folder" | "dict" | "path", "path"}
    returned: dict[str, str] | None = None
    pickled: list[str] = field(default_factory=list)  # attributes that are stored as pickles
    warnings: list[str] = field(default_factory=list)  # about state that the run had and did not save
    pool: str | None = None  # where pooled files are, relative to the checkpoint
    rank_seeds: list[int] = field(default_factory=list)  # by rank; empty unless ranks saved it together
    files: dict[str, FileEntry] = field(default_factory=dict)

    @property
    def world_size(self) -> int:
        return len(self.rank_seeds) or 1

    def seed_of(self, rank: int) -> int | None:
        """None for a rank that the run did not have."""
        seeds = self.rank_seeds or [self.seed]
        return seeds[rank] if rank < len(seeds) else None

    def to_bytes(self) -> bytes:
        files = {name: asdict(entry) for name, entry in self.files.items()}
        return encode_record({**vars(self), "files": files})  # `asdict` would copy a large config


def read_manifest(checkpoint: StoragePath) -> Manifest:
    """Raises `CheckpointDamaged`, or `UnsupportedVersion` for a newer format or an unknown field."""
    try:
        body = decode_record((checkpoint / MANIFEST).read(), checkpoint)
        refuse_unknown("field", body, field_names(Manifest), checkpoint)
        entry_fields = {name for entry in body["files"].values() for name, _ in entry.items()}
        refuse_unknown("field", sorted(entry_fields), field_names(FileEntry), checkpoint)
        body["files"] = {name: FileEntry(**fields) for name, fields in body["files"].items()}
        manifest = Manifest(**body)
    except ABSENT:
        missing = f"{checkpoint.name}/{MANIFEST}" if checkpoint.exists() else checkpoint.name
        raise CheckpointDamaged(f"{missing} is missing") from None
    except ChecksumError as error:
        raise CheckpointDamaged(f"{checkpoint.name}/{MANIFEST} {error}") from None
    except (TypeError, KeyError, AttributeError):
        raise CheckpointDamaged(f"{checkpoint.name}/{MANIFEST} lacks a manifest's fields") from None
    for name, entry in manifest.files.items():
        # Both become paths: a pooled file is named after its hash.
        if not stays_inside(name) or not str(entry.hash).isalnum():
            raise CheckpointDamaged(f"{checkpoint.name}/{MANIFEST} lists {name!r}, which is outside it")
    return manifest
