"""Allows one driver in an experiment. It is a file with a heartbeat, since object stores have no locks."""

import math
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from tune_resume.errors import CannotResume, StorageUnavailable, UnsupportedVersion
from tune_resume.log import logger
from tune_resume.storage.layout import LEASE
from tune_resume.storage.path import ABSENT, StoragePath
from tune_resume.storage.records import ChecksumError, decode_record, encode_record
from tune_resume.storage.unfit import refuse_unfit_store

HEARTBEAT_S = 5.0
EXPIRY_S = 30.0  # after the last heartbeat
WATCH_S = 2 * HEARTBEAT_S  # even for a lease that looks expired, since clocks differ
OLD_COPY_S = 3600.0  # a lease that is this old, and was written for another path, came with a copied folder
POLL_S = 0.5

_NUMBER = (int, float)
_FIELD_TYPES: dict[str, Any] = {
    "token": str,
    "host": str,
    "pid": int,
    "born": _NUMBER,
    "folder": str,
    "beat": _NUMBER,
}


def _read_holder(experiment: StoragePath) -> dict[str, Any] | None:
    """None if there is no lease. A damaged one counts as none: a live driver soon writes it again."""
    try:
        holder = decode_record((experiment / LEASE).read(), experiment / LEASE)
        is_valid = (
            all(isinstance(holder.get(name), kind) for name, kind in _FIELD_TYPES.items())
            and 0 < holder["pid"] < 2**31
            and math.isfinite(holder["born"] + holder["beat"])
        )
    except (*ABSENT, ChecksumError, OverflowError):
        return None
    return holder if is_valid else None


def _pid_namespace() -> str:
    """Where this process's ids have their meaning. A container can share its host's name, and not its ids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:  # not Linux
        return ""


def _process_is_alive(holder: dict[str, Any]) -> bool | None:
    """None if the holder's process cannot be seen from here."""
    namespace = _pid_namespace()
    if holder["host"] != socket.gethostname() or holder.get("pid_namespace", namespace) != namespace:
        return None
    try:
        process = psutil.Process(holder["pid"])
        # Process ids are reused, so compare the start times too.
        same_process = abs(process.create_time() - holder["born"]) < 2
        return bool(same_process and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return None


def live_driver(experiment: StoragePath, wait: bool = False) -> str | None:
    """Describe the driver that holds the experiment, if one does. Only reads.

    A driver on another host or in another container counts as live until its heartbeat expires. With
    `wait`, watch the heartbeat until it is renewed or expires. That answer does not depend on any clock.
    """
    holder = _read_holder(experiment)
    if holder is None:
        return None
    description = f"process {holder['pid']} on {holder['host']}"
    is_alive = _process_is_alive(holder)
    is_for_this_path = holder["folder"] == experiment.path
    if is_alive is False:
        return None
    if is_alive and is_for_this_path:
        return description
    # The process is out of sight, or this may be a copy of its folder. Only the heartbeat can tell.
    last_beat = holder["beat"]
    if is_for_this_path:  # the store's clock covers for a slow one of the holder's; a copy has a new time
        last_beat = max(last_beat, ((experiment / LEASE).info().mtime_ns or 0) / 1e9)
    silent_s = max(0.0, time.time() - last_beat)  # the other host's clock may be ahead
    if not wait:
        return description if silent_s < EXPIRY_S else None
    if silent_s > OLD_COPY_S and not is_for_this_path:
        return None
    deadline = time.monotonic() + max(EXPIRY_S - silent_s, WATCH_S)
    while time.monotonic() < deadline:
        time.sleep(POLL_S)
        latest = _read_holder(experiment)
        if latest is None:  # it was released
            return None
        if latest != holder:  # it was renewed
            return description
    return None


class Lease:
    """Held from construction until `release`, or until the process dies."""

    def __init__(self, experiment: StoragePath) -> None:
        self._experiment, self._file = experiment, experiment / LEASE
        if holder := live_driver(experiment, wait=True):
            raise CannotResume(
                f"{experiment} is in use by a live driver ({holder}). Two drivers would train the same "
                "trials into the same folders. Wait for it, or end it, then run this again."
            )
        refuse_unfit_store(experiment)
        self._token = uuid.uuid4().hex
        self._taken_over = False
        self._released = threading.Event()
        self._write_heartbeat()
        self._checked_at = time.time()
        self._thread = threading.Thread(
            target=self._renew_until_released, name="tune_resume lease", daemon=True
        )
        self._thread.start()

    def __enter__(self) -> "Lease":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def check(self) -> None:
        """Raise if another driver has written its own lease: this one was frozen, or both started at once."""
        # A request to a remote store costs too much to make at every result.
        if self._experiment.backend.has_os_paths or abs(time.time() - self._checked_at) > POLL_S:
            self._look_for_takeover()
        if self._taken_over:
            raise CannotResume(
                f"Another driver has taken over {self._experiment}, so this one stops. Let that one finish."
            )

    def release(self) -> None:
        self._released.set()
        self._thread.join(HEARTBEAT_S)
        try:
            self._look_for_takeover()
            if not self._taken_over:
                self._file.remove()
        except StorageUnavailable as error:
            logger.warning("The driver's lease was not removed, and ends with this process: %s", error)

    def _look_for_takeover(self) -> None:
        with suppress(*ABSENT):
            if self._file.read() == self._last_written:  # as nearly always, and then nothing need be parsed
                self._checked_at = time.time()
                return
        try:
            holder = _read_holder(self._experiment)
        except UnsupportedVersion:  # a newer release wrote it
            self._taken_over = True
            return
        if holder:
            self._taken_over |= holder["token"] != self._token
        elif not self._experiment.backend.may_lag:
            # While this driver was frozen, another may have come, worked and released its lease.
            self._taken_over |= time.time() - self._renewed_at > WATCH_S
        self._checked_at = time.time()

    def _write_heartbeat(self) -> None:
        holder = {
            "token": self._token,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "pid_namespace": _pid_namespace(),
            "born": psutil.Process().create_time(),
            "folder": self._experiment.path,
            "beat": time.time(),
        }
        self._last_written = encode_record(holder)
        self._file.write(self._last_written)
        self._renewed_at = time.time()

    def _renew_until_released(self) -> None:
        pause = POLL_S  # look again soon, in case two drivers started together
        while not self._released.wait(pause):
            pause = HEARTBEAT_S
            try:
                self._look_for_takeover()
                if self._taken_over or self._released.is_set():
                    return
                self._write_heartbeat()
            except (StorageUnavailable, OSError) as error:
                logger.warning("The driver's lease was not renewed: %s", error)
