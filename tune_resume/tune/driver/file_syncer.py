"""Copies the driver's files to storage. Ray's own syncer does so late, and tears them when it is killed."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tune_resume.experiment import driver_files
from tune_resume.storage.path import ABSENT, StoragePath

RESULTS = "result.json"
LOGS = (RESULTS, "progress.csv", "error.txt")  # these only grow
TUNER = "tuner.pkl"


class DriverFileSyncer:
    def __init__(
        self, staging: Path, experiment: StoragePath, session: str, on_snapshot: Callable[[], None]
    ) -> None:
        self._staging, self._experiment, self._session = staging, experiment, session
        # What is staged already came from storage, or is an earlier driver's and may be stale.
        self._published = {name: self._stamp(name) for name in self._staged()}
        self._tuner = {TUNER: (experiment / TUNER).read()} if (experiment / TUNER).exists() else {}
        self.has_snapshot, self._on_snapshot = False, on_snapshot

    def sync_up(self, *_: object) -> bool:
        """Ray calls this once it has staged a snapshot."""
        names = self._staged()
        own = [name for name in names if "/" not in name and self._session in name]
        driver_files.keep(self._experiment, self._tuner | {n: (self._staging / n).read_bytes() for n in own})
        # The snapshot goes last, since a resume takes its presence to mean that the rest is there.
        for name in sorted(names, key=lambda name: name.startswith("experiment_state")):
            self._publish(name)
        self.has_snapshot = True
        self._on_snapshot()
        return True

    def wait(self, timeout: float | None = None) -> None:
        """Nothing is ever left running."""

    def publish_logs(self, folder: str) -> None:
        """Ray replaces a trial's staged log with the stored one at every start, so that must be current."""
        for name in (*LOGS, "params.json"):
            self._publish(f"{folder}/{name}")

    def fetch_logs(self, folder: str) -> bytes:
        """Stage an earlier driver's logs, to be continued. Returns the results."""
        results = b""
        for name in LOGS:
            stored, staged = self._experiment / folder / name, self._staging / folder / name
            staged.unlink(missing_ok=True)
            with suppress(*ABSENT):
                data = stored.read()
                whole = data[: data.rfind(b"\n") + 1]
                if whole != data:  # the next row would be glued to a torn one
                    stored.write(whole)
                staged.write_bytes(whole)
                self._published[f"{folder}/{name}"] = self._stamp(f"{folder}/{name}")
                results = whole if name == RESULTS else results
        return results

    def _staged(self) -> list[str]:
        return [
            Path(parent, name).relative_to(self._staging).as_posix()
            for parent, _, names in os.walk(self._staging)
            for name in names
        ]

    def _stamp(self, name: str) -> tuple[int, int] | None:
        with suppress(FileNotFoundError):
            status = os.stat(os.path.join(self._staging, name))
            return status.st_size, status.st_mtime_ns
        return None

    def _publish(self, name: str) -> None:
        stamp = self._stamp(name)
        if stamp is None or stamp == self._published.get(name):
            return
        staged, stored = self._staging / name, self._experiment / name
        if not stored.is_local or "/" not in name:
            stored.write(staged.read_bytes())
        else:
            stored.with_retries(lambda: _copy(staged, stored))
        self._published[name] = stamp


def _copy(staged: Path, stored: StoragePath) -> None:
    # Not synced: what a decision rests on is in the journal.
    stored.parent.make_folder()
    with staged.open("rb") as source, open(stored.path, "ab") as sink:
        if staged.name in LOGS and sink.tell() <= os.fstat(source.fileno()).st_size:
            source.seek(sink.tell())
        else:
            sink.truncate(0)
        sink.write(source.read())
