"""SafeBOHB from the plain call, as docs/preemption.md sets it up. Arguments: FOLDER SEED."""

import sys

import numpy as np
import ray
from ray import tune

from benchmarks.peers.digits import MAX_T, RANGES, WORKERS, Training
from tune_resume import ResumableTrainable, SafeBOHB


class Digits(ResumableTrainable):
    def setup(self, config):
        self.training = Training(config)

    def step(self):
        return {"loss": self.training.step()}


def search(folder, seed):
    np.random.seed(seed)
    ray.init(address="local", num_cpus=WORKERS, include_dashboard=False)
    tune.run(
        Digits,
        config={name: tune.loguniform(*limits) for name, limits in RANGES.items()},
        num_samples=1000,
        metric="loss",
        mode="min",
        scheduler=SafeBOHB(max_t=MAX_T),
        name="digits",
        storage_path=folder,
        resume="AUTO",
        reuse_actors=True,
        verbose=0,
    )


if __name__ == "__main__":
    search(sys.argv[1], int(sys.argv[2]))
