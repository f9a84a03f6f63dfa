"""With Ray's real `Trial`, and no cluster."""

import shutil
from pathlib import Path

import pytest
from ray import tune
from ray.train._internal.storage import StorageContext
from ray.tune.experiment import Trial

from tune_resume.tune.driver import checkpoint_records as records


def trial_with(tmp_path, iterations, num_to_keep=None):
    storage = StorageContext(tmp_path, "exp", trial_dir_name="trial")
    trial = Trial("", stub=True, storage=storage, checkpoint_config=tune.CheckpointConfig(num_to_keep))
    add(trial, iterations)
    return trial


def add(trial, iterations):
    results = {f"checkpoint_{i:06d}": {"training_iteration": i} for i in iterations}
    for name in results:
        Path(trial.path, name).mkdir(parents=True)
    records.register(trial, results, records.folder_of(trial).names())


def test_ray_restores_the_newest_registered_checkpoint_and_numbers_the_next_after_it(tmp_path):
    trial = trial_with(tmp_path, [3, 7])
    assert records.latest_if_own(trial).name == "checkpoint_000007"
    assert records.known_iterations(trial) == {"checkpoint_000003": 3, "checkpoint_000007": 7}
    assert trial.storage.current_checkpoint_index == 7


def test_checkpoints_that_are_gone_do_not_count_against_num_to_keep(tmp_path):
    trial = trial_with(tmp_path, [1, 2], num_to_keep=2)
    shutil.rmtree(Path(trial.path, "checkpoint_000002"))
    add(trial, [3])
    assert records.folder_of(trial).names() == ["checkpoint_000001", "checkpoint_000003"]


@pytest.mark.parametrize(("deleted", "left"), [([2], "checkpoint_000001"), ([1, 2], None)])
def test_a_missing_checkpoint_is_replaced_by_the_newest_that_is_left(tmp_path, deleted, left):
    trial = trial_with(tmp_path, [1, 2])
    assert records.forget_latest_if_missing(trial) is None
    for number in deleted:
        shutil.rmtree(Path(trial.path, f"checkpoint_{number:06d}"))
    assert records.forget_latest_if_missing(trial).startswith("checkpoint_000002 is missing")
    assert (trial.checkpoint and Path(trial.checkpoint.path).name) == left
