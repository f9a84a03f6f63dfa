"""Read the files that a driver resumes from: Ray's snapshots, the searcher's state and `tuner.pkl`."""

import pickletools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from tune_resume.audit.read.files import Listing, Malformed, read_file
from tune_resume.audit.read.snapshots import Snapshot, parse_snapshot
from tune_resume.experiment.ray_files import SNAPSHOT_PREFIX, TUNER
from tune_resume.experiment.state_files import unwrap_state_file
from tune_resume.storage.path import StoragePath
from tune_resume.storage.records import ChecksumError

_NAME_WITH_DATE = re.compile(
    rf"(?P<kind>{SNAPSHOT_PREFIX}|basic-variant-state|search_gen_state|searcher-state|callback-states)"
    r"(-[\d_-]+)?\.(json|pkl)"
)


def driver_file_kind(name: str) -> str | None:
    """The file's name without its date, or None if it is not one of Ray's driver files.

    Each run writes one file of each kind, and a resume reads the one whose name sorts last.
    """
    if name == TUNER:
        return TUNER
    match = _NAME_WITH_DATE.fullmatch(name)
    return match["kind"] if match else None


def is_snapshot(name: str) -> bool:
    return driver_file_kind(name) == SNAPSHOT_PREFIX


def has_driver_files(listing: Listing) -> bool:
    return any(map(driver_file_kind, listing.files))


@dataclass
class DriverFiles:
    names: list[str] = field(default_factory=list)  # oldest first within a kind
    snapshots: dict[str, Snapshot] = field(default_factory=dict)  # the intact ones, oldest first
    damage: dict[str, str] = field(default_factory=dict)  # name -> what is wrong, such as "is empty"
    unreadable: dict[str, OSError] = field(default_factory=dict)

    def of_kind(self, kind: str | None) -> list[str]:
        return [name for name in self.names if driver_file_kind(name) == kind]


def read_driver_files(folder: StoragePath, listing: Listing, good_copies: Mapping[str, bytes]) -> DriverFiles:
    files = DriverFiles(names=sorted(filter(driver_file_kind, listing.files)))
    for name in files.names:
        size = listing.files[name]
        try:
            data = read_file(folder / name, size)
            if not data:
                raise Malformed("is empty")
            if name in good_copies:
                _compare_with_good_copy(data, good_copies[name])
            if is_snapshot(name):
                files.snapshots[name] = parse_snapshot(data)
            # A pickle starts with 0x80, and a power cut leaves zeros. Some searchers save text instead.
            elif data.startswith((b"\x80", b"\0")):
                _check_pickle(data)
        except Malformed as error:
            files.damage[name] = f"({size:,} bytes) {error}"
        except OSError as error:
            files.unreadable[name] = error
    return files


def _compare_with_good_copy(data: bytes, good: bytes) -> None:
    """An older or newer version is no damage, and is unlikely to have the same length or be a prefix."""
    if data != good and (len(data) == len(good) or good.startswith(data)):
        raise Malformed(f"is a truncated or changed copy of the last good one ({len(good):,} bytes)")


def _check_pickle(data: bytes) -> None:
    """Read the opcodes to the end, without running any."""
    try:
        for _ in pickletools.genops(data):
            pass
    except ValueError:
        raise Malformed("is not a complete pickle") from None


def state_file_damage(file: StoragePath, size: int) -> str | None:
    """What is wrong with `searcher.memory` or `scheduler.memory`, if anything."""
    try:
        unwrap_state_file(read_file(file, size), file)
    except (ChecksumError, Malformed) as error:
        return str(error)
    return None
