"""The files that a driver resumes from: which are damaged, and what the intact snapshots say."""

import pickletools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from tune_resume.audit.files import Listing, Malformed, read_document
from tune_resume.audit.snapshots import SNAPSHOT, Snapshot, parse_snapshot
from tune_resume.experiment.state_files import unwrap_state_file
from tune_resume.storage.path import StoragePath
from tune_resume.storage.records import ChecksumError

TUNER = "tuner.pkl"
_STAMPED = re.compile(
    rf"({SNAPSHOT}|basic-variant-state|search_gen_state|searcher-state|callback-states)"
    r"(-[\d_-]+)?\.(json|pkl)"
)


def kind_of(name: str) -> str | None:
    """Ray writes one file of each kind a run, and resumes from the last by name."""
    match = _STAMPED.fullmatch(name)
    return match[1] if match else TUNER if name == TUNER else None


@dataclass
class DriverFiles:
    names: list[str] = field(default_factory=list)  # oldest first within a kind
    snapshots: dict[str, Snapshot] = field(default_factory=dict)  # the intact ones, oldest first
    damage: dict[str, str] = field(default_factory=dict)  # name -> what completes "<name> ..."
    unreadable: dict[str, OSError] = field(default_factory=dict)

    def of_kind(self, kind: str | None) -> list[str]:
        return [name for name in self.names if kind_of(name) == kind]

    def false_starts(self, search: Iterable[str]) -> list[str]:
        """Snapshots that hide the search's own: a resume that fails starts afresh in the same folder."""
        trials, found = set(search), []
        for name in reversed(self.of_kind(SNAPSHOT) if trials else []):
            if name not in self.snapshots:
                continue
            entries = self.snapshots[name].entries
            if trials & entries.keys() or any(entry.iteration for entry in entries.values()):
                break
            found.append(name)
        return found


def read_driver_files(experiment: StoragePath, present: Listing, kept: Mapping[str, bytes]) -> DriverFiles:
    files = DriverFiles(sorted(filter(kind_of, present.files)))
    for name in files.names:
        try:
            data = read_document(experiment / name, present.files[name])
            if not data:
                raise Malformed("is empty")
            # An earlier or later version of the file would hardly have the same start or length.
            good = kept.get(name, data)
            if data != good and (len(data) == len(good) or good.startswith(data)):
                raise Malformed(f"is a cut or changed copy of the last good one ({len(good):,} bytes)")
            if kind_of(name) == SNAPSHOT:
                files.snapshots[name] = parse_snapshot(data)
            elif data[0] in b"\x80\0":  # a pickle, or zeros from a power cut; some searchers save text
                _walk_pickle(data)
        except Malformed as error:
            files.damage[name] = f"({present.files[name]:,} bytes) {error}"
        except OSError as error:
            files.unreadable[name] = error
    return files


def _walk_pickle(data: bytes) -> None:
    """Read the opcodes to the end, without running any."""
    try:
        for _ in pickletools.genops(data):
            pass
    except ValueError:
        raise Malformed("is not a whole pickle") from None


def memory_damage(file: StoragePath, size: int) -> str | None:
    """What is wrong with `searcher.memory` or `scheduler.memory`, if anything."""
    try:
        unwrap_state_file(read_document(file, size), file)
    except (ChecksumError, Malformed) as error:
        return str(error)
    return None
