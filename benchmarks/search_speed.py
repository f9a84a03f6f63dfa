"""A whole search (17 trials, max_t=9, 2 workers, TuneBOHB) beside stock Ray and beside two bare actors.

Each contender runs in a new process on a new Ray, timed from its first request for a worker to its result.
A step takes about 0.5 s. In the large search, each trial also holds 192 MiB that every step changes.
"""

import argparse
import inspect
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import psutil
import ray
import torch
from ray import tune
from ray.tune.schedulers import HyperBandForBOHB
from ray.tune.search.bohb import TuneBOHB
from sklearn.datasets import load_digits

from benchmarks import checkouts
from benchmarks.rows import at_least, at_most, record
from tune_resume import ResumableTrainable, SafeBOHB

STEP_S, STEPS, KILL_EVERY_S, GIVE_UP_S = 0.5, 75, 15, 400
LARGE_MIB, FINALISTS = 192, 6
SHARES = ("in steps", "before a worker's first", "after its last", "between them")


class Training:
    def setup(self, config):
        images, labels = load_digits(return_X_y=True)
        self.images, self.labels = torch.tensor(images / 16).float(), torch.tensor(labels)
        self.model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10))
        self.optimizer = torch.optim.Adam(self.model.parameters(), config["lr"])
        self.ballast = torch.ones(config["mib"] << 18)

    def step(self):
        for _ in range(self.config["batches"]):
            batch = torch.randint(len(self.labels), (256,))
            self.optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(self.model(self.images[batch]), self.labels[batch])
            loss.backward()
            self.optimizer.step()
        self.ballast += 1
        return {"loss": loss.item()}


class Safe(Training, ResumableTrainable):
    pass


class Stock(Training, tune.Trainable):
    def save_checkpoint(self, checkpoint_dir):
        state = [self.model.state_dict(), self.optimizer.state_dict(), self.ballast]
        torch.save(state, Path(checkpoint_dir, "state.pt"))

    def load_checkpoint(self, checkpoint):
        model, optimizer, self.ballast = torch.load(Path(checkpoint, "state.pt"))
        self.model.load_state_dict(model)
        self.optimizer.load_state_dict(optimizer)

    def reset_config(self, new_config):
        self.setup(new_config)
        return True


class Bare(Training):
    def __init__(self, batches, mib):
        self.config = {"lr": 1e-3, "batches": batches, "mib": mib}
        self.setup(self.config)


class Watch(tune.Callback):
    """Notes when each process took its steps, and kills a worker now and then if asked to."""

    def __init__(self, kills):
        self.steps, self.kills = defaultdict(list), 0  # the start and end of each, by process
        self._next_kill = time.monotonic() + KILL_EVERY_S if kills else float("inf")

    def on_trial_result(self, iteration, trials, trial, result, **info):
        now = time.monotonic()
        self.steps[result["pid"]].append((now - result["time_this_iter_s"], now))
        if time.monotonic() > self._next_kill:
            self._next_kill, self.kills = self._next_kill + KILL_EVERY_S, self.kills + 1
            psutil.Process(result["pid"]).kill()

    def shares(self, started, ended):
        """Of the two cores' time. They mean something only if two processes took all the steps."""
        workers, whole = self.steps.values(), 2 * (ended - started)
        stepping = sum(end - start for steps in workers for start, end in steps)
        before = sum(steps[0][0] - started for steps in workers)
        after = sum(ended - steps[-1][1] for steps in workers)
        parts = stepping, before, after, whole - stepping - before - after
        return {name: seconds / whole for name, seconds in zip(SHARES, parts, strict=True)}


def bare(batches, mib=0):
    started = time.monotonic()
    actors = [ray.remote(num_cpus=1)(Bare).remote(batches, mib) for _ in range(2)]
    ray.get([actor.__ray_ready__.remote() for actor in actors])
    start_up_s = time.monotonic() - started
    ray.get([actors[step % 2].step.remote() for step in range(STEPS)])
    return {"seconds": time.monotonic() - started, "start_up_s": start_up_s}


def search(batches, safe, mib=0, reuse=True, kills=False, verify_resume=True):
    has_check = "verify_resume" in inspect.signature(SafeBOHB).parameters  # an earlier release has none
    options = {"verify_resume": verify_resume} if has_check else {}
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        analysis = tune.run(
            Safe if safe else Stock,
            config={"lr": tune.loguniform(1e-4, 1e-1), "batches": batches, "mib": mib},
            scheduler=SafeBOHB(max_t=9, **options) if safe else HyperBandForBOHB(max_t=9),
            search_alg=TuneBOHB(seed=0),
            num_samples=17,
            metric="loss",
            mode="min",
            reuse_actors=reuse,
            max_failures=10,
            raise_on_failed_trial=False,
            time_budget_s=GIVE_UP_S,
            callbacks=[watch := Watch(kills)],
            storage_path=folder,
            verbose=0,
        )
        ended = time.monotonic()  # deleting the checkpoints is no part of the search
    finalists = sum(trial.last_result.get("training_iteration", 0) >= 9 for trial in analysis.trials)
    if safe and finalists != FINALISTS:
        sys.exit(f"{finalists} trials reached max_t; {FINALISTS} should have.")
    steps, shares = sum(map(len, watch.steps.values())), watch.shares(started, ended)
    counts = {"steps": steps, "processes": len(watch.steps), "kills": watch.kills, "finalists": finalists}
    return {"seconds": ended - started, **counts, **shares}


SMALL = {
    "bare": bare,
    "safe": partial(search, safe=True),
    "safe, unchecked": partial(search, safe=True, verify_resume=False),
    "stock": partial(search, safe=False),
}
LARGE = {f"{name}, large": partial(SMALL[name], mib=LARGE_MIB) for name in ("bare", "safe", "stock")}
SLOW = {
    "stock, no reuse": partial(search, safe=False, reuse=False),
    "safe, killed": partial(search, safe=True, kills=True),
    "stock, killed": partial(search, safe=False, kills=True),
}


def run_one(name, batches):
    ray.init(address="local", num_cpus=2, include_dashboard=False)
    checkouts.answer(**(SMALL | LARGE | SLOW)[name](batches))


def batches_a_step():
    torch.set_num_threads(1)
    (training := Bare(500, mib=0)).step()
    started = time.monotonic()
    training.step()
    return round(500 * STEP_S / (time.monotonic() - started))


def measure(names, packages, batches, rounds):
    """The median of each figure, by a contender's name and the words for its package."""
    runs = defaultdict(list)
    for _ in range(rounds):
        for name in names:
            for at, folder in packages.items():
                if name.startswith("safe") or not at:
                    runs[name + at].append(checkouts.run_in(folder, "search_speed", name, batches))
                    print(f"{name}{at}: {runs[name + at][-1]}", flush=True)
    return {
        name: {figure: statistics.median(run[figure] for run in found) for figure in found[0]}
        for name, found in runs.items()
    }


def against(ours, peer):
    """The ratio of their times, and the times in words."""
    return ours["seconds"] / peer["seconds"], f"{ours['seconds']:.1f} s against {peer['seconds']:.1f} s"


def record_time(what, ours, peer, limit):
    ratio, detail = against(ours, peer)
    at_most(what, ratio, limit, detail)


def record_speed(what, ours, peer, limit):
    ratio, detail = against(ours, peer)
    at_least(what, 1 / ratio, limit, detail)


def record_shares(what, figures):
    if figures["processes"] == 2:
        shares = ", ".join(f"{figures[name]:.0%} {name}" for name in SHARES)
        record(f"Where the two cores' time went {what}", shares)


def record_small(found, at):
    checked, unchecked = found["safe" + at], found["safe, unchecked" + at]
    record_time(f"Time with `verify_resume=False`, against bare actors{at}", unchecked, found["bare"], 1.05)
    record_time(f"Time with the check on, against bare actors{at}", checked, found["bare"], 1.3)
    record_speed(f"Speed with the check on, against stock with reuse{at}", checked, found["stock"], 1.3)
    record_shares(f"with `verify_resume=False`{at}", unchecked)
    record_shares(f"with the check on{at}", checked)


def record_large(found, at):
    ours, size = found["safe, large" + at], f"with {LARGE_MIB} MiB a trial and the check on"
    record_time(f"Time {size}, against bare actors{at}", ours, found["bare, large"], 1.5)
    record_speed(f"Speed {size}, against stock with reuse{at}", ours, found["stock, large"], 1.8)
    record_shares(size + at, ours)


def record_slow(found, at):
    ours, killed, stock = found["safe" + at], found["safe, killed" + at], found["stock, killed"]
    record_speed(f"Speed against stock without reuse{at}", ours, found["stock, no reuse"], 4)
    allowed = {"seconds": ours["seconds"] + killed["kills"] * found["bare"]["start_up_s"]}
    what = f"a worker killed every {KILL_EVERY_S} s"
    record_time(f"Time with {what}, against no kills plus the start-ups{at}", killed, allowed, 1.5)
    if not at:
        ending = f"{stock['finalists']:g} of {FINALISTS} finalists reached `max_t`"
        record(f"Stock with reuse and {what}", f"{stock['seconds']:.1f} s; {ending}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1, help="the median is shown")
    parser.add_argument("--other", help=checkouts.HELP)
    parser.add_argument("--slow", action="store_true", help="add stock without reuse, and killed workers")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        run_one(arguments.one[0], int(arguments.one[1]))
        return
    groups = [
        (SMALL, record_small),
        (LARGE, record_large),
        *([(SLOW, record_slow)] if arguments.slow else []),
    ]
    with checkouts.packages(arguments.other) as packages:
        batches, found = batches_a_step(), {}
        for names, record_group in groups:
            found |= measure(names, packages, batches, arguments.rounds)
            for at in packages:
                record_group(found, at)


if __name__ == "__main__":
    main()
