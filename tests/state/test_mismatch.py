"""Changed code gives one error that lists everything, before anything is touched."""

import json
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

from tune_resume import StateMismatch, UnsupportedVersion
from tune_resume.state.format.document import StateFiles


def build(optimizer=torch.optim.Adam, extra=(), **layers):
    model = nn.Sequential(OrderedDict({name: nn.Linear(*sides) for name, sides in layers.items()}))
    return lambda: {"model": model, "opt": optimizer(model.parameters(), 0.1), **dict(extra)}


def learn(run):
    run["opt"].zero_grad()
    run["model"](torch.ones(2)).sum().backward()
    run["opt"].step()
    return run


def test_one_error_lists_every_key_and_nothing_is_touched(trial):
    old = learn(trial(build(body=(2, 4), neck=(4, 4), head=(4, 1), extra={"gone": 1, "n": 0})))
    old.roots["n"] = 7
    new = trial(build(body=(2, 4), middle=(4, 4), head=(4, 3), extra={"ema": np.zeros(2), "n": 0}))
    before = new["model"].body.weight.clone()
    with pytest.raises(StateMismatch) as caught:
        new.restore(old.save(), context="The git commit has changed.")
    listed = [line.split()[:2] for line in str(caught.value).splitlines() if line.startswith("  ")]
    assert listed == [
        *(["missing:", name] for name in ("ema", "model.middle.bias", "model.middle.weight")),
        *(["reshaped:", name] for name in ("model.head.bias", "model.head.weight")),
        *(["unexpected:", name] for name in ("gone", "model.neck.bias", "model.neck.weight")),
    ]
    for text in ("is intact", "[1, 4] in the checkpoint, float32 [3, 4] now", "git commit", "allow_missing"):
        assert text in str(caught.value)
    assert torch.equal(new["model"].body.weight, before) and new["n"] == 0 and not new["opt"].state


def test_another_optimizer_is_a_mismatch(trial):
    saved = learn(trial(build(body=(2, 1)))).save()
    with pytest.raises(StateMismatch, match="opt is Adam in the checkpoint, SGD now"):
        trial(build(torch.optim.SGD, body=(2, 1))).restore(saved)


def test_an_array_that_training_replaced_is_still_compared(trial):
    old = trial(lambda: {"w": np.zeros(2)})
    old.roots["w"] = old["w"] + 1
    with pytest.raises(StateMismatch, match=r"reshaped: w is float64 \[2\] in the checkpoint, float64 \[3\]"):
        trial(lambda: {"w": np.zeros(3)}).restore(old.save())


def test_weights_that_are_no_longer_tied_are_a_mismatch(trial):
    def tied():
        roots = build(a=(2, 2), b=(2, 2))()
        roots["model"].b.weight = roots["model"].a.weight
        return {"model": roots["model"]}

    with pytest.raises(StateMismatch, match="missing: model.b.weight"):
        trial(lambda: {"model": build(a=(2, 2), b=(2, 2))()["model"]}).restore(trial(tied).save())


def test_a_class_that_the_code_has_lost_is_named(trial):
    old = trial(dict)
    old.roots["late"] = (gone := type("Gone", (), {}))()
    saved = old.save()
    gone.__qualname__ = "Renamed"
    with pytest.raises(StateMismatch, match="late needs .*:Gone, which the code no longer has"):
        trial(dict).restore(saved)


@pytest.mark.parametrize("layers", [{"neck": (4, 4), "head": (4, 1)}, {"head": (4, 3)}, {"neck": (4, 1)}])
def test_named_parts_may_be_missing_and_the_optimizer_still_trains_the_model(trial, layers):
    old = learn(trial(build(body=(2, 4), head=(4, 1))))
    new = trial(build(body=(2, 4), **layers, extra={"buffer": [1]}))
    notes = new.restore(old.save(), allow_missing=["buffer", "model.neck", "model.head"])
    model, opt = new["model"], new["opt"]
    assert new["buffer"] == [1] and any(note.startswith("buffer does not match") for note in notes)
    assert [name for name, _ in model.named_children()] == ["body", *layers]
    assert torch.equal(
        opt.state[model.body.weight]["exp_avg"], old["opt"].state[old["model"].body.weight]["exp_avg"]
    )
    assert list(map(id, opt.param_groups[0]["params"])) == list(map(id, model.parameters()))
    learn(new)
    assert set(map(id, opt.state)) == set(map(id, model.parameters()))


def test_a_new_setting_inside_an_object_is_only_a_note(trial):
    class Agent:
        def __init__(self, **settings):
            vars(self).update(settings)

    old, new = trial(lambda: {"agent": Agent(n=0)}), trial(lambda: {"agent": Agent(n=0, verbose=True)})
    old["agent"].n = 4
    assert new.restore(old.save()) == [
        "agent.verbose is new since the checkpoint, and stays as setup made it."
    ]
    assert vars(new["agent"]) == {"n": 4, "verbose": True}


def test_a_newer_format_is_refused_by_name(tmp_path):
    (tmp_path / "state.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UnsupportedVersion, match="version 99"):
        StateFiles(lambda name: (tmp_path / name).open("rb"), frozenset({"state.json"}))
