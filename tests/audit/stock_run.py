"""Run stock Ray Tune into faults, one experiment each: `python stock_run.py STORAGE`.

The last experiment waits for ever with `STORAGE/ready` in place, so that the caller can kill its driver.
"""

import math
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import ray
from ray import tune
from ray.tune.schedulers import HyperBandScheduler, PopulationBasedTraining

STORAGE = Path(sys.argv[1])


class Counter(tune.Trainable):
    def setup(self, config):
        self.steps = 0

    def reset_config(self, config):
        self.steps = 0
        return True

    def step(self):
        self.steps += 1
        died = STORAGE / "worker died"
        if self.steps == self.config.get("dies_at") and not died.exists():
            died.touch()
            os._exit(1)
        return {"loss": math.nan if self.config["x"] < 0 else self.config["x"] + 1 / self.steps}

    def save_checkpoint(self, folder):
        Path(folder, "steps").write_text(str(self.steps))

    def load_checkpoint(self, folder):
        self.steps = int(Path(folder, "steps").read_text())


def never_restores(config):
    for step in range(1, 100):
        tune.report({"loss": config["x"] + 1 / step})


def saves_every_step(config):
    for step in range(1, 5):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "steps").write_text(str(step))
            tune.report({"loss": config["x"] + 1 / step}, checkpoint=tune.Checkpoint.from_directory(folder))


def second_to_start_fails(config):
    with (STORAGE / "starts").open("a") as starts:
        if starts.tell() == 1:
            raise TypeError("a mistake")
        starts.write(".")
    tune.report({"loss": 1.0})
    tune.report({"loss": 0.5})


class DeletePausedCheckpoint(tune.Callback):
    def on_step_begin(self, iteration, trials, **info):
        for trial in trials:
            if trial.config["x"] == 1 and trial.status == "PAUSED" and trial.checkpoint:
                shutil.rmtree(trial.checkpoint.path, ignore_errors=True)


class WaitToBeKilled(tune.Callback):
    def on_trial_result(self, iteration, trials, trial, result, **info):
        if trial.config["x"] == 2 and result["training_iteration"] == 3:
            self.hang = True

    def on_step_end(self, iteration, trials, **info):
        if getattr(self, "hang", False) and list(STORAGE.glob("killed/*/result.json")):
            (STORAGE / "ready").touch()
            time.sleep(600)


def run(name, trainable, xs, config=(), **options):
    tune.run(
        trainable,
        name=name,
        config={"x": tune.grid_search(xs), **dict(config)},
        metric="loss",
        mode="min",
        storage_path=str(STORAGE),
        raise_on_failed_trial=False,
        reuse_actors=True,
        verbose=0,
        **options,
    )


def halving():
    return HyperBandScheduler(max_t=4, reduction_factor=2)


def until(iteration):
    return {"training_iteration": iteration}


def main():
    ray.init(address="local", num_cpus=1, include_dashboard=False, log_to_driver=False)
    every = tune.CheckpointConfig
    field = [9, 8, 7, 1, 5, 6]  # the second bracket, which has a pause, takes the last three
    run("healthy", Counter, field, scheduler=halving())
    run("pruned", saves_every_step, [1, 2], checkpoint_config=every(num_to_keep=1))
    pbt = PopulationBasedTraining(
        time_attr="training_iteration", perturbation_interval=2, hyperparam_mutations={"x": [1, 2, 3]}
    )
    run("pbt", Counter, [1, 5], scheduler=pbt, stop=until(8))
    run("nan", Counter, [-1, 2], stop=until(2))
    run("never-restores", never_restores, field, scheduler=halving())
    run("deleted", Counter, field, scheduler=halving(), callbacks=[DeletePausedCheckpoint()])
    run("fail-fast", second_to_start_fails, [1, 2, 3], stop=until(2), fail_fast=True)
    rarely = every(checkpoint_frequency=2)
    run("rewound", Counter, [1], {"dies_at": 4}, stop=until(5), max_failures=1, checkpoint_config=rarely)
    os.environ["TUNE_GLOBAL_CHECKPOINT_S"] = "0"
    run("killed", Counter, [1, 2, 3], stop=until(4), checkpoint_config=rarely, callbacks=[WaitToBeKilled()])


if __name__ == "__main__":
    main()
