"""Copies the driver's files to storage. Ray's own syncer does so late, and a kill leaves them cut."""

import os
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

from tune_resume.experiment import driver_files
from tune_resume.experiment.ray_files import ERRORS, PARAMS, PROGRESS, RESULTS, SNAPSHOT_PREFIX, TUNER
from tune_resume.log import logger
from tune_resume.storage.path import ABSENT, StoragePath

LOGS = (RESULTS, PROGRESS, ERRORS)  # these only grow
TIME_FORMAT = "%Y-%m-%d_%H-%M-%S"  # in the names of Ray's files


class DriverFileSyncer:
    """Takes the place of Ray's syncer. Ray writes the driver's files to a local staging folder first."""

    def __init__(
        self, staging: Path, experiment: StoragePath, snapshot_name: str, on_snapshot: Callable[[], object]
    ) -> None:
        self._staging, self._experiment, self._on_snapshot = staging, experiment, on_snapshot
        # All the files that go with this driver's snapshot have its start time in their names.
        self._start_time = Path(snapshot_name).stem.removeprefix(f"{SNAPSHOT_PREFIX}-")
        self._stored_time = _time_that_sorts_last(self._start_time, experiment.names())
        # What is staged already came from storage, or is an earlier driver's and may be stale.
        self._published = {name: self._version(name) for name in self._staged_names()}
        self._tuner = {TUNER: (experiment / TUNER).read()} if (experiment / TUNER).exists() else {}
        # For each file that another program holds: what should be in it by now.
        self._held: dict[str, bytes] = {}
        self.snapshots_stored = 0

    def sync_up(self, *_: object) -> bool:
        """Ray calls this once it has staged a snapshot."""
        names = self._staged_names()
        own = [name for name in names if "/" not in name and self._start_time in name]
        copies = {self._stored_name(name): (self._staging / name).read_bytes() for name in own}
        driver_files.keep(self._experiment, self._tuner | copies)
        # The snapshot goes last, since a resume takes its presence to mean that the rest is there.
        for name in sorted(names, key=lambda name: name.startswith(SNAPSHOT_PREFIX)):
            self._publish(name)
        self.snapshots_stored += 1
        self._on_snapshot()
        return True

    def wait(self, timeout: float | None = None) -> None:
        """Ray calls this too. No copy is ever left running."""

    def publish_logs(self, folder: str) -> None:
        """Ray replaces a trial's staged log with the stored one at every start, so that must be current."""
        for name in (*LOGS, PARAMS):
            self._publish(f"{folder}/{name}")

    def fetch_logs(self, folder: str) -> bytes:
        """Stage an earlier driver's logs, to be continued. Returns result.json."""
        logs = {name: self._fetch(f"{folder}/{name}") for name in LOGS}
        return logs[RESULTS]

    def _fetch(self, name: str) -> bytes:
        stored, staged = self._experiment / name, self._staging / name
        staged.unlink(missing_ok=True)
        try:
            data = stored.read()
        except ABSENT:
            return b""
        complete_lines = data[: data.rfind(b"\n") + 1]
        if complete_lines != data:  # the next row would be joined to a cut one
            stored.write(complete_lines)
        staged.write_bytes(complete_lines)
        self._published[name] = self._version(name)
        return complete_lines

    def _stored_name(self, name: str) -> str:
        return name if "/" in name else name.replace(self._start_time, self._stored_time)

    def _staged_names(self) -> list[str]:
        return [
            Path(parent, name).relative_to(self._staging).as_posix()
            for parent, _, names in os.walk(self._staging)
            for name in names
        ]

    def _version(self, name: str) -> tuple[int, int] | None:
        """The staged file's size and time, which change when it does."""
        with suppress(FileNotFoundError):
            status = os.stat(os.path.join(self._staging, name))
            return status.st_size, status.st_mtime_ns
        return None

    def _publish(self, name: str) -> None:
        version = self._version(name)
        if version is None or version == self._published.get(name):
            return
        staged, stored = self._staging / name, self._experiment / self._stored_name(name)
        if not stored.backend.can_append or "/" not in name:
            stored.write(staged.read_bytes())
            self._published[name] = version
        elif stored.with_retries(lambda: self._copy_unless_held(name)):
            self._published[name] = version

    def _copy_unless_held(self, name: str) -> bool:
        """Windows lets no one write to a file that a program such as Excel has open."""
        staged, stored = self._staging / name, self._experiment / name
        if name in self._held and staged.name in LOGS:
            _restore_unpublished_rows(staged, self._held[name], stored.info().size or 0)
        try:
            _copy_trial_file(staged, stored)
        except PermissionError as error:
            if not stored.exists():  # then it is the folder that cannot be written
                raise
            if name not in self._held:
                logger.warning(
                    "%s cannot be written, probably since another program has it open (%s). The search goes "
                    "on. Close the file before the search ends, and it catches up.",
                    stored,
                    error.strerror,
                )
            self._held[name] = staged.read_bytes() if staged.name in LOGS else b""
            return False
        self._held.pop(name, None)
        return True


def _restore_unpublished_rows(staged: Path, earlier: bytes, stored_size: int) -> None:
    """If the trial has started again, Ray has replaced the staged log, `earlier`, with the stored one."""
    present = staged.read_bytes()
    if not present.startswith(earlier):
        staged.write_bytes(earlier + present[stored_size:])


def _time_that_sorts_last(start_time: str, stored_names: list[str]) -> str:
    """Ray resumes from the name that sorts last, and names are in local time, which can go back."""
    times = [start_time]
    for name in stored_names:
        with suppress(ValueError):  # it is not a snapshot
            earlier = datetime.strptime(name, f"{SNAPSHOT_PREFIX}-{TIME_FORMAT}.json")
            times.append((earlier + timedelta(seconds=1)).strftime(TIME_FORMAT))
    return max(times)


def _copy_trial_file(staged: Path, stored: StoragePath) -> None:
    """Appends to a log, and rewrites any other file. No fsync: what decisions need is in the journal."""
    stored.parent.make_folder()
    with staged.open("rb") as source, open(stored.path, "ab") as sink:
        if staged.name in LOGS and sink.tell() <= os.fstat(source.fileno()).st_size:
            source.seek(sink.tell())
        else:
            sink.truncate(0)
        sink.write(source.read())
