"""What `fit` refuses before it starts anything."""

import pytest

from tune_resume import CannotResume, UnsupportedVersion
from tune_resume.integrations.ray_train import fit

pytestmark = pytest.mark.slow


def test_a_trainer_of_ray_train_v1_is_refused_with_the_version_that_is_needed(monkeypatch):
    from ray.train.data_parallel_trainer import DataParallelTrainer

    monkeypatch.setenv("RAY_TRAIN_V2_ENABLED", "0")
    with pytest.raises(UnsupportedVersion, match="DataParallelTrainer.* from Ray 2.51 on"):
        fit(DataParallelTrainer(lambda: None))


def test_it_is_refused_outside_a_trial():
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    with pytest.raises(CannotResume, match="outside a Tune trial"):
        fit(DataParallelTrainer(lambda: None))
