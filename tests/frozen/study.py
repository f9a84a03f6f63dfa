"""The search in `format_1`: four trials, one at a time, whose driver was killed in the middle of a rung.

To freeze a new format: python -m tests.frozen.study FOLDER kill. Never change a frozen folder.
"""

import os
import signal
import sys

import numpy as np
from ray import tune

from tune_resume import ResumableTrainable, SafeBOHB


class Walk(ResumableTrainable):
    def setup(self, config):
        self.position, self.generator = np.zeros(4), np.random.default_rng(config["q"])

    def step(self):
        self.position += self.generator.random(4)
        return {"loss": self.config["q"] + self.position.mean() / 9}


class Kill(tune.Callback):
    def on_trial_start(self, iteration, trials, trial, **info):
        if sum(t.run_metadata.last_result.get("training_iteration") == 2 for t in trials) == 1:
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    storage, name = os.path.split(os.path.abspath(sys.argv[1]))
    tune.run(
        Walk,
        name=name,
        storage_path=storage,
        resume="AUTO",
        config={"q": tune.grid_search([0, 1, 2, 3])},
        scheduler=SafeBOHB(max_t=4, reduction_factor=2, metric="loss", mode="min"),
        max_concurrent_trials=1,
        reuse_actors=True,
        callbacks=[Kill()] * (sys.argv[2:] == ["kill"]),
    )
