"""NumPy and scikit-learn programs that lose state at a resume. A comment marks each mistake."""

import ctypes
import random
import time
from collections import deque

import numpy as np
from ray import tune

from benchmarks.resume_check.programs.common import (
    EPOCHS,
    Corridor,
    classification,
    gradient,
    load_pickle,
    mse,
    q_update,
    regression,
    report_with_pickle,
    rounding_noise,
)
from tune_resume import Loop, ResumableTrainable


class RunningMeanStd:
    def __init__(self, size):
        self.count, self.total, self.squares = 0, np.zeros(size), np.zeros(size)

    def normalize(self, batch):
        self.count += len(batch)
        self.total += batch.sum(0)
        self.squares += (batch**2).sum(0)
        mean = self.total / self.count
        return (batch - mean) / np.sqrt(self.squares / self.count - mean**2 + 1e-8)


class ForgetsNormalizer(tune.Trainable):
    def setup(self, config):
        self.weights, self.normalizer = np.zeros(8), RunningMeanStd(8)

    def step(self):
        x, y = regression(seed=self.iteration)
        x = self.normalizer.normalize(x)
        self.weights -= self.config["lr"] * gradient(self.weights, x, y)
        return {"loss": mse(self.weights, x, y)}

    def save_checkpoint(self, checkpoint_dir):
        return {"weights": self.weights}  # and not the normalizer

    def load_checkpoint(self, checkpoint):
        self.weights = checkpoint["weights"]


def forgets_replay_buffer(config):
    buffer = deque(maxlen=10_000)  # empty again after a resume
    start, q, env, rng = load_pickle() or (0, np.zeros((10, 2)), Corridor(), random.Random(0))
    for epoch in range(start, EPOCHS):
        for _ in range(100):
            state = env.position
            action = rng.randrange(2) if rng.random() < 0.5 else int(q[state].argmax())
            next_state, reward = env.step(action)
            buffer.append((state, action, reward, next_state))
        errors = [q_update(q, transition, config["lr"]) for transition in rng.sample(buffer, 64)]
        report_with_pickle({"loss": float(np.mean(errors))}, (epoch + 1, q, env, rng))


def never_reads_checkpoint(config):
    from sklearn.linear_model import SGDClassifier
    from sklearn.metrics import log_loss

    x, y = classification()
    model = SGDClassifier(loss="log_loss", learning_rate="constant", eta0=config["lr"])
    for _ in range(EPOCHS):  # tune.get_checkpoint is never called
        model.partial_fit(x, y, classes=[0, 1])
        metrics = {"loss": log_loss(y, model.predict_proba(x)), "accuracy": model.score(x, y)}
        report_with_pickle(metrics, model)


def repeats_an_epoch(config):
    x, y = regression()
    start, weights = load_pickle() or (0, np.zeros(8))
    for epoch in range(start, EPOCHS):
        weights -= config["lr"] / (1 + 0.1 * epoch) * gradient(weights, x, y)
        report_with_pickle({"loss": mse(weights, x, y)}, (epoch, weights))  # should be epoch + 1


def saves_half_precision(config):
    x, y = regression()
    start, weights = load_pickle() or (0, np.zeros(8))
    weights = weights.astype(np.float64)
    for epoch in range(start, EPOCHS):
        began = time.perf_counter()
        weights -= config["lr"] * gradient(weights, x, y)
        took = time.perf_counter() - began
        metrics = {"loss": mse(weights, x, y), "epoch_time": took, "rows_per_s": len(y) / took}
        report_with_pickle(metrics, (epoch + 1, weights.astype(np.float16)))  # rounded, to save space


def forgets_momentum_in_noise(config):
    x, y = regression()
    start, weights = load_pickle() or (0, np.zeros(8))
    velocity = np.zeros(8)  # not saved
    for epoch in range(start, EPOCHS):
        for rows in np.split(np.arange(256), 16):
            velocity = 0.1 * velocity + gradient(weights, x[rows], y[rows]) * rounding_noise(8)
            weights -= config["lr"] * velocity
        report_with_pickle({"loss": mse(weights, x, y)}, (epoch + 1, weights))


steps_done = 0


class ModuleGlobal(ResumableTrainable):
    def setup(self, config):
        self.x, self.y = regression()
        self.weights = np.zeros(8)

    def step(self):
        global steps_done  # not on self
        for rows in np.split(np.random.permutation(256), 8):
            steps_done += 1
            warm_up = min(1.0, steps_done / 100)
            self.weights -= warm_up * self.config["lr"] * gradient(self.weights, self.x[rows], self.y[rows])
        return {"loss": mse(self.weights, self.x, self.y)}


def adagrad(lr):
    squares = 0.0  # only the closure holds it

    def update(weights, grad):
        nonlocal squares
        squares = squares + grad**2
        return weights - lr * grad / np.sqrt(squares + 1e-8)

    return update


class Closure(ResumableTrainable):
    def setup(self, config):
        self.x, self.y = regression()
        self.weights, self.update = np.zeros(8), adagrad(config["lr"])

    def step(self):
        self.weights = self.update(self.weights, gradient(self.weights, self.x, self.y))
        return {"loss": mse(self.weights, self.x, self.y)}


class Annealer:
    temperature = 1.0

    @classmethod
    def cool(cls):
        cls.temperature *= 0.99  # on the class, not on an instance


class ClassAttribute(ResumableTrainable):
    def setup(self, config):
        self.x, self.y = regression()
        self.weights, self.annealer = np.zeros(8), Annealer()

    def step(self):
        for _ in range(50):
            candidate = self.weights + 0.1 * np.random.normal(size=8)
            rise = mse(candidate, self.x, self.y) - mse(self.weights, self.x, self.y)
            if rise < -self.annealer.temperature * np.log(np.random.random()):
                self.weights = candidate
            self.annealer.cool()
        return {"loss": mse(self.weights, self.x, self.y)}


libc = ctypes.CDLL(None)


class CGenerator(ResumableTrainable):
    def setup(self, config):
        libc.srand(42)  # its state is inside the C library
        self.x, self.y = regression()
        self.weights = np.zeros(8)

    def step(self):
        rows = [libc.rand() % 256 for _ in range(32)]
        self.weights -= self.config["lr"] * gradient(self.weights, self.x[rows], self.y[rows])
        return {"loss": mse(self.weights, self.x, self.y)}


class EnvironmentNotSaved(ResumableTrainable):
    not_saved = ("env",)  # though an episode goes on from one step to the next

    def setup(self, config):
        self.env, self.q = Corridor(), np.zeros((10, 2))

    def step(self):
        errors = []
        for _ in range(64):
            state, action = self.env.position, int(random.random() < 0.7)
            next_state, reward = self.env.step(action)
            errors.append(q_update(self.q, (state, action, reward, next_state), self.config["lr"]))
        return {"loss": float(np.mean(errors))}


def local_learning_rate(config):
    loop = Loop()
    x, y = regression()
    weights, lr = np.zeros(8), config["lr"]
    loop.track(weights=weights)
    for _ in loop.steps(EPOCHS):
        weights -= lr * gradient(weights, x, y)
        lr *= 0.95  # belongs in loop.state
        loop.report({"loss": mse(weights, x, y)})
