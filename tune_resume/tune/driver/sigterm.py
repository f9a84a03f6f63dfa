"""SIGTERM, as SLURM and Kubernetes send it: a little time to save, then an exit."""

import os
import signal
import threading
import time
from types import FrameType
from typing import Any, NoReturn

from tune_resume.log import logger

GRACE_VARIABLE = "TUNE_RESUME_GRACE_S"
EXIT_WITHIN_S = 8.0  # after the grace
EXIT_CODE = 128 + signal.SIGTERM


class SigtermHandler:
    """Handles the signal inside a `with` block, on the main thread."""

    _users_handler: Any = None

    @classmethod
    def note_users_handler(cls) -> None:
        """`ray.init` replaces it, so look as early as possible, and again later."""
        handler = signal.getsignal(signal.SIGTERM)
        module = getattr(handler, "__module__", "") or ""
        if not module.startswith(("ray.", "tune_resume.")):
            cls._users_handler = handler if callable(handler) else None

    def __init__(self, grace_s: float) -> None:
        self._grace_s = grace_s
        self._deadline: float | None = None
        # A driver that is stuck on storage or on a dying cluster has nothing left to record.
        exit_after_s = min(grace_s + EXIT_WITHIN_S, threading.TIMEOUT_MAX)
        self._forced_exit = threading.Timer(exit_after_s, os._exit, [EXIT_CODE])
        self._forced_exit.daemon = True
        self._previous: Any = None

    def __enter__(self) -> "SigtermHandler":
        if threading.current_thread() is threading.main_thread():
            self.note_users_handler()
            self._previous = signal.signal(signal.SIGTERM, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        self._forced_exit.cancel()
        if self._previous is not None and signal.getsignal(signal.SIGTERM) == self._receive:
            signal.signal(signal.SIGTERM, self._previous)

    @property
    def was_received(self) -> bool:
        return self._deadline is not None

    @property
    def grace_expired(self) -> bool:
        return self._deadline is not None and time.monotonic() > self._deadline

    def exit(self) -> NoReturn:
        logger.warning("The search is recorded. Resume it to go on.")
        if handler := SigtermHandler._users_handler:
            handler(signal.SIGTERM, None)
        raise SystemExit(EXIT_CODE)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self._deadline is None:
            self._deadline = time.monotonic() + self._grace_s
            self._forced_exit.start()
            logger.warning("SIGTERM: running trials have %g s to end their step and save.", self._grace_s)
