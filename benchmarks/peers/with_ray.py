"""Stock Ray, with a checkpoint at every step and `Tuner.restore`. Arguments: bohb|asha FOLDER SEED."""

import os
import sys

import numpy as np
import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler, HyperBandForBOHB
from ray.tune.search import ConcurrencyLimiter
from ray.tune.search.bohb import TuneBOHB

from benchmarks.peers.digits import MAX_T, RANGES, REDUCTION_FACTOR, WORKERS, Training


class Digits(tune.Trainable):
    def setup(self, config):
        self.training = Training(config)

    def step(self):
        return {"loss": self.training.step()}

    def save_checkpoint(self, checkpoint_dir):
        return self.training.state()

    def load_checkpoint(self, checkpoint):
        vars(self.training).update(checkpoint)

    def reset_config(self, new_config):
        self.setup(new_config)
        return True


def algorithm(name, seed):
    halving = {"max_t": MAX_T, "reduction_factor": REDUCTION_FACTOR}
    if name == "asha":
        return {"scheduler": ASHAScheduler(**halving)}
    searcher = ConcurrencyLimiter(TuneBOHB(seed=seed), max_concurrent=4)  # as in Ray's BOHB example
    return {"scheduler": HyperBandForBOHB(**halving), "search_alg": searcher}


def search(name, folder, seed):
    np.random.seed(seed)
    ray.init(address="local", num_cpus=WORKERS, include_dashboard=False)
    space = {key: tune.loguniform(*limits) for key, limits in RANGES.items()}
    if name == "asha":  # by default 200 trials would be queued, and a resume would start any of them first
        os.environ["TUNE_MAX_PENDING_TRIALS_PG"] = str(WORKERS)
    if tune.Tuner.can_restore(experiment := f"{folder}/digits"):
        tune.Tuner.restore(experiment, Digits, resume_errored=True).fit()
        return
    tuning = tune.TuneConfig(
        metric="loss", mode="min", num_samples=1000, reuse_actors=True, **algorithm(name, seed)
    )
    running = tune.RunConfig(
        name="digits",
        storage_path=folder,
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
        failure_config=tune.FailureConfig(max_failures=3),
        verbose=0,
    )
    tune.Tuner(Digits, param_space=space, tune_config=tuning, run_config=running).fit()


if __name__ == "__main__":
    search(sys.argv[1], sys.argv[2], int(sys.argv[3]))
