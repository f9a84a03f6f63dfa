import numpy as np
import pytest
from ray import tune

from tests.audit.test_object_store import bucket  # noqa: F401
from tune_resume import ResumableTrainable
from tune_resume.check.judge import Rules, judge
from tune_resume.storage.layout import CHECK
from tune_resume.tune.probe import CHDIR_VARIABLE, Probe, ProbeTrial, run_probe


class Momentum(ResumableTrainable):
    def setup(self, config):
        self.not_saved = config["not_saved"]
        self.weights, self.velocity = np.random.rand(3), np.zeros(3)

    def step(self):
        self.velocity += np.random.rand(3)
        self.weights += self.velocity
        return {}


@pytest.mark.extra
@pytest.mark.parametrize(("not_saved", "outcome"), [((), "verified"), (("velocity",), "differs")])
def test_the_runs_save_restore_and_compare_there(bucket, tmp_path, monkeypatch, not_saved, outcome):  # noqa: F811
    monkeypatch.setenv(CHDIR_VARIABLE, "0")
    storage = tune.Experiment("exp", Momentum, storage_path=bucket(outcome)).storage  # moto keeps its objects
    storage.trial_dir_name = f"{CHECK}/check_0"
    probe = Probe(Momentum, {"not_saved": not_saved}, ProbeTrial("check", "check"), storage, scratch=tmp_path)
    straight, saved = run_probe(probe)
    assert saved.checkpoint.filesystem.type_name == "s3"
    assert judge(straight, lambda: run_probe(probe.resuming(saved, 1))[0], 1, Rules()).outcome == outcome
