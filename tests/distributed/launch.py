"""Runs a function on several gloo ranks. They are forked from one server, so torch is imported once."""

import datetime
import logging
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["tests.distributed.programs"])
LIMIT_S = 200  # far below gloo's own timeout, so a rank that waits for that fails the test


@dataclass
class Outcome:
    """Of one rank."""

    value: Any = None
    error: Exception | None = None
    traceback: str = ""
    warnings: list[str] = field(default_factory=list)
    exit_code: int | None = 0


def launch(size, function, *arguments, **options):
    """Returns each rank's `Outcome`. Nothing ends the other ranks when one dies: they must notice."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            PROCESSES.Process(target=_run, args=(folder, rank, size, function, arguments, options))
            for rank in range(size)
        ]
        try:
            for process in ranks:
                process.start()
            deadline = time.monotonic() + LIMIT_S
            for process in ranks:
                process.join(max(0, deadline - time.monotonic()))
            assert not any(process.is_alive() for process in ranks), "a rank hangs"
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()
        files = [Path(folder, str(rank)) for rank in range(size)]
        return [
            pickle.loads(file.read_bytes()) if file.exists() else Outcome(exit_code=process.exitcode)
            for file, process in zip(files, ranks, strict=True)
        ]


def values(outcomes):
    for outcome in outcomes:
        assert outcome.exit_code == 0
        assert outcome.error is None, outcome.traceback
    return [outcome.value for outcome in outcomes]


def _run(folder, rank, size, function, arguments, options):
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    torch.set_num_threads(1)
    outcome = Outcome()
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: outcome.warnings.append(record.getMessage())
    logging.getLogger("tune_resume").addHandler(handler)
    dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(hours=1), size, rank)
    try:
        outcome.value = function(*arguments, **options)
    except Exception as error:
        outcome.error, outcome.traceback = error, traceback.format_exc()
    Path(folder, str(rank)).write_bytes(pickle.dumps(outcome))
