"""Calls a function in a new process, forked from a server that has imported its module and done no more."""

import atexit
import functools
import importlib
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np


@dataclass
class Outcome:
    exit_code: int
    output: str  # stdout and stderr
    value: Any  # what the function returned, after `comparable`


def find(name):
    """The object that "module:name" refers to."""
    module, _, attribute = name.partition(":")
    return getattr(importlib.import_module(module), attribute)


def comparable(value):
    """The same value in plain Python, so that `==` compares the arrays in it bit for bit."""
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [comparable(item) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    if hasattr(value, "detach"):
        return comparable(value.detach().cpu().numpy())
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return {"dtype": str(array.dtype), "shape": array.shape, "bytes": array.tobytes()}
    return value


def run(function, *arguments, preload=None):
    """Call "module:function" with JSON arguments. `preload` names the server's module, if it is another."""
    server = _server(preload or function.partition(":")[0])
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps([function, arguments, folder]), file=server.stdin, flush=True)
        process_id = server.stdout.readline()
        assert process_id, f"The module of {function} could not be imported. See the captured stderr."
        try:
            exit_code = int(server.stdout.readline())
        finally:
            with suppress(ProcessLookupError):  # its workers, or all of it after a test's timeout
                os.killpg(int(process_id), signal.SIGKILL)
        value = pickle.loads(Path(folder, "value").read_bytes()) if exit_code == 0 else None
        return Outcome(exit_code, Path(folder, "output").read_text(errors="replace"), value)


def call(function, *arguments, preload=None):
    """As `run`, but it must succeed, and its value is returned."""
    outcome = run(function, *arguments, preload=preload)
    assert outcome.exit_code == 0, outcome.output[-6000:]
    return outcome.value


@functools.cache
def _server(module):
    command = [sys.executable, "-m", "tests.frameworks.processes", module]
    server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(server.kill)
    return server


def _serve(module):
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what an import prints is not a reply
    importlib.import_module(module)
    if "torch" in sys.modules:  # or each child would spend seconds on this at its first optimizer
        importlib.import_module("torch._dynamo")
    for request in sys.stdin:
        process_id = os.fork()
        if process_id == 0:
            os._exit(_call_in_child(*json.loads(request)))
        print(process_id, file=replies, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]), file=replies, flush=True)


def _call_in_child(function, arguments, folder):
    os.setsid()
    with open(Path(folder, "output"), "a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    # A process that is really new does not share its generators with the one before it.
    np.random.seed()
    if torch := sys.modules.get("torch"):
        torch.seed()
    try:
        value = comparable(find(function)(*arguments))
        Path(folder, "value").write_bytes(pickle.dumps(value))
        return 0
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
        sys.stderr.flush()


if __name__ == "__main__":
    _serve(sys.argv[1])
