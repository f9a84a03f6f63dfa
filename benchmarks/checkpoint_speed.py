"""Save and restore 384 MiB of weights and Adam moments through Tune's storage, beside stock Ray.

The contenders take turns, and each figure is a median unless it says otherwise. Restores read from the
page cache, into a trainable that has just been set up. Stock's best round is one in which the allocator
gives it used memory, which needs no page faults. A pause is what it costs a reused worker to save one
trial, reset, restore one, and take a first step.
"""

import argparse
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

from benchmarks import checkouts
from benchmarks.rows import at_most, record
from tune_resume import ResumableTrainable

ROUNDS, PAUSES, LAYERS, STATE = 7, 3, 8, 384 << 20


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


def pauses(folder, width, layers):
    """Our time and stock's."""
    trainables = [make(cls, folder, width, layers) for cls in (Ours, Stock)]
    seconds = {type(trainable): defaultdict(list) for trainable in trainables}
    for _ in range(PAUSES):
        for trainable in trainables:
            cls = type(trainable)
            timed(seconds[cls]["step"], trainable.train)
            saved = timed(seconds[cls]["save"], trainable.save)
            storage = storage_of(cls, folder)
            timed(seconds[cls]["reset"], partial(trainable.reset, trainable.config, storage=storage))
            timed(seconds[cls]["restore"], trainable.restore, saved)
            timed(seconds[cls]["first step"], trainable.train)
            shutil.rmtree(saved.checkpoint.path)
    medians = [
        {phase: statistics.median(each) for phase, each in found.items()} for found in seconds.values()
    ]
    return [sum(median.values()) - median["step"] for median in medians]


def run_one():
    ray.init(address="local", num_cpus=1, include_dashboard=False)
    with tempfile.TemporaryDirectory() as folder:
        seconds, memory = measure(f"{folder}/large")
        for size, width, layers in (("96 KiB", 64, 2), ("192 MiB", 2048, 4)):
            ours, stock = pauses(f"{folder}/{width}", width, layers)
            seconds |= {f"ours pause {size}": [ours], f"stock pause {size}": [stock]}
    checkouts.answer(memory=[memory], **seconds)


def record_rows(found, at):
    def compare(ours, peer, summary=statistics.median):
        ours, peer = summary(found[ours]), summary(found[peer])
        return ours / peer, f"{ours * 1e3:.0f} ms against {peer * 1e3:.0f} ms"

    ratio, detail = compare("ours save", "raw")
    at_most(f"Save 384 MiB, hashed and synced, against a raw synced write{at}", ratio, 1.0, detail)
    at_most(f"Extra memory in that save{at}", 100 * max(found["memory"]) / STATE, 10, unit="%")
    for rounds, summary in (("best round against best round", min), ("medians", statistics.median)):
        ratio, detail = compare("ours restore", "stock restore", summary)
        at_most(f"Restore it, verified, against stock's unverified restore, {rounds}{at}", ratio, 0.7, detail)
    for size in ("96 KiB", "192 MiB"):
        ratio, detail = compare(f"ours pause {size}", f"stock pause {size}")
        record(f"A pause with {size}, against stock's, which syncs nothing{at}", f"{ratio:.2f}x ({detail})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--other", help=checkouts.HELP)
    parser.add_argument(
        "--rounds", type=int, default=1, help=f"processes, each of which saves {ROUNDS} times"
    )
    parser.add_argument("--one", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        run_one()
        return
    with checkouts.packages(arguments.other) as packages:
        found = {at: defaultdict(list) for at in packages}
        for _ in range(arguments.rounds):
            for at, folder in packages.items():
                for name, values in checkouts.run_in(folder, "checkpoint_speed").items():
                    found[at][name] += values
    for at, figures in found.items():
        record_rows(figures, at)


if __name__ == "__main__":
    main()
