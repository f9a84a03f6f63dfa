"""A whole search (17 trials, max_t=9, 2 workers, TuneBOHB) beside stock Ray and beside two bare actors.

Each contender runs in a new process on a new Ray, timed from its first request for a worker to its result.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import ray
import torch
from ray import tune
from ray.tune.schedulers import HyperBandForBOHB
from ray.tune.search.bohb import TuneBOHB
from sklearn.datasets import load_digits

from tune_resume import ResumableTrainable, SafeBOHB

STEP_S, STEPS, KILL_EVERY_S, GIVE_UP_S = 0.5, 75, 15, 400


class Training:
    def setup(self, config):
        images, labels = load_digits(return_X_y=True)
        self.images, self.labels = torch.tensor(images / 16).float(), torch.tensor(labels)
        self.model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10))
        self.optimizer = torch.optim.Adam(self.model.parameters(), config["lr"])

    def step(self):
        for _ in range(self.config["batches"]):
            batch = torch.randint(len(self.labels), (256,))
            self.optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(self.model(self.images[batch]), self.labels[batch])
            loss.backward()
            self.optimizer.step()
        return {"loss": loss.item()}


class Safe(Training, ResumableTrainable):
    pass


class Stock(Training, tune.Trainable):
    def save_checkpoint(self, checkpoint_dir):
        torch.save([self.model.state_dict(), self.optimizer.state_dict()], Path(checkpoint_dir, "state.pt"))

    def load_checkpoint(self, checkpoint):
        model, optimizer = torch.load(Path(checkpoint, "state.pt"))
        self.model.load_state_dict(model)
        self.optimizer.load_state_dict(optimizer)

    def reset_config(self, new_config):
        self.setup(new_config)
        return True


class Bare(Training):
    def __init__(self, batches):
        self.config = {"lr": 1e-3, "batches": batches}
        self.setup(self.config)


class Watch(tune.Callback):
    """Counts steps and processes, and kills a worker now and then if asked to."""

    def __init__(self, kills):
        self.steps, self.pids, self.kills = 0, set(), 0
        self._next_kill = time.monotonic() + KILL_EVERY_S if kills else float("inf")

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.steps += 1
        self.pids.add(result["pid"])
        if time.monotonic() > self._next_kill:
            self._next_kill, self.kills = self._next_kill + KILL_EVERY_S, self.kills + 1
            psutil.Process(result["pid"]).kill()


def bare(batches):
    started = time.monotonic()
    actors = [ray.remote(num_cpus=1)(Bare).remote(batches) for _ in range(2)]
    ray.get([actor.__ray_ready__.remote() for actor in actors])
    start_up_s = time.monotonic() - started
    ray.get([actors[step % 2].step.remote() for step in range(STEPS)])
    return {"steps": STEPS, "processes": 2, "start_up_s": start_up_s}


def search(batches, safe, reuse=True, kills=False, verify_resume=True):
    with tempfile.TemporaryDirectory() as folder:
        analysis = tune.run(
            Safe if safe else Stock,
            config={"lr": tune.loguniform(1e-4, 1e-1), "batches": batches},
            scheduler=SafeBOHB(max_t=9, verify_resume=verify_resume) if safe else HyperBandForBOHB(max_t=9),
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
    finalists = sum(trial.last_result.get("training_iteration", 0) >= 9 for trial in analysis.trials)
    return {"steps": watch.steps, "processes": len(watch.pids), "kills": watch.kills, "finalists": finalists}


CONTENDERS = {
    "bare actors": bare,
    "SafeBOHB": lambda batches: search(batches, safe=True),
    "SafeBOHB, unchecked": lambda batches: search(batches, safe=True, verify_resume=False),
    "stock, tuned": lambda batches: search(batches, safe=False),
    "stock, default": lambda batches: search(batches, safe=False, reuse=False),
    "SafeBOHB, killed": lambda batches: search(batches, safe=True, kills=True),
    "stock, tuned, killed": lambda batches: search(batches, safe=False, kills=True),
}


def run_one(name, batches):
    ray.init(num_cpus=2, include_dashboard=False)
    started = time.monotonic()
    figures = CONTENDERS[name](batches)
    print("FIGURES", json.dumps({"seconds": time.monotonic() - started, **figures}), flush=True)


def batches_a_step():
    torch.set_num_threads(1)
    (training := Bare(500)).step()
    started = time.monotonic()
    training.step()
    return round(500 * STEP_S / (time.monotonic() - started))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="the median is shown")
    parser.add_argument("--one", nargs=2, metavar=("CONTENDER", "BATCHES"))
    arguments = parser.parse_args()
    if arguments.one:
        return run_one(arguments.one[0], int(arguments.one[1]))
    batches, runs = batches_a_step(), {name: [] for name in CONTENDERS}
    for _ in range(arguments.rounds):
        for name in CONTENDERS:
            command = [sys.executable, __file__, "--one", name, str(batches)]
            output = subprocess.run(command, capture_output=True, text=True).stdout
            found = output.partition("FIGURES")[2].partition("\n")[0]
            runs[name].append(json.loads(found or '{"seconds": Infinity, "ended": "in an error"}'))
            print(f"{name}: {runs[name][-1]}", flush=True)
    took = {name: statistics.median(run["seconds"] for run in runs[name]) for name in runs}
    print("Medians:", ", ".join(f"{name} {seconds:.1f} s" for name, seconds in took.items()))
    print(f"{took['SafeBOHB'] / took['bare actors']:.2f}x the time of bare actors (limit 1.3)")
    print(f"{took['SafeBOHB, unchecked'] / took['bare actors']:.2f}x with verify_resume=False")
    print(f"{took['stock, tuned'] / took['SafeBOHB']:.2f}x as fast as tuned stock (target 1.3)")
    print(f"{took['stock, default'] / took['SafeBOHB']:.2f}x as fast as default stock (target 4)")
    start_up_s = statistics.median(run["start_up_s"] for run in runs["bare actors"])
    allowed = took["SafeBOHB"] + start_up_s * statistics.median(
        run["kills"] for run in runs["SafeBOHB, killed"]
    )
    print(
        f"Killed: {took['SafeBOHB, killed'] / allowed:.2f}x the undisturbed time plus start-ups (limit 1.5)"
    )
    return None


if __name__ == "__main__":
    main()
