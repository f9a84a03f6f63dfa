"""Many small things: a small network saved every step, a long run, and a growing replay buffer."""

import os
import pickle
import shutil
import statistics
import tempfile
import time
import tracemalloc
from collections import deque
from pathlib import Path

import numpy as np
import torch

from benchmarks.rows import at_most, record
from tune_resume import Loop

SMALL, LARGE, GROWTH_LIMIT = 20_000, 200_000, 1.5


def seconds(action, *arguments):
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def synced(path, write):
    with open(path, "wb") as file:
        write(file)
        file.flush()
        os.fsync(file.fileno())


def sync(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def bare_save(folder, files):
    """Only the system calls of a save: write and sync a checkpoint's files, commit, and delete one."""
    writing, committed = Path(folder, "writing"), Path(folder, "committed")
    (writing / "tune_resume").mkdir(parents=True)
    for name, data in files.items():
        synced(writing / name, lambda file, data=data: file.write(data))
    sync(writing / "tune_resume"), sync(writing)
    writing.rename(committed), sync(folder)
    committed.rename(writing), sync(folder)
    shutil.rmtree(writing)


def small_network(folder):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    opt, ours, peer, bare = torch.optim.Adam(model.parameters()), [], [], []
    (loop := Loop(folder, model=model, opt=opt)).restore()

    def torch_save(file):
        torch.save([model.state_dict(), opt.state_dict()], file)

    for step in range(200):
        opt.zero_grad()
        model(torch.randn(8, 64)).sum().backward()
        opt.step()
        ours.append(seconds(loop.report, {}))
        peer.append(seconds(synced, Path(folder, "peer"), torch_save))
        saved = Path(folder, f"checkpoint_{step:06d}")
        files = {path.relative_to(saved): path.read_bytes() for path in saved.rglob("*") if path.is_file()}
        bare.append(seconds(bare_save, folder, files))
    ours, peer, bare = (statistics.median(times) * 1e3 for times in (ours, peer, bare))
    detail = f"{ours:.1f} ms against {peer:.1f} ms"
    at_most("Save a small MLP with Adam, against `torch.save` with fsync", ours / peer, 1.5, detail)
    record("That save's system calls alone, against the same", f"{bare / peer:.2f}x ({bare:.1f} ms)")


def long_run(folder):
    """Each step has left an entry in the folder: a sample, or under Tune the step's own checkpoint."""
    loops, times = {}, {10: [], 10_000: []}
    for steps in times:
        (run := Path(folder, str(steps))).mkdir(parents=True)
        for step in range(steps):
            (run / f"sample_{step}.png").touch()
        loops[steps] = Loop(run, weights=np.zeros(100))
        loops[steps].restore()
    os.sync()
    for _ in range(200):
        for steps, loop in loops.items():
            times[steps].append(seconds(loop.report, {}))
    early, late = (statistics.median(each) for each in times.values())
    detail = f"{late * 1e3:.1f} ms against {early * 1e3:.1f} ms"
    at_most("The save at step 10,000, against the one at step 10", late / early, 1.2, detail)


def replay_buffer(folder, count):
    """The time and the peak memory of a save, per transition."""
    (loop := Loop(folder, buffer=(buffer := deque()))).restore()
    loop.report({})  # the first step's check is not a save's cost
    states = [np.full(4, i, np.float32) for i in range(count + 1)]
    buffer.extend((states[i], i % 3, i / 7, states[i + 1], i % 9 == 0) for i in range(count))
    save = min(seconds(lambda: loop.report({})) for _ in range(3))
    tracemalloc.start()
    loop.report({})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    restore = seconds(Loop(folder, buffer=deque()).restore)
    peer = seconds(synced, Path(folder, "peer"), lambda file: pickle.dump(buffer, file))
    measured = (
        f"save {save:.2f} s and {peak >> 20} MiB, restore {restore:.2f} s; pickle saves in {peer:.2f} s"
    )
    record(f"A replay buffer of {count:,} transitions", measured)
    return save / count, peak / count


def main():
    with tempfile.TemporaryDirectory() as folder:
        small_network(f"{folder}/network")
        long_run(f"{folder}/long")
        small, large = (replay_buffer(f"{folder}/{count}", count) for count in (SMALL, LARGE))
    for index, cost in enumerate(("Time", "Memory")):
        what = f"{cost} to save a transition, among {LARGE:,} against among {SMALL:,}"
        at_most(what, large[index] / small[index], GROWTH_LIMIT)


if __name__ == "__main__":
    main()
