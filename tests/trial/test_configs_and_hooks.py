"""Unusual configs and results, the user's own `load_checkpoint`, and what `initialize_from` leaves out."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

from tune_resume import CannotResume, Loop, ResumableTrainable, UnsavableState, load
from tune_resume.storage import configs


class Count(ResumableTrainable):
    def setup(self, config):
        self.count = 0

    def step(self):
        self.count += 1
        return {"count": self.count}


def test_damage_that_load_checkpoint_finds_elsewhere_renames_nothing(tmp_path, storage):
    class NeedsTeacher(Count):
        def save_checkpoint(self, folder):
            pass

        def load_checkpoint(self, folder):
            load(tmp_path / "teacher", weights=[])

    trainable = NeedsTeacher({}, storage=storage())
    for _ in range(3):
        trainable.train()
        saved = trainable.save()
    with pytest.raises(CannotResume, match=r"checkpoint_000002 is intact.*teacher is missing"):
        NeedsTeacher({}, storage=storage()).restore(saved)
    assert not list(tmp_path.glob("exp/a/damaged_*"))
    list(Loop(tmp_path / "teacher", weights=[1]).steps(1))
    (trainable := NeedsTeacher({}, storage=storage())).restore(saved)
    assert trainable.train()["count"] == 4


def test_nan_in_the_config_does_not_repeat_a_takeover(storage):
    def build(name):
        return Count({"missing": float("nan")}, storage=storage(name))

    (donor := build("donor")).train()
    donors = donor.save()
    (heir := build("heir")).restore(donors)
    heir.train(), heir.train(), heir.save()
    (heir := build("heir")).restore(donors)
    assert [heir.train()["count"], heir.train()["count"]] == [3, 4]


@dataclasses.dataclass
class Settings:
    rate: float = 0.1

    def get(self, name, default=None):
        return getattr(self, name, default)


def test_the_config_may_be_an_object(tmp_path):
    class Train(Count):
        def setup(self, config):
            super().setup(config)
            self.config = Settings()

    (first := Train({})).train()
    (second := Train({})).restore(first.save(tmp_path))
    assert second.train()["count"] == 2
    second.config.rate = 0.2
    with pytest.raises(UnsavableState, match="config had 'rate' changed"):
        second.train()


@pytest.mark.parametrize(
    "change",
    [
        lambda value: value["ids"].append(1),
        lambda value: value["pairs"][0][1].append(1),
        lambda value: value["array"].fill(1),
        lambda value: value.update(rate=np.ones(2)),
        lambda value: value.pop("rate"),
        lambda value: setattr(value["object"], "rate", 1),
    ],
)
def test_any_change_inside_a_config_is_found(change):
    value = {
        "ids": [0],
        "pairs": [(0, [])],
        "array": np.zeros(2),
        "rate": np.nan,
        "object": SimpleNamespace(),
    }
    snapshot = configs.ConfigSnapshot(config := {"nested": value, "other": 1})
    assert snapshot.changed_keys(config) == []
    change(value)
    assert snapshot.changed_keys(config) == ["nested"]


def test_a_step_does_not_convert_a_config_of_plain_data(monkeypatch):
    trainable = Count({"ids": list(range(1000)), "pairs": [(1, "a")], "missing": np.nan})
    monkeypatch.setattr(configs, "to_json", lambda _: pytest.fail("the config was converted"))
    assert trainable.train()["count"] == 1


@pytest.mark.parametrize("follows_advice", [False, True])
def test_a_load_checkpoint_that_undoes_the_new_config_is_named(tmp_path, warned, follows_advice):
    class Train(Count):
        def setup(self, config):
            super().setup(config)
            self.groups = [{"lr": config["lr"]}]

        def save_checkpoint(self, folder):
            return {"groups": self.groups, "count": self.count}

        def load_checkpoint(self, saved):
            self.groups, self.count = saved["groups"], saved["count"]
            if follows_advice:
                self.groups[0]["lr"] = self.config["lr"]

    (donor := Train({"lr": 0.1})).train()
    donor.save(tmp_path)
    Train({"lr": 0.1}).restore(tmp_path)
    assert warned() == ""
    (heir := Train({"lr": 0.2})).restore(tmp_path)
    if follows_advice:
        assert (heir.groups, warned()) == ([{"lr": 0.2}], "")
    else:
        assert "it set groups[0].lr from 0.2 back to 0.1. " in warned()


def test_a_users_value_under_a_reserved_key_is_kept_and_survives_a_redelivery(storage, warned):
    class Tracked(Count):
        def step(self):
            return {"experiment_id": "mlflow-7", "loss": np.array([0.5])}

    trainable = Tracked({}, storage=storage())
    first, second = trainable.train(), trainable.train()
    assert first["user_experiment_id"] == "mlflow-7" != first["experiment_id"] == second["experiment_id"]
    assert warned().count("reported as 'user_experiment_id'") == 1
    trainable.save()
    again = Tracked({}, storage=storage()).train()
    assert (again["redelivered"], again["user_experiment_id"], again["loss"]) == (True, "mlflow-7", 0.5)


class Scaled(ResumableTrainable):
    def setup(self, config):
        measured = 0.0 if "start" in config else 0.5  # a run that starts from another measures nothing
        self.weights, self.scale = [measured], measured
        self.agent = {"mean": measured, "lr": config["lr"], "array": np.full(1, measured)}
        if "start" in config:
            self.initialize_from(config["start"], only=config["only"])


def test_initialize_from_loads_the_plain_values_that_only_names_and_warns_of_others(tmp_path, warned):
    Scaled({"lr": 0.1}).save(tmp_path)

    def start(only):
        new = Scaled({"lr": 0.2, "start": str(tmp_path), "only": only})
        return new.weights, new.scale, new.agent["mean"], new.agent["lr"]

    assert (start(["weights", "scale"]), warned()) == (([0.5], 0.5, 0.0, 0.2), "")
    assert start(["agent"]) == ([0.0], 0.0, 0.0, 0.2)
    assert "did not load agent.mean: " in warned()
    assert (start(["agent", "agent.mean"]), warned()) == (([0.0], 0.0, 0.5, 0.2), "")
    assert start(None) == ([0.0], 0.0, 0.0, 0.2)
    assert "did not load weights[0]: " in warned()
    load(tmp_path, weights=(weights := [0.0]))
    assert weights == [0.5]
