"""One run of a search that samples its own configurations, written as the README writes it."""

import json
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import ray
from ray import tune
from ray.tune.search import BasicVariantGenerator
from ray.tune.stopper import MaximumIterationStopper

from tune_resume import ResumableTrainable, SafeBOHB


class Train(ResumableTrainable):
    def setup(self, config):
        self.weight = np.random.rand()

    def step(self):
        stage = Path(self.config["stage"])
        time.sleep(random.SystemRandom().random() / 20)
        with open(stage / "steps", "a") as steps:
            steps.write(f"{self.config['x']!r} {self.iteration + 1}\n")
        for fault in stage.glob("kill-*"):
            _, victim, after = fault.name.split("-")
            if len((stage / "steps").read_text().splitlines()) >= int(after):
                fault.rename(stage / f"killed-{victim}")
                os.kill(
                    os.getpid() if victim == "worker" else int((stage / "driver").read_text()), signal.SIGKILL
                )
        self.weight *= 0.5 + np.random.rand() / 10
        return {"loss": abs(self.config["x"] - 0.7) + self.weight / 100}


def searcher_and_space(name):
    if name == "TuneBOHB":
        from ray.tune.search.bohb import TuneBOHB

        return TuneBOHB(seed=0), tune.uniform(0, 1)
    if name == "OptunaSearch":
        from optuna.samplers import TPESampler
        from ray.tune.search.optuna import OptunaSearch

        return OptunaSearch(sampler=TPESampler(seed=0, n_startup_trials=3)), tune.uniform(0, 1)
    if name == "random":
        return name, tune.uniform(0, 1)
    if name == "BasicVariantGenerator":
        return BasicVariantGenerator(max_concurrent=2), tune.uniform(0, 1)
    return None, tune.sample_from(lambda: np.random.rand()) if name == "sample_from" else tune.uniform(0, 1)


def search(stage, sampler, num_samples, max_t=3, entry="tune.run", stop=None, **options):
    searcher, x = searcher_and_space(sampler)
    if isinstance(stop, int):
        stop = MaximumIterationStopper(stop)
    space = {"x": x, "stage": str(stage)}
    scheduler = SafeBOHB(max_t=max_t, seed=0, parallelism=1, verify_resume=False)
    tuning = {"metric": "loss", "mode": "min", "scheduler": scheduler, "search_alg": searcher}
    tuning |= {"num_samples": num_samples, "reuse_actors": True, **options}
    running = {"name": "exp", "storage_path": str(stage), "stop": stop, "verbose": 0}
    if entry == "Tuner":
        tuning, running = tune.TuneConfig(**tuning), tune.RunConfig(**running)
        results = tune.Tuner(Train, param_space=space, tune_config=tuning, run_config=running).fit()
    elif entry == "Tuner.restore":
        results = tune.Tuner.restore(str(stage / "exp"), Train).fit()
    else:
        results = tune.ResultGrid(tune.run(Train, config=space, resume="AUTO", **tuning, **running))
    return {result.config["x"]: list(result.metrics_dataframe["loss"]) for result in results}


def main(stage, address, environment, options):
    with open(stage / "log", "a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    os.environ.update(environment)
    (stage / "driver").write_text(str(os.getpid()))
    np.random.seed()  # a forked process would repeat its parent's draws
    ray.init(address=address)
    try:
        (stage / "curves.json").write_text(json.dumps(list(search(stage, **options).items())))
    finally:
        ray.shutdown()
