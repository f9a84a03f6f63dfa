"""The smallest programs that the harness can run: one that resumes exactly, and one that does not."""

import numpy as np

from tests.frameworks.harness import mark_step
from tune_resume import Loop


def train(config):
    loop = Loop(config["folder"], config=config)
    weights = np.ones(4)
    if config.get("tracks_weights", True):
        loop.track(weights=weights)
    for step in loop.steps(6):
        mark_step(config, step)
        weights -= config["lr"] * (weights + np.random.normal(size=4))
        loop.report({"loss": float(weights @ weights)})
    return {"weights": weights}
