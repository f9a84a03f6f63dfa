"""Find a stock Ray driver on this machine by the files that it has open, since it takes no lease."""

import socket
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from tune_resume.audit.logs import JSON_LOG

SNAPSHOT_PERIOD_S = 60  # Ray's is about 10


def stock_driver(trial_folders: Collection[str], snapshot: str | None) -> str | None:
    """Describe the process that is logging these trials or rewriting this snapshot, if there is one."""
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            for file in process.open_files():
                path, is_written = Path(file.path), getattr(file, "mode", "a") != "r"  # only Linux tells
                logs_a_trial = path.name == JSON_LOG and path.parent.name in trial_folders
                if is_written and (logs_a_trial or (snapshot and _stages(path, snapshot))):
                    return f"process {process.pid} on {socket.gethostname()}"
    return None


def _stages(open_file: Path, snapshot: str) -> bool:
    """Between trials no log is open. The driver's own log still is, in the session that stages its files."""
    if not open_file.name.startswith("python-core-driver"):
        return False
    staged = open_file.parent.parent.glob(f"artifacts/*/*/driver_artifacts/{snapshot}")
    return any(time.time() - each.stat().st_mtime < SNAPSHOT_PERIOD_S for each in staged)
