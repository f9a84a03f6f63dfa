"""Save and restore 384 MiB of weights and Adam moments through Tune's storage, beside stock Ray.

The contenders take turns, and each figure is a median. Restores read from the page cache, into a
trainable that has just been set up, as after a pause.
"""

import os
import shutil
import statistics
import sys
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path

import psutil
import ray
import torch
from ray import tune
from ray.train._internal.storage import StorageContext
from torch import nn

from tune_resume import ResumableTrainable

ROUNDS, STATE = 7, 384 << 20
SAVE_LIMIT, MEMORY_LIMIT, RESTORE_LIMIT = 1.25, 0.10, 0.8


class Training:
    def setup(self, config):
        self.model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(8)))
        self.opt = torch.optim.Adam(self.model.parameters())

    def step(self):
        self.opt.zero_grad()
        self.model(torch.randn(2, 2048)).sum().backward()
        self.opt.step()
        return {"loss": 0}

    def tensors(self):
        moments = [s[name] for s in self.opt.state.values() for name in ("exp_avg", "exp_avg_sq")]
        return [tensor.detach() for tensor in (*self.model.parameters(), *moments)]


class Ours(Training, ResumableTrainable):
    pass


class Stock(Training, tune.Trainable):
    def save_checkpoint(self, folder):
        torch.save([self.model.state_dict(), self.opt.state_dict()], f"{folder}/state.pt")

    def load_checkpoint(self, folder):
        weights, moments = torch.load(f"{folder}/state.pt")
        self.model.load_state_dict(weights)
        self.opt.load_state_dict(moments)


def make(cls, folder):
    return cls(config={}, storage=StorageContext(folder, "experiment", trial_dir_name=cls.__name__))


def raw_write(tensors, path):
    with open(path, "wb") as file:
        for tensor in tensors:
            file.write(tensor.numpy().data)
        file.flush()
        os.fsync(file.fileno())


def extra_memory(action):
    process, done = psutil.Process(), threading.Event()
    seen = [process.memory_info().rss]

    def sample():
        while not done.wait(0.001):
            seen.append(process.memory_info().rss)

    (sampler := threading.Thread(target=sample)).start()
    result = action()
    done.set()
    sampler.join()
    return max(seen) - seen[0], result


def measure(folder):
    seconds = defaultdict(list)

    def timed(name, action, *arguments):
        os.sync()  # so that nobody pays for another's unsynced writes
        started = time.perf_counter()
        result = action(*arguments)
        seconds[name].append(time.perf_counter() - started)
        return result

    trainables = {"ours": make(Ours, folder), "stock": make(Stock, folder)}
    trainables["ours"].train()
    memory, first = extra_memory(trainables["ours"].save)
    shutil.rmtree(first.checkpoint.path)
    for _ in range(ROUNDS):
        timed("raw", raw_write, trainables["ours"].tensors(), raw := Path(folder, "raw"))
        raw.unlink()
        for name, trainable in trainables.items():
            trainable.train()
            saved = timed(f"{name} save", trainable.save)
            timed(f"{name} restore", (fresh := make(type(trainable), folder)).restore, saved)
            if not all(torch.equal(*pair) for pair in zip(fresh.tensors(), trainable.tensors(), strict=True)):
                sys.exit(f"The restored state ({name}) is not the saved one.")
            del fresh
            shutil.rmtree(saved.checkpoint.path)
    return seconds, memory


def main():
    ray.init(address="local", num_cpus=1, include_dashboard=False)
    with tempfile.TemporaryDirectory() as folder:
        seconds, memory = measure(folder)
    ray.shutdown()
    median = {name: statistics.median(values) for name, values in seconds.items()}
    for name, values in seconds.items():
        print(f"{name:14} {median[name]:.3f} s  ({min(values):.3f} to {max(values):.3f})")
    rows = [
        ("save / raw synced write", median["ours save"] / median["raw"], SAVE_LIMIT),
        ("extra memory in a save / state", memory / STATE, MEMORY_LIMIT),
        ("verified restore / stock's", median["ours restore"] / median["stock restore"], RESTORE_LIMIT),
    ]
    for name, ratio, limit in rows:
        print(f"{name}: {ratio:.3f} (limit {limit}) {'ok' if ratio <= limit else 'MISSED'}")
    return int(any(ratio > limit for _, ratio, limit in rows))


if __name__ == "__main__":
    sys.exit(main())
