"""States made of many small objects: a small network saved every step, and a growing replay buffer."""

import os
import pickle
import statistics
import sys
import tempfile
import time
import tracemalloc
from collections import deque

import numpy as np
import torch

from tune_resume import Loop

SMALL, LARGE, GROWTH_LIMIT = 100_000, 1_000_000, 1.5


def seconds(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def synced(folder, write):
    with open(os.path.join(folder, "peer"), "wb") as file:
        write(file)
        file.flush()
        os.fsync(file.fileno())


def small_network(folder):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    opt, ours, peer = torch.optim.Adam(model.parameters()), [], []
    (loop := Loop(folder, model=model, opt=opt)).restore()
    for _ in range(100):
        opt.zero_grad()
        model(torch.randn(8, 64)).sum().backward()
        opt.step()
        ours.append(seconds(lambda: loop.report({})))
        peer.append(
            seconds(lambda: synced(folder, lambda f: torch.save([model.state_dict(), opt.state_dict()], f)))
        )
    ours, peer = statistics.median(ours), statistics.median(peer)
    print(f"A small network with Adam: {ours * 1e3:.1f} ms a save; torch.save and fsync {peer * 1e3:.1f} ms")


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
    peer = seconds(lambda: synced(folder, lambda file: pickle.dump(buffer, file)))
    print(
        f"{count:,} transitions: save {save:.2f} s, {peak >> 20} MiB; "
        f"restore {restore:.2f} s; pickle {peer:.2f} s"
    )
    return save / count, peak / count


def main():
    with tempfile.TemporaryDirectory() as folder:
        small_network(f"{folder}/network")
        small, large = (replay_buffer(f"{folder}/{count}", count) for count in (SMALL, LARGE))
    ratios = {"time": large[0] / small[0], "memory": large[1] / small[1]}
    for name, ratio in ratios.items():
        verdict = "ok" if ratio <= GROWTH_LIMIT else "MISSED"
        print(f"{name} a transition, large / small: {ratio:.2f} (limit {GROWTH_LIMIT}) {verdict}")
    return int(max(ratios.values()) > GROWTH_LIMIT)


if __name__ == "__main__":
    sys.exit(main())
