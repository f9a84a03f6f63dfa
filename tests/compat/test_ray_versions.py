import pytest
import ray
from ray import tune
from ray.train._internal.storage import StorageContext
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining

from tune_resume import SafeBOHB, UnsupportedVersion
from tune_resume.tune.private import internals


@pytest.fixture
def controller(tmp_path, monkeypatch):
    """A real controller, kept from starting a cluster."""
    monkeypatch.setenv("TUNE_MAX_PENDING_TRIALS_PG", "1")
    return TuneController(storage=StorageContext(tmp_path, "exp"))


def test_a_missing_private_name_is_named_when_the_first_trial_is_added(controller):
    del controller._resetting_trials
    with pytest.raises(UnsupportedVersion, match=r"TuneController\._resetting_trials\. Nothing was started"):
        SafeBOHB(metric="loss", mode="min").on_trial_add(controller, Trial("", stub=True))


def test_an_untested_newer_ray_gets_one_warning(controller, monkeypatch, caplog):
    monkeypatch.setattr(ray, "__version__", "9.0.0")
    internals._warn_if_untested.cache_clear()
    for _ in range(2):
        internals.Controller(controller)
    assert caplog.text.count("Ray 9.0.0 is newer than the newest tested one") == 1


def test_the_arguments_of_rays_schedulers_can_be_told_apart():
    def pbt(upper):
        return PopulationBasedTraining(hyperparam_mutations={"lr": tune.uniform(0, upper), "f": lambda: 1})

    assert internals.arguments_of(pbt(1)) == internals.arguments_of(pbt(1)) != internals.arguments_of(pbt(2))
    assert internals.arguments_of(ASHAScheduler()) != internals.arguments_of(ASHAScheduler(grace_period=2))
