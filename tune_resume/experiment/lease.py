"""Allows one driver in an experiment. It is a file with a heartbeat, since object stores have no locks."""

import os
import socket
import threading
import time
import uuid
from typing import Any

import psutil

from tune_resume.errors import CannotResume, StorageUnavailable
from tune_resume.log import logger
from tune_resume.storage.layout import LEASE
from tune_resume.storage.path import ABSENT, StoragePath
from tune_resume.storage.records import ChecksumError, decode_record, encode_record

HEARTBEAT_S = 5.0
EXPIRY_S = 30.0  # after the last heartbeat
POLL_S = 0.5


def _read_holder(experiment: StoragePath) -> dict[str, Any] | None:
    try:
        return decode_record((experiment / LEASE).read(), experiment / LEASE)
    except (*ABSENT, ChecksumError):
        return None


def _process_is_alive(holder: dict[str, Any]) -> bool:
    try:
        process = psutil.Process(holder["pid"])
        # Process ids are reused, so compare the start times too.
        same_process = abs(process.create_time() - holder["born"]) < 2
        return bool(same_process and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def live_driver(experiment: StoragePath, wait: bool = False) -> str | None:
    """Describe the driver that holds the experiment, if one does. Only reads.

    A driver on another host counts as live until its heartbeat expires. With `wait`, watch the
    heartbeat until it is renewed or expires.
    """
    holder = _read_holder(experiment)
    if holder is None:
        return None
    description = f"process {holder['pid']} on {holder['host']}"
    if holder["host"] == socket.gethostname():
        if not _process_is_alive(holder):
            return None
        if holder["folder"] == experiment.path:
            return description
    # The driver is on another host, or this may be a copy of its folder. Only the heartbeat can tell.
    expires_in_s = holder["beat"] + EXPIRY_S - time.time()
    deadline = time.monotonic() + min(EXPIRY_S, expires_in_s)  # the other host's clock may be ahead
    while time.monotonic() < deadline:
        if not wait:
            return description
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
        self._experiment = experiment
        if holder := live_driver(experiment, wait=True):
            raise CannotResume(
                f"{experiment} is in use by a live driver ({holder}). Two drivers would train the same "
                "trials into the same folders. Wait for it, or end it, then run this again."
            )
        self._token = uuid.uuid4().hex
        self._taken_over = False
        self._released = threading.Event()
        self._write_heartbeat()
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
        if self._taken_over:
            raise CannotResume(
                f"Another driver has taken over {self._experiment}, so this one stops. Let that one finish."
            )

    def release(self) -> None:
        self._released.set()
        self._thread.join(HEARTBEAT_S)
        if not self._taken_over:
            (self._experiment / LEASE).remove()

    def _write_heartbeat(self) -> None:
        holder = {
            "token": self._token,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "born": psutil.Process().create_time(),
            "folder": self._experiment.path,
            "beat": time.time(),
        }
        (self._experiment / LEASE).write(encode_record(holder))

    def _renew_until_released(self) -> None:
        pause = POLL_S  # look again soon, in case two drivers started together
        while not self._released.wait(pause):
            pause = HEARTBEAT_S
            try:
                holder = _read_holder(self._experiment)
                if holder and holder["token"] != self._token:
                    self._taken_over = True
                    return
                self._write_heartbeat()
            except (StorageUnavailable, *ABSENT) as error:
                logger.warning("The driver's lease was not renewed: %s", error)
