"""Save and restore 384 MiB of weights and Adam moments through Tune's storage, beside stock Ray.

The contenders take turns, and each figure is a median unless it says otherwise. Restores read from the
page cache, into a trainable that has just been set up. Stock's best round is one in which the allocator
gives it used memory, which needs no page faults. A pause is what it costs a reused worker to save one
trial, reset, restore one, and take a first step.
"""

import os
import shutil
import statistics
import sys
import tempfile
import threading
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import psutil
import ray
import torch
from ray import tune
from ray.train._internal.storage import StorageContext
from torch import nn

from benchmarks.checkpoint_rows import report
from tune_resume import ResumableTrainable

ROUNDS, LAYERS, STATE = 7, 8, 384 << 20
SAVE_LIMIT, MEMORY_LIMIT, RESTORE_LIMIT = 1.25, 0.10, 0.7


class Training:
    def setup(self, config):
        width = config["width"]
        self.model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(config["layers"])))
        self.opt = torch.optim.Adam(self.model.parameters())

    def step(self):
        self.opt.zero_grad()
        self.model(torch.randn(2, self.config["width"])).sum().backward()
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

    def reset_config(self, new_config):
        self.setup(new_config)
        return True


def storage_of(cls, folder):
    return StorageContext(folder, "experiment", trial_dir_name=cls.__name__)


def make(cls, folder, width=2048, layers=LAYERS):
    return cls(config={"width": width, "layers": layers}, storage=storage_of(cls, folder))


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


def timed(times, action, *arguments):
    os.sync()  # so that nobody pays for another's unsynced writes
    started = time.perf_counter()
    result = action(*arguments)
    times.append(time.perf_counter() - started)
    return result


def measure(folder):
    seconds = defaultdict(list)
    trainables = {"ours": make(Ours, folder), "stock": make(Stock, folder)}
    trainables["ours"].train()
    memory, first = extra_memory(trainables["ours"].save)
    shutil.rmtree(first.checkpoint.path)
    for _ in range(ROUNDS):
        timed(seconds["raw"], raw_write, trainables["ours"].tensors(), raw := Path(folder, "raw"))
        raw.unlink()
        for name, trainable in trainables.items():
            trainable.train()
            saved = timed(seconds[f"{name} save"], trainable.save)
            timed(seconds[f"{name} restore"], (fresh := make(type(trainable), folder)).restore, saved)
            if not all(torch.equal(*pair) for pair in zip(fresh.tensors(), trainable.tensors(), strict=True)):
                sys.exit(f"The restored state ({name}) is not the saved one.")
            del fresh
            shutil.rmtree(saved.checkpoint.path)
    return seconds, memory


def pauses(folder, name, width, layers):
    trainables = [make(cls, folder, width, layers) for cls in (Ours, Stock)]
    seconds = {type(trainable): defaultdict(list) for trainable in trainables}
    for _ in range(ROUNDS):
        for trainable in trainables:
            cls = type(trainable)
            timed(seconds[cls]["step"], trainable.train)
            saved = timed(seconds[cls]["save"], trainable.save)
            storage = storage_of(cls, folder)
            timed(seconds[cls]["reset"], partial(trainable.reset, trainable.config, storage=storage))
            timed(seconds[cls]["restore"], trainable.restore, saved)
            timed(seconds[cls]["first step"], trainable.train)
            shutil.rmtree(saved.checkpoint.path)
    total = {}
    for cls, phases in seconds.items():
        median = {phase: statistics.median(times) * 1e3 for phase, times in phases.items()}
        print(f"{name}, {cls.__name__}:", ", ".join(f"{phase} {ms:.1f} ms" for phase, ms in median.items()))
        total[cls] = sum(median.values()) - median["step"]
    print(
        f"a pause with {name} / stock's, which syncs and verifies nothing: {total[Ours] / total[Stock]:.2f}"
    )


def main():
    ray.init(address="local", num_cpus=1, include_dashboard=False)
    with tempfile.TemporaryDirectory() as folder:
        seconds, memory = measure(f"{folder}/large")
        pauses(f"{folder}/small_pauses", "96 KiB", width=64, layers=2)
        pauses(f"{folder}/large_pauses", "192 MiB", width=2048, layers=4)
    ray.shutdown()
    median = {name: statistics.median(values) for name, values in seconds.items()}
    best = {name: min(values) for name, values in seconds.items()}
    for name, values in seconds.items():
        print(f"{name:14} {median[name]:.3f} s  ({min(values):.3f} to {max(values):.3f})")
    rows = [
        ("save / raw synced write", median["ours save"] / median["raw"], SAVE_LIMIT),
        ("extra memory in a save / state", memory / STATE, MEMORY_LIMIT),
        ("verified restore / stock's", median["ours restore"] / median["stock restore"], RESTORE_LIMIT),
        ("the same, best round / best round", best["ours restore"] / best["stock restore"], RESTORE_LIMIT),
    ]
    return report(rows)


if __name__ == "__main__":
    sys.exit(main())
