"""Allows one script at a time to train in a `Loop`'s folder, with the lease that a driver uses."""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from tune_resume.errors import CannotResume
from tune_resume.experiment.lease import Lease, live_driver
from tune_resume.storage.path import StoragePath

# By process id and folder. The loops of one process share a lease: in a notebook, an interrupted loop
# may live on while its cell runs again.
_leases: dict[tuple[int, str], Lease] = {}
_users: Counter[tuple[int, str]] = Counter()


class ScriptLease:
    def refuse_if_held(self, folder: StoragePath) -> None:
        """Raise if a script in another process is training there. Only reads."""
        if (os.getpid(), str(folder)) in _leases:
            return
        if holder := live_driver(folder, wait=True):
            raise CannotResume(
                f"{folder} is in use by another script ({holder}), and the two would mix their checkpoints. "
                "Wait for it, or end it, or give this Loop another folder. With several ranks, use "
                "DistributedLoop on every rank, or a Loop on rank 0 alone."
            )

    @contextmanager
    def hold(self, folder: StoragePath) -> Iterator[None]:
        pid = os.getpid()
        key = (pid, str(folder))
        if key not in _leases:
            _leases[key] = Lease(folder)
        _users[key] += 1
        try:
            yield
        finally:
            _users[key] -= 1
            # A forked child must not release its parent's. At exit, the lease ends with the process.
            if not _users[key] and os.getpid() == pid and not sys.is_finalizing():
                _leases.pop(key).release()
