"""The data, the toy environment and the noise that the programs share. Every program reports `loss`."""

import os
import pickle
import tempfile
from pathlib import Path

import numpy as np
from ray import tune

EPOCHS = 9
NO_NOISE = "RESUME_BENCHMARK_NO_NOISE"


def regression(rows=256, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 8))
    return x, x @ np.linspace(-1, 1, 8) + 0.1 * rng.normal(size=rows)


def classification(rows=256, seed=0):
    x, y = regression(rows, seed)
    return x, (y > 0).astype(int)


def mse(weights, x, y):
    return float(np.mean((x @ weights - y) ** 2))


def gradient(weights, x, y):
    return 2 * x.T @ (x @ weights - y) / len(y)


def unseeded_rng():
    """Noise that no seed controls. It is switched off while the labels are tested, to compare exactly."""
    return np.random.default_rng(0 if NO_NOISE in os.environ else None)


def rounding_noise(shape):
    """Factors within about 1e-7 of one, standing in for a GPU that sums in any order."""
    return 1 + 1e-7 * unseeded_rng().normal(size=shape)


def report_with_pickle(metrics, state):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "state.pkl").write_bytes(pickle.dumps(state))
        tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))


def load_pickle():
    """What `report_with_pickle` saved, or None at the start."""
    checkpoint = tune.get_checkpoint()
    if not checkpoint:
        return None
    with checkpoint.as_directory() as folder:
        return pickle.loads(Path(folder, "state.pkl").read_bytes())


class Corridor:
    """Walk left or right along ten cells. The last one pays, and leads back to the first."""

    def __init__(self):
        self.position = 0

    def step(self, action):
        self.position = max(0, self.position + (1 if action else -1))
        reward = 1.0 if self.position == 9 else -0.01 * (9 - self.position)
        self.position %= 9
        return self.position, reward


def q_update(q, transition, lr):
    state, action, reward, next_state = transition
    error = reward + 0.9 * q[next_state].max() - q[state, action]
    q[state, action] += lr * error
    return error**2
