import gc
import sys
import weakref

import pytest
import ray
from ray import tune

from tune_resume import Loop

torch = pytest.importorskip("torch")


@pytest.mark.extra
def test_a_loop_in_a_reused_worker_frees_the_last_trials_model(cluster, tmp_path):
    def train(config):
        gc.disable()
        made = vars(sys).setdefault("weights_of_each_trial", [])  # lasts as long as the worker
        loop = Loop()
        metrics = {"earlier": len(made), "alive": sum(weight() is not None for weight in made)}
        model = torch.nn.Linear(4, 4)
        made.append(weakref.ref(model.weight))
        loop.track(model=model)
        for _ in loop.steps(2):
            loop.report(metrics)

    with ray.init(cluster.address):
        options = {"reuse_actors": True, "resources_per_trial": {"cpu": 2}, "verbose": 0}
        trials = tune.run(train, num_samples=3, storage_path=str(tmp_path), **options).trials
    assert sorted(trial.last_result["earlier"] for trial in trials) == [0, 1, 2]
    assert [trial.last_result["alive"] for trial in trials] == [0, 0, 0]
