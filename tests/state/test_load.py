"""Filling objects by hand: `load`, and the `only` of `initialize_from`."""

import copy
import datetime
import json
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from tune_resume import CheckpointDamaged, StateMismatch, load
from tune_resume.checkpoint.manifest import read_manifest
from tune_resume.checkpoint.writer import measure


def network(p=0.1, out=1):
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Dropout(p), nn.Linear(3, out))


def same(a, b):
    return all(map(torch.equal, a.state_dict().values(), b.state_dict().values()))


@pytest.fixture
def trained(trial):
    def setup():
        model = network()
        return {"model": model, "opt": torch.optim.Adam(model.parameters()), "log": {"best": 9, "pool": []}}

    run = trial(setup)
    run["model"](torch.randn(4, 2)).sum().backward()
    run["opt"].step()
    run["model"].eval()
    run["log"]["pool"].append(copy.deepcopy(run["model"]))
    run.roots["days"] = [datetime.date(2020, 1, 1)]
    return run


def edit_state(checkpoint, change):
    """As another machine, or another person, would have written it."""
    manifest, file = read_manifest(checkpoint), Path(checkpoint.path, "tune_resume/state.json")
    document = json.loads(file.read_bytes())
    for node in document["nodes"] + document["setup"]:
        change(node)
    file.write_text(json.dumps(document))
    manifest.files["tune_resume/state.json"] = measure(lambda: [file.read_bytes()])
    file.with_name("manifest.json").write_bytes(manifest.to_bytes())


def test_fills_the_named_objects_and_leaves_modes_and_generators_alone(trained):
    path, model, log = trained.save().path, network(0.5), {}
    opt, before = torch.optim.Adam(model.parameters()), random.getstate()
    load(path, model=model, opt=opt, log=log)
    assert same(model, trained["model"]) and model.training and model[2].p == 0.5
    assert set(map(id, opt.state)) == set(map(id, model.parameters()))
    assert log["best"] == 9 and same(log["pool"][0], model) and random.getstate() == before


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda model: torch.compile(model, backend="eager")])
def test_a_wrapper_on_either_side_does_not_matter(trial, trained, wrap):
    wrapped = trial(lambda: {"model": wrap(trained["model"])})
    load(wrapped.save().path, model=(bare := network()))
    load(trained.save().path, model=wrap(inner := network()))
    assert same(bare, trained["model"]) and same(inner, trained["model"])


def test_tensors_marked_as_saved_on_a_gpu_load_on_the_cpu(trained):
    saved, model, log = trained.save(), network().double(), {}
    edit_state(saved, lambda node: "device" in node and node.update(device="cuda:7"))
    load(saved.path, model=model, log=log)
    assert same(model.float(), trained["model"]) and log["pool"][0][0].weight.is_cpu


def test_a_dotted_name_reaches_inside_an_attribute(trained):
    load(trained.save().path, **{"log.pool[0]": (model := network())})
    assert same(model, trained["model"])


def test_a_pickle_is_loaded_only_when_allowed(trained):
    path, days = trained.save().path, []
    with pytest.raises(StateMismatch, match=r"days\[0\] is pickled.*allow_pickle=True"):
        load(path, days=days)
    assert days == []
    load(path, days=days, allow_pickle=True)
    assert days == trained["days"]


def test_nothing_that_the_file_names_is_imported(trained, tmp_path, monkeypatch):
    (tmp_path / "their_layers.py").write_text("from torch import nn\nclass Net(nn.Sequential): pass")
    monkeypatch.syspath_prepend(tmp_path)
    saved, log = trained.save(), {}
    edit_state(
        saved, lambda node: node["path"] == "log.pool[0]" and node.update({"class": "their_layers:Net"})
    )
    with pytest.raises(StateMismatch, match="names their_layers:Net"):
        load(saved.path, log=log)
    assert "their_layers" not in sys.modules and log == {}
    load(saved.path, log=log, allow_pickle=True)
    assert type(log["pool"][0]) is sys.modules.pop("their_layers").Net


def test_slips_get_clear_errors(trained):
    saved = trained.save()
    for objects, message in [
        ({"net": network()}, "missing: net: the checkpoint holds model, opt, log, days"),
        ({"model": network(out=2)}, "reshaped: model.3.weight"),
        ({"model": network()[:2]}, "unexpected: model.3.weight"),
        ({"model": network().append(nn.Linear(1, 1))}, "missing: model.4.weight"),
        ({"model": np.zeros(2)}, "model"),
        ({"log": 3}, "cannot change log in place"),
    ]:
        with pytest.raises(StateMismatch, match=message):
            load(saved.path, **objects)
    with pytest.raises(CheckpointDamaged, match="Pass one checkpoint, such as .*checkpoint_000000"):
        load(saved.parent.path, model=network())
    with pytest.raises(ValueError, match="nothing to fill"):
        load(saved.path)


def test_only_takes_dotted_names_and_keeps_the_new_settings(trial, trained):
    new = trial(lambda: {"model": network(0.5, out=7), "other": 1})
    head = new["model"][3].weight.clone()
    new.restore(trained.save(), only=["model.0", "model.1"])
    assert same(new["model"][:2], trained["model"][:2]) and torch.equal(new["model"][3].weight, head)
    assert new["model"][1].training and new["model"][2].p == 0.5 and list(new.roots) == ["model", "other"]
    with pytest.raises(StateMismatch, match="missing: model.9"):
        new.restore(trained.save(), only=["model.9"])


def test_a_lazy_model_and_what_is_none_until_training_are_filled(trial):
    def setup():
        return {
            "model": nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d()),
            "best": None,
            "env": iter("ab"),
        }

    old, new, x = trial(setup, not_saved="env"), trial(setup, not_saved="env"), torch.rand(3, 4)
    old["model"](x)
    old.roots["best"] = copy.deepcopy(old["model"])
    new.restore(old.save(), only=list(new.roots))
    assert same(new["best"], old["best"])
    assert torch.equal(new["model"].eval()(x), old["model"].eval()(x))


@pytest.mark.slow
def test_a_keras_model_that_is_not_built_yet_is_filled(trial):
    import keras

    def make(width=3):
        return keras.Sequential([keras.layers.Dense(width), keras.layers.Dropout(0.5), keras.layers.Dense(1)])

    run, x = trial(lambda: {"model": make()}), np.ones((2, 4), "float32")
    run["model"].compile("adam", "mse")
    run["model"].train_on_batch(x, x[:, :1])
    load(path := run.save().path, model=(model := make()))
    assert torch.equal(model(x), run["model"](x))
    with pytest.raises(StateMismatch, match=r"reshaped: model.variables\[0\] is \[4, 3\]"):
        load(path, model=make(5))
