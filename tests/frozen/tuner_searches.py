"""The `Tuner` searches in `format_1_tuner`, one for each scheduler. They use public names only.

    python -m tests.frozen.tuner_searches freeze FOLDER    run each search unbroken, then again until killed
    python -m tests.frozen.tuner_searches resume FOLDER    resume each, and write its numbers beside it

Freeze with the release whose files are wanted. Never change a frozen folder.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import ray
from ray import tune
from ray.tune.schedulers import PopulationBasedTraining
from ray.tune.search.bohb import TuneBOHB

from tune_resume import Loop, ResumableTrainable, SafeBOHB, SafeHyperBand, SafeScheduler

# The driver is killed once it has logged this many results.
KILLED_AFTER = {"bohb": 11, "hyperband": 12, "pbt": 6}


class Walk(ResumableTrainable):
    seed = 0

    def setup(self, config):
        self.rate, self.position = config["rate"], np.zeros(4)

    def step(self):
        self.position += self.rate * np.random.random(4)
        return {"loss": float(-self.position.mean())}


def walk(config):
    loop = Loop(seed=0)
    loop.track(position=(position := np.zeros(4)))
    for _ in loop.steps():
        position += config["rate"] * np.random.random(4)
        loop.report({"loss": float(-position.mean())})


class KillsDriver(tune.Callback):
    """`tuner.pkl` holds it, so the environment says whether it acts."""

    results = 0

    def on_trial_result(self, **info):
        self.results += 1

    def on_step_end(self, **info):
        if self.results >= int(os.environ.get("KILLED_AFTER", sys.maxsize)):
            os.kill(os.getpid(), signal.SIGKILL)


def trainable_and_space(name):
    if name == "bohb":
        return Walk, {"rate": tune.uniform(0, 1)}
    if name == "hyperband":
        return walk, {"rate": tune.grid_search([3, 1, 4, 2, 6, 5])}
    return Walk, {"rate": tune.grid_search([1.0, 3.0])}


def tuning(name):
    """Nothing here depends on timing: trials run one at a time, or in step."""
    if name == "bohb":
        scheduler, searcher = SafeBOHB(max_t=4, reduction_factor=2), TuneBOHB(seed=0)
        return {"scheduler": scheduler, "search_alg": searcher, "num_samples": 7, "max_concurrent_trials": 1}
    if name == "hyperband":
        return {"scheduler": SafeHyperBand(max_t=3), "max_concurrent_trials": 1}
    pbt = PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=2,
        hyperparam_mutations={"rate": tune.uniform(0, 9)},
        resample_probability=0,
        perturbation_factors=(1.5, 1.5),
        synch=True,
    )
    return {"scheduler": SafeScheduler(pbt)}


def start(name, folder):
    np.random.seed(0)
    trainable, space = trainable_and_space(name)
    running = tune.RunConfig(
        name=name,
        storage_path=str(folder),
        stop={"training_iteration": 7},
        callbacks=[KillsDriver()],
        failure_config=tune.FailureConfig(max_failures=3),
        verbose=0,
    )
    settings = tune.TuneConfig(metric="loss", mode="min", reuse_actors=True, **tuning(name))
    return tune.Tuner(trainable, param_space=space, tune_config=settings, run_config=running).fit()


def resume(name, folder):
    trainable, space = trainable_and_space(name)
    return tune.Tuner.restore(str(folder / name), trainable, param_space=space).fit()


def write_numbers(results, path):
    """Each trial's rate and loss at each iteration. A step that ran twice must have given the same."""
    trials = []
    for result in results:
        rows = map(json.loads, Path(result.path, "result.json").read_text().splitlines())
        trials.append(sorted({(r["training_iteration"], r["config"]["rate"], r["loss"]) for r in rows}))
    path.write_text(json.dumps(sorted(trials)) + "\n")


def main(command, folder, name=None):
    folder = Path(folder).absolute()
    if command == "start":
        start(name, folder)
        return
    address = ray.init(num_cpus=2, include_dashboard=False).address_info["address"]
    for name, killed_after in KILLED_AFTER.items():
        if command == "resume":
            write_numbers(resume(name, folder), folder / f"{name}-resumed.json")
            continue
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            write_numbers(start(name, scratch), folder / f"{name}-unbroken.json")
        environment = {**os.environ, "RAY_ADDRESS": address, "KILLED_AFTER": str(killed_after)}
        killed = subprocess.run([sys.executable, "-m", __spec__.name, "start", folder, name], env=environment)
        assert killed.returncode == -signal.SIGKILL


if __name__ == "__main__":
    # From the imported module, so that the pickles name these classes and do not hold their code.
    from tests.frozen import tuner_searches

    tuner_searches.main(*sys.argv[1:])
