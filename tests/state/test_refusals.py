import multiprocessing
import re
import sqlite3
import sys
import types

import pytest
import torch
from torch.utils.data import DataLoader

from tune_resume import Loop, UnsavableState, register
from tune_resume.state.handlers.registered import REGISTERED


def lightning_trainer():
    import lightning

    return lightning.Trainer(logger=False)


CASES = {
    "generator": (lambda: (x for x in range(3)), "live iterator"),
    "loader's iterator": (lambda: iter(DataLoader(range(4))), "live iterator"),
    "wrapped iterator": (lambda: enumerate(DataLoader(range(4))), "live iterator"),
    "forbids copying": (lambda: type("Closed", (), {"__getstate__": lambda _: 1 / 0})(), "ZeroDivisionError"),
    "trainer": (lightning_trainer, "ResumeCallback"),
    "persistent workers": (
        lambda: DataLoader(range(4), num_workers=1, persistent_workers=True),
        "persistent_workers=False",
    ),
    "process": (multiprocessing.Process, "another process"),
    "connection": (lambda: sqlite3.connect(":memory:"), "tune_resume.register"),
}


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=pytest.mark.slow) if case == "trainer" else case for case in CASES]
)
def test_what_cannot_be_saved_is_refused_by_name_with_the_way_out(trial, case):
    make, advice = CASES[case]
    run = trial(lambda: {"agent": types.SimpleNamespace(parts={"x": make()}), "fine": 1})
    for action in (run.state.check, run.state.capture):
        with pytest.raises(
            UnsavableState, match=rf"agent\.parts\.x .*{advice}.*'agent\.parts\.x' in not_saved"
        ):
            action(run.roots)
    excused = trial(lambda: {"agent": types.SimpleNamespace(parts={"x": make()})}, not_saved="agent.parts.x")
    own = excused["agent"].parts["x"]
    excused.restore(excused.save())
    assert excused["agent"].parts["x"] is own


@pytest.mark.parametrize("case", [case for case in CASES if case != "trainer"])
def test_registering_the_holder_is_a_way_out(trial, case, monkeypatch):
    monkeypatch.setattr(REGISTERED, "functions", {})
    holder = type("Holder", (), {"__init__": lambda self: vars(self).update(x=CASES[case][0](), n=0)})
    register(holder, lambda obj: obj.n, lambda obj, n: setattr(obj, "n", n))
    first, second = (trial(lambda: {"holder": holder()}) for _ in range(2))
    first["holder"].n = 4
    second.restore(first.save())
    assert second["holder"].n == 4


class StateIsList:
    def __getstate__(self):
        return [(x for x in "a")]


@pytest.mark.parametrize(
    "make",
    [lambda: [*range(300), (x for x in "a")], lambda: (1, (x for x in "a")), StateIsList],
    ids=["long list", "tuple", "state"],
)
def test_the_name_that_a_refusal_gives_for_not_saved_works(trial, make):
    with pytest.raises(UnsavableState, match="is a live iterator") as refusal:
        trial(lambda: {"streams": make()}).capture()
    (name,) = re.findall(r"list '(.*)' in not_saved", str(refusal.value))
    first, second = (trial(lambda: {"streams": make()}, not_saved=name) for _ in range(2))
    own = second["streams"]
    second.restore(first.save())
    assert second["streams"] is own


@pytest.mark.parametrize("value", [(1, 2), iter([1]), "x" * 5000], ids=["tuple", "iterator", "text"])
def test_loop_refuses_at_once_what_a_restore_could_only_replace(tmp_path, value):
    with pytest.raises(UnsavableState, match=r"loop.state\['x'\]"):
        Loop(tmp_path, x=value)


def test_every_refusal_is_listed_at_once(trial):
    run = trial(lambda: {"a": (x for x in "a"), "b": [(x for x in "b")]})
    with pytest.raises(UnsavableState, match=r"(?s)^a is.*\nb\[0\] is"):
        run.capture()


def test_with_a_save_checkpoint_a_refusal_is_one_warning_and_the_rest_is_saved(trial, caplog):
    first, second = (trial(lambda: {"stream": (x for x in "ab"), "n": 0}, strict=False) for _ in range(2))
    first.roots["n"], own = 5, second["stream"]
    first.state.check(first.roots)
    second.restore(first.save())
    assert caplog.text.count("stream is a live iterator") == 1
    assert second.roots == {"stream": own, "n": 5}


def test_a_name_added_to_not_saved_later_is_passed_over(trial):
    first = trial(lambda: {"cache": torch.zeros(2), "n": 0})
    first["cache"].add_(1)
    first.roots["n"] = 1
    second = trial(lambda: {"cache": torch.zeros(3), "n": 0}, not_saved=["cache"])
    second.restore(first.save())
    assert (second["cache"].tolist(), second["n"]) == ([0, 0, 0], 1)


def test_a_file_that_a_step_opened_is_left_as_setup_had_it(trial):
    first, second = (trial(lambda: {"log": None}) for _ in range(2))
    first.roots.update(log=sys.stderr, other=sys.stdout)
    second.restore(first.save())
    assert second.roots == {"log": None}


@pytest.mark.slow
def test_a_keras_model_that_no_restore_could_make_is_refused_at_the_save(trial):
    import keras

    run = trial(lambda: {"model": keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])})
    run.roots["model"] = keras.Sequential([*run["model"].layers, keras.layers.Dense(1)])
    with pytest.raises(UnsavableState, match="model was made .* from setup's layers. Do that in setup"):
        run.capture()


def test_the_handle_of_a_hook_that_a_step_added_is_refused(trial):
    run = trial(lambda: {"model": torch.nn.Identity()})
    run.roots["handle"] = run["model"].register_forward_hook(print)
    with pytest.raises(UnsavableState, match="handle is the handle of a hook .* Add the hook in setup"):
        run.capture()


def test_a_name_in_not_saved_that_exists_is_not_taken_for_a_misspelling(trial, caplog):
    run = trial(lambda: {"env": [0], "envs": [1]}, not_saved=["env"])
    run.state.check(run.roots)
    assert "names nothing" not in caplog.text
