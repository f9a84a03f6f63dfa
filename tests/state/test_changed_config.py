"""As under PBT: the checkpoint is another trial's, and the config is new."""

from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

SCHEDULES = {
    "none": lambda opt: None,
    "step": lambda opt: lr_scheduler.StepLR(opt, 2, 0.5),
    "warm-up": lambda opt: lr_scheduler.LambdaLR(opt, lambda step: step / 10),
    "cosine": lambda opt: lr_scheduler.CosineAnnealingLR(opt, 10),
    "plateau": lambda opt: lr_scheduler.ReduceLROnPlateau(opt, patience=0),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_new_rate_takes_effect_at_the_same_point_of_the_schedule(trial, name):
    def setup(config):
        opt = torch.optim.SGD([nn.Parameter(torch.ones(1))], config["lr"])
        return {"opt": opt, "schedule": SCHEDULES[name](opt)}

    def rates(run):
        found = []
        for _ in range(3):
            found.append(run["opt"].param_groups[0]["lr"])
            run["opt"].step()
            if run["schedule"]:
                run["schedule"].step(*[1.0] * (name == "plateau"))
        return found

    donor, heir, always = (trial(setup, {"lr": lr}) for lr in (0.1, 0.4, 0.4))
    rates(donor), rates(always)
    assert heir.restore(donor.save()) == []
    assert rates(heir) == pytest.approx(rates(always), rel=1e-12)


def test_what_training_never_changed_follows_the_new_config(trial):
    def setup(config):
        x = config["x"]
        model = nn.Sequential(nn.Linear(2, 2), nn.Dropout(x), nn.Tanh() if x > 0.3 else nn.ReLU())
        long = {"weights": np.full(int(x * 10), x), "curve": [x * i for i in range(999)]}
        long["replay"] = deque(maxlen=int(x * 2000))
        return {"model": model, "config": config, "steps": 0, "recent": deque(maxlen=int(x * 10)), **long}

    donor, heir = trial(setup, {"x": 0.2, "old": 1}), trial(setup, {"x": 0.5, "new": 1})
    donor.roots["steps"] = 3
    donor["recent"].extend([1, 2])
    donor["replay"].extend(range(300))
    donor["model"][0].weight.data += 1
    heir.restore(donor.save())
    assert (heir["steps"], heir["config"], heir["model"][1].p) == (3, {"x": 0.5, "new": 1}, 0.5)
    assert (list(heir["recent"]), heir["recent"].maxlen, type(heir["model"][2])) == ([1, 2], 5, nn.Tanh)
    assert (heir["weights"].tolist(), heir["curve"][2]) == ([0.5] * 5, 1.0)
    assert (len(heir["replay"]), heir["replay"].maxlen) == (300, 1000)
    assert torch.equal(heir["model"][0].weight, donor["model"][0].weight)


def test_where_both_changed_the_user_is_told_by_name(trial):
    donor, heir = (trial(lambda config: {"epsilon": config["e"]}, {"e": e}) for e in (1.0, 0.5))
    donor.roots["epsilon"] = 0.9
    (note,) = heir.restore(donor.save())
    assert heir["epsilon"] == 0.9 and "makes epsilon 0.5 instead of 1.0" in note


def test_a_new_setting_inside_an_object_that_training_replaced_is_named(trial):
    def setup(config):
        return {"state": SimpleNamespace(step=0, rate=config["lr"], rates=np.full(2, config["lr"]))}

    donor, heir = (trial(setup, {"lr": lr}) for lr in (0.5, 0.25))
    donor.roots["state"] = SimpleNamespace(step=1, rate=0.5, rates=np.full(2, 0.5))
    rate, rates = heir.restore(donor.save())
    assert "makes state.rate 0.25 instead of 0.5" in rate and "may start state.rates differently" in rates
    assert (heir["state"].step, heir["state"].rate) == (1, 0.5)


@pytest.mark.slow
def test_keras_takes_the_new_rate(trial):
    import keras

    donor, heir = (trial(lambda c: {"opt": keras.optimizers.Adam(c["lr"])}, {"lr": lr}) for lr in (0.5, 0.25))
    donor["opt"].iterations.assign(7)
    heir.restore(donor.save())
    assert (float(heir["opt"].learning_rate.numpy()), int(heir["opt"].iterations.numpy())) == (0.25, 7)


def test_under_the_same_config_the_checkpoint_wins_except_for_paths_and_devices(trial):
    first = trial(
        lambda: {"draw": 0.1, "log": "/old/run/log", "device": "cuda:0", "at": torch.device("cuda")}
    )
    second = trial(lambda: {"draw": 0.2, "log": "/new/run/log", "device": "cpu", "at": torch.device("cpu")})
    assert second.restore(first.save()) == ["draw keeps the checkpoint's 0.1; setup now gives 0.2."]
    assert second.roots == {"draw": 0.1, "log": "/new/run/log", "device": "cpu", "at": torch.device("cpu")}


def test_under_the_same_config_a_dict_gains_no_numbered_keys_from_the_new_setup(trial):
    """A hook's key counts every hook that the process has made, so a reused worker's differs."""

    def setup():
        model = nn.Identity()
        return {"handle": model.register_forward_hook(lambda _, __, output: output * 2), "model": model}

    first, second = trial(setup), trial(setup)
    second.restore(first.save())
    assert second["model"](1) == 2
    second["handle"].remove()
    assert second["model"](1) == 1
