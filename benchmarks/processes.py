"""Starts a command so that it, and every process that it starts, can be killed at once."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def running(command, **options):
    """At the end of the block, whatever is left of the command gets SIGKILL."""
    # By default SIGTERM would skip the `finally`, and the command would live on in its own session.
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    process = subprocess.Popen(command, start_new_session=True, stdin=subprocess.DEVNULL, **options)
    try:
        yield process
    finally:
        _kill_session(process.pid)
        process.wait()
        signal.signal(signal.SIGTERM, handler)


def _kill_session(session):
    """All are stopped first, so that none can start another, or react to another's death."""
    stopped = set()
    while found := _members(session) - stopped:
        _send(found, signal.SIGSTOP)
        stopped |= found
    _send(stopped, signal.SIGKILL)


def _members(session):
    """The session's processes, which include orphans, and their descendants in other sessions."""
    members = set()
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if process not in members and os.getsid(process.pid) == session:
                members.update([process, *process.children(recursive=True)])
    return members


def _send(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
