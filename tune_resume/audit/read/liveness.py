"""Find a running stock Ray driver on this machine. It takes no lease, so look at its open files."""

import socket
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from tune_resume.experiment.ray_files import RESULTS

MAX_SNAPSHOT_AGE_S = 60  # a running driver rewrites its snapshot about every 10 s


def find_stock_driver(trial_folders: Collection[str], snapshot: str | None) -> str | None:
    """Describe the process that is logging these trials or rewriting this snapshot, if there is one."""
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            for file in process.open_files():
                if getattr(file, "mode", None) == "r":  # only Linux gives the mode
                    continue
                path = Path(file.path)
                is_trial_log = path.name == RESULTS and path.parent.name in trial_folders
                if is_trial_log or (snapshot and _is_log_of_driver(path, snapshot)):
                    return f"process {process.pid} on {socket.gethostname()}"
    return None


def _is_log_of_driver(open_file: Path, snapshot: str) -> bool:
    """Whether this is a driver's own log, in a Ray session that has just written the snapshot.

    Between trials no trial's log is open, but the driver's own log still is.
    """
    if not open_file.name.startswith("python-core-driver"):
        return False
    session_dir = open_file.parent.parent
    copies = session_dir.glob(f"artifacts/*/*/driver_artifacts/{snapshot}")
    return any(time.time() - copy.stat().st_mtime < MAX_SNAPSHOT_AGE_S for copy in copies)
