"""NumPy and scikit-learn programs that lose nothing that training depends on."""

import functools
import gc
import os
import resource
import shutil
import socket
import tempfile
import threading
import time
import uuid
from datetime import datetime

import numpy as np
import psutil
import ray
from ray import tune

from benchmarks.resume_check.programs.common import (
    EPOCHS,
    classification,
    gradient,
    load_pickle,
    mse,
    regression,
    report_with_pickle,
    rounding_noise,
    unseeded_rng,
)
from tune_resume import Loop, ResumableTrainable


class Descent:
    """Gradient descent on a linear model, for the classes that differ only in what else they keep."""

    def setup(self, config):
        self.x, self.y = regression()
        self.weights = np.zeros(8)

    def descend(self):
        self.weights -= self.config["lr"] * gradient(self.weights, self.x, self.y)
        return mse(self.weights, self.x, self.y)


class SavesWeights(tune.Trainable):
    def save_checkpoint(self, checkpoint_dir):
        np.save(os.path.join(checkpoint_dir, "weights.npy"), self.weights)

    def load_checkpoint(self, checkpoint_dir):
        self.weights = np.load(os.path.join(checkpoint_dir, "weights.npy"))


def odd_timings(config):
    x, y = regression()
    start, weights = load_pickle() or (0, np.zeros(8))
    launched = time.time()
    for epoch in range(start, EPOCHS):
        tic = time.time()
        time.sleep(0.3 if epoch == start else 0.02)  # the first epoch of a process compiles
        weights -= config["lr"] * gradient(weights, x, y)
        toc = time.time()
        speed = {"sps": int(256 / (toc - tic)), "lap": round(toc - tic, 1), "wall": round(toc - launched, 2)}
        metrics = {"loss": mse(weights, x, y), "perf": speed, "at": datetime.now().strftime("%H:%M")}
        report_with_pickle(metrics, (epoch + 1, weights))


class AverageMeter:
    def __init__(self):
        self.value, self.total, self.count = 0.0, 0.0, 0

    def update(self, value):
        self.value, self.total, self.count = value, self.total + value, self.count + 1


class TimingsOnSelf(Descent, ResumableTrainable):
    def setup(self, config):
        super().setup(config)
        self.t0, self.meter, self.laps = time.time(), AverageMeter(), []

    def step(self):
        self.tick = time.perf_counter()
        loss = self.descend()
        self.meter.update(time.perf_counter() - self.tick)
        self.laps.append(round(1000 * self.meter.value))
        return {"loss": loss, "bt": self.meter.total / self.meter.count, "age": time.time() - self.t0}


class ProcessIds(Descent, ResumableTrainable):
    def setup(self, config):
        super().setup(config)
        self.owner, self.machine = os.getpid(), socket.gethostname()

    def step(self):
        where = {"worker": os.getpid(), "who": f"{self.machine}:{self.owner}", "tid": threading.get_ident()}
        return {"loss": self.descend(), **where}


def memory_use(config):
    loop = Loop()
    x, y = regression()
    weights = np.zeros(8)
    loop.track(weights=weights)
    for _ in loop.steps(EPOCHS):
        weights -= config["lr"] * gradient(weights, x, y)
        usage = {
            "rss_mb": psutil.Process().memory_info().rss // 2**20,
            "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
            "ram_percent": psutil.virtual_memory().percent,
            "objects": len(gc.get_objects()),
        }
        loop.report({"loss": mse(weights, x, y), **usage})


class RunIdAndScratchFolder(Descent, SavesWeights):
    def setup(self, config):
        super().setup(config)
        self.run_id, self.scratch = uuid.uuid4().hex[:8], tempfile.mkdtemp()
        self.run_name = f"{datetime.now():%Y%m%d-%H%M}-{self.trial_id}"

    def step(self):
        loss = self.descend()
        predictions = os.path.join(self.scratch, f"predictions_{self.iteration}.npy")
        np.save(predictions, self.x @ self.weights)
        return {"loss": loss, "run": self.run_id, "name": self.run_name, "predictions": predictions}

    def cleanup(self):
        shutil.rmtree(self.scratch)


def rounding_noise_in_loop(config):
    loop = Loop()
    x, y = regression()
    weights = np.zeros(8, np.float32)
    loop.track(weights=weights)
    for _ in loop.steps(EPOCHS):
        for rows in np.split(np.random.permutation(256), 8):
            grad = gradient(weights, x[rows], y[rows]) * rounding_noise(8)
            weights -= config["lr"] * grad.astype(np.float32)
        loss = float(np.float32(mse(weights, x, y)))
        loop.state["best"] = min(loss, loop.state.get("best", loss))
        loop.report({"loss": loss, "best": loop.state["best"]})


def coarse_accuracy(config):
    (x, y), (x_test, y_test) = regression(), classification(rows=20, seed=1)
    start, weights = load_pickle() or (0, np.zeros(8))
    for epoch in range(start, EPOCHS):
        rows = unseeded_rng().choice(256, 32)  # as when loader threads race to fill a batch
        weights -= config["lr"] * gradient(weights, x[rows], y[rows])
        accuracy = float(np.mean((x_test @ weights > 0) == y_test))
        report_with_pickle({"loss": mse(weights, x, y), "accuracy": accuracy}, (epoch + 1, weights))


class Diverges(Descent, ResumableTrainable):
    def step(self):
        with np.errstate(all="ignore"):
            for _ in range(200):
                self.weights -= 1e4 * self.config["lr"] * gradient(self.weights, self.x, self.y)
        return {"loss": mse(self.weights, self.x, self.y), "best": float("inf"), "auc": None}


def shared_data(config, data):
    from sklearn.neural_network import MLPClassifier

    x, y = data
    model = MLPClassifier((16,), learning_rate_init=config["lr"], random_state=0)
    start, model = load_pickle() or (0, model)
    for epoch in range(start, EPOCHS):
        model.partial_fit(x, y, classes=[0, 1])
        report_with_pickle({"loss": model.loss_, "accuracy": model.score(x, y)}, (epoch + 1, model))


@functools.cache
def read_shard(number):
    time.sleep(0.02)
    return regression(seed=number)


class WarmCache(SavesWeights):
    def setup(self, config):
        self.weights, self.features = np.zeros(8), {}

    def step(self):
        began = time.monotonic()
        for number in (0, 1 + self.iteration % 4):
            x, y = read_shard(number)
            if number not in self.features:
                self.features[number] = np.tanh(x)
            self.weights -= self.config["lr"] * gradient(self.weights, self.features[number], y)
        return {"loss": mse(self.weights, self.features[number], y), "io": round(time.monotonic() - began, 2)}


def checkpoints_every_third_epoch(config):
    x, y = regression()
    start, weights = load_pickle() or (0, np.zeros(8))
    for epoch in range(start, EPOCHS):
        weights -= config["lr"] * gradient(weights, x, y)
        metrics = {"loss": mse(weights, x, y), "epoch": epoch}
        if (epoch + 1) % 3 == 0:
            report_with_pickle(metrics, (epoch + 1, weights))
        else:
            tune.report(metrics)


@ray.remote(num_cpus=0)
class Sampler:
    def __init__(self, seed):
        self.rng, self.served = np.random.default_rng(seed), 0

    def sample(self):
        self.served += 32
        return self.rng.choice(256, 32), self.served


class ChildActor(ResumableTrainable):
    def setup(self, config):
        self.x, self.y = regression()
        self.weights, self.sampler = np.zeros(8), Sampler.remote(0)

    def step(self):
        rows, served = ray.get(self.sampler.sample.remote())
        self.weights -= self.config["lr"] * gradient(self.weights, self.x[rows], self.y[rows])
        return {"loss": mse(self.weights, self.x, self.y), "samples": served}


class HistoryForPlots(Descent, SavesWeights):
    def setup(self, config):
        super().setup(config)
        self.history = []  # only ever appended to

    def step(self):
        self.history.append(self.descend())
        return {"loss": self.history[-1]}


class GrowingForest(ResumableTrainable):
    def setup(self, config):
        from sklearn.ensemble import RandomForestClassifier
        from sklearn.model_selection import train_test_split

        self.x, self.x_test, self.y, self.y_test = train_test_split(*classification())
        self.forest = RandomForestClassifier(n_estimators=0, warm_start=True, n_jobs=2)

    def step(self):
        self.forest.n_estimators += 5
        self.forest.fit(self.x, self.y)
        return {"loss": 1 - self.forest.score(self.x_test, self.y_test)}
