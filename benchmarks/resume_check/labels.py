"""Tests a program's label without the search's check: does a resumed run report the unbroken run's losses?

It calls `train`, `save` and `restore` as Tune does, with the programs' noise switched off.
"""

import logging
import multiprocessing
import os
import pickle
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import ray
from ray import tune
from ray.train._internal.session import _TrainingResult
from ray.train._internal.storage import StorageContext
from ray.tune.trainable import wrap_function

from benchmarks.resume_check.catalog import CONFIG
from benchmarks.resume_check.programs.common import EPOCHS, NO_NOISE

PAUSE_AFTER = 3
# Each run is forked from a process that has only imported these, which saves minutes.
LIBRARIES = ["ray.tune", "sklearn.ensemble", "torch", "torch._dynamo", "lightning"]


class StorageWithoutCluster(StorageContext):
    def _get_session_path(self):
        return f"{self.storage_fs_path}-staging"


def resume_gap(program):
    """The largest relative difference in `loss` after the pause. It is 0 for an exact resume."""
    with tempfile.TemporaryDirectory() as folder:
        saved, unbroken = _in_new_process(_run_unbroken, program, Path(folder))
        resumed = _in_new_process(_run_resumed, program, Path(folder), saved)
    if np.array_equal(unbroken, resumed, equal_nan=True):
        return 0.0
    return float(np.max(np.abs(np.subtract(resumed, unbroken) / unbroken)))


def _in_new_process(function, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(LIBRARIES)
    with ProcessPoolExecutor(1, context, initializer=_prepare_process) as process:
        return process.submit(function, *arguments).result()


def _prepare_process():
    os.environ[NO_NOISE] = "1"
    logging.disable(logging.INFO)
    # A new process has generators of its own, and a forked one does not.
    np.random.seed()
    sys.modules["torch"].seed()
    sys.modules["torch"].set_num_threads(1)


def _run_unbroken(program, folder):
    trainable = _start(program, folder / "unbroken")
    for _ in range(PAUSE_AFTER):
        trainable.train()
    saved = trainable.save()
    shutil.copytree(folder / "unbroken", folder / "paused")
    path = Path(saved.checkpoint.path).relative_to(folder / "unbroken")
    # Pickled here, since multiprocessing refuses a tensor that has a graph.
    return pickle.dumps((path, saved.metrics)), _finish(trainable)


def _run_resumed(program, folder, saved):
    path, metrics = pickle.loads(saved)
    trainable = _start(program, folder / "paused")
    trainable.restore(_TrainingResult(tune.Checkpoint.from_directory(folder / "paused" / path), metrics))
    return _finish(trainable)


def _start(program, folder):
    trainable = program.trainable()
    trainable_class = trainable if isinstance(trainable, type) else wrap_function(trainable)
    storage = StorageWithoutCluster(str(folder), "experiment", trial_dir_name="trial")
    return trainable_class(dict(CONFIG), storage=storage)


def _finish(trainable):
    losses = [trainable.train()["loss"] for _ in range(PAUSE_AFTER, EPOCHS)]
    trainable.stop()
    ray.shutdown()  # a program with a child actor has started a Ray of its own
    return losses
