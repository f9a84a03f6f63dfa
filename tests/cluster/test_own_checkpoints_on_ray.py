"""A function that keeps its checkpoints outside Tune, as a trainer with a `TuneReportCallback` does."""

import json
from pathlib import Path

import pytest
import ray
from ray import tune

from tests.audit.folders import audit
from tune_resume import SafeBOHB


@pytest.mark.extra
def test_it_is_promoted_counted_on_and_trusted(cluster, tmp_path):
    def train(config):
        own = tmp_path / tune.get_context().get_trial_id()
        for epoch in range(int(own.read_text()) + 1 if own.exists() else 1, 100):
            own.write_text(str(epoch))
            tune.report({"loss": config["floor"] + 1 / epoch, "epoch": epoch})

    with ray.init(address=cluster.address):
        analysis = tune.run(
            train,
            config={"floor": tune.grid_search([0.0, 0.1])},
            metric="loss",
            mode="min",
            scheduler=SafeBOHB(max_t=4, reduction_factor=4, on_restart="raise", verify_resume=False),
            storage_path=str(tmp_path),
            name="exp",
            max_concurrent_trials=1,
            reuse_actors=True,
            verbose=0,
        )

    rows = map(json.loads, Path(analysis.best_trial.path, "result.json").read_text().splitlines())
    counts = [(row["iterations_since_restore"], row["training_iteration"], row["epoch"]) for row in rows]
    assert counts == [(1, 1, 1), (1, 2, 2), (2, 3, 3), (3, 4, 4)]
    assert audit(tmp_path / "exp")["experiments"][0]["best"]["trial_id"] == analysis.best_trial.trial_id
