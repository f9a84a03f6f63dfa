"""Replay buffers and large arrays, each beside its plainest form in the same run."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.rows import at_most
from tune_resume import Loop

TRANSITIONS, ROUNDS = 30_000, 5
# A process of its own for each figure, since the peak of a process's memory never goes down.
COLUMN_MAJOR = """
import resource, sys
import numpy as np
from tune_resume import Loop

def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

weights = np.full((2**15, 2**10), 1.0, order="F")
before = peak()
for _ in Loop(sys.argv[1], weights=weights).steps(1):
    weights += 1
assert weights.min() == 2
print((peak() - before) / weights.nbytes)
"""


def size_of_newest(folder):
    newest = max(Path(folder).glob("checkpoint_*"))
    return sum(path.stat().st_size for path in newest.rglob("*") if path.is_file())


def cost_of_buffer(folder, items):
    """The best of a few saves and restores, in seconds, and the size on disk."""
    (loop := Loop(folder, buffer=(buffer := []))).restore()
    loop.report({})  # the first step's check is not a save's cost
    buffer.extend(items)
    saves, restores = [], []
    for _ in range(ROUNDS):
        started = time.perf_counter()
        loop.report({})
        saved = time.perf_counter()
        Loop(folder, buffer=(restored := [])).restore()
        saves.append(saved - started)
        restores.append(time.perf_counter() - saved)
        if len(restored) != len(items):
            sys.exit("The restored buffer is not the saved one.")
    return {"save": min(saves), "restore": min(restores), "size": size_of_newest(folder)}


def episodes(folder):
    steps = [(np.float32([i] * 4), i % 4, i / 7, np.float32([i] * 4), False) for i in range(TRANSITIONS)]
    flat = cost_of_buffer(os.path.join(folder, "flat"), steps)
    for length in (100, 200):
        cut = [steps[start : start + length] for start in range(0, TRANSITIONS, length)]
        cost = cost_of_buffer(os.path.join(folder, f"episodes_of_{length}"), cut)
        for name in flat:
            what = f"{len(cut)} episodes of {length} steps, against one flat list: {name}"
            at_most(what, cost[name] / flat[name], 1.5)


def preallocated(folder):
    observations = np.zeros((1_000_000, 20), np.float32)
    for _ in Loop(folder, observations=observations).steps(1):
        observations[:10_000] = np.random.rand(10_000, 20)
    share = size_of_newest(folder) / observations.nbytes
    at_most("A preallocated buffer that is 1% full, on disk against in memory", share, 0.1)


def column_major(folder):
    for action in ("save", "restore"):
        extra = float(subprocess.check_output([sys.executable, "-c", COLUMN_MAJOR, folder]))
        at_most(f"Extra memory to {action} a column-major array, against its size", extra, 0.1)


def main():
    # `column_major` is first, since on Linux a new process starts with its parent's peak.
    for measure in (column_major, episodes, preallocated):
        with tempfile.TemporaryDirectory() as folder:
            measure(folder)


if __name__ == "__main__":
    main()
