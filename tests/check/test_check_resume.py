import itertools
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
from ray import tune

from tune_resume import Loop, ResumableTrainable, ResumeDiffers, check_resume
from tune_resume.testing import check_resume as checking
from tune_resume.tune.probe import run_probe


class Good(ResumableTrainable):
    def setup(self, config):
        self.w = np.random.rand(3)

    def step(self):
        self.w += np.random.rand(3)
        return {"loss": self.w.sum()}


class Leaky(Good):
    """Its counter is in a closure, which is not saved. That first shows in `w`, and only from step 5."""

    def setup(self, config):
        super().setup(config)
        counter = itertools.count(1)
        self.count = lambda: next(counter)

    def step(self):
        self.w += self.config["size"] * (self.count() >= 5)
        return {"loss": 1.0}


@pytest.mark.slow
def test_an_exact_class_passes_and_the_callers_generators_are_left_alone():
    before = np.random.get_state()[1].copy()
    check_resume(Good, {})
    assert np.array_equal(np.random.get_state()[1], before)


@pytest.mark.slow
def test_the_first_step_and_the_attribute_are_named():
    with pytest.raises(ResumeDiffers, match=r"at step 5:\n  w: float64 \[3\], with other values\nLook"):
        check_resume(Leaky, {"size": 1e-9})


@pytest.fixture
def in_this_process(monkeypatch):
    """Enough where `setup` or the function rebuilds all state. The slow tests start the new process."""

    def resume(job, saved, run_number, folder):
        return run_probe(pickle.loads(job).resuming(saved, run_number))[0]

    monkeypatch.setattr(checking, "_resume_in_new_process", resume)


def test_a_tolerance_passes_noise_and_no_more(in_this_process):
    check_resume(Leaky, {"size": 1e-9}, tolerance=1e-6)
    with pytest.raises(ResumeDiffers, match="step 5"):
        check_resume(Leaky, {"size": 1e-3}, tolerance=1e-6)


def test_slips_get_clear_errors():
    with pytest.raises(TypeError, match="subclass of ResumableTrainable"):
        check_resume(dict, {})
    with pytest.raises(ValueError, match="steps=0"):
        check_resume(Good, {}, steps=0)


@pytest.mark.slow
def test_a_script_that_first_imports_torch_in_setup(tmp_path):
    """The straight run is seeded by the import; its later classes reach the fresh process by value."""
    (script := tmp_path / "script.py").write_text(
        """
import sys
from tune_resume import ResumableTrainable, check_resume

class Note:
    pass

class Train(ResumableTrainable):
    def setup(self, config):
        import torch
        self.first, self.notes = torch.rand(1).item(), []

    def step(self):
        self.notes.append(Note())
        return {"known": all(type(note) is Note for note in self.notes)}

assert "torch" not in sys.modules
on_import, once_imported = Train({}).first, Train({}).first
assert on_import == once_imported
check_resume(Train, steps=1)
"""
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def by_hand(config):
    state = {"epoch": 0, "position": 0.0, "velocity": 0.0}
    if config.get("reads", True) and (checkpoint := tune.get_checkpoint()):
        with checkpoint.as_directory() as folder:
            state |= json.loads(Path(folder, "state.json").read_text())
    while state["epoch"] < config.get("epochs", 9):
        loss = (state["position"] - 3) ** 2  # before the update, so one step's result hides a lost velocity
        state["velocity"] = 0.9 * state["velocity"] + 0.013 * (3 - state["position"])
        state["position"] += state["velocity"]
        state["epoch"] += 1
        with tempfile.TemporaryDirectory() as folder:
            saved = {key: value for key, value in state.items() if key != config.get("forgets")}
            Path(folder, "state.json").write_text(json.dumps(saved))
            checkpoint = tune.Checkpoint.from_directory(folder) if config.get("saves", True) else None
            tune.report({"loss": loss, "epoch": state["epoch"]}, checkpoint=checkpoint)


def with_loop(config):
    loop, tracked, untracked = Loop(), np.zeros(2), np.zeros(2)
    loop.track(tracked=tracked)
    for _ in loop.steps(9):
        untracked += np.random.rand(2)
        tracked += untracked if config["leaks"] else np.random.rand(2)
        loop.report({"loss": tracked.sum()})


def test_a_function_that_loads_all_it_needs_passes(in_this_process):
    check_resume(by_hand)
    check_resume(by_hand, {"epochs": 4})
    check_resume(with_loop, {"leaks": False})


@pytest.mark.parametrize(
    ("function", "config", "message"),
    [
        (by_hand, {"reads": False}, r"epoch: the result is 2 straight, 1 resumed\n(.*\n)*.*never read"),
        (by_hand, {"forgets": "velocity"}, r"step 2:\n  state.json\['position'\]: .*\n.*checkpoint lacks"),
        (with_loop, {"leaks": True}, r"  tracked: float64 \[2\], with other values"),
    ],
)
def test_a_function_that_loses_state_is_caught(in_this_process, function, config, message):
    with pytest.raises(ResumeDiffers, match=message):
        check_resume(function, config, steps=1)


@pytest.mark.parametrize(
    ("config", "message"), [({"saves": False}, "no checkpoint"), ({"epochs": 3}, "ended after 3 results")]
)
def test_a_function_with_nothing_to_compare_does_not_pass(config, message):
    with pytest.raises(ValueError, match=message):
        check_resume(by_hand, config)


class Noisy(Good):
    def step(self):
        return {"stats": {"loss": 1 + 1e-7 * np.random.default_rng().random()}}


def test_noise_is_called_noise_and_can_be_ignored(in_this_process):
    with pytest.raises(ResumeDiffers, match=r"stats/loss: .*\n.*may be noise"):
        check_resume(Noisy)
    check_resume(Noisy, ignore=["stats"])


class Timed(Good):
    def step(self):
        start = time.perf_counter()
        assert os.environ["TUNE_RESUME_CHECK"] == "1"
        self.seen_at = time.time()
        return {**super().step(), "step_time": time.perf_counter() - start}


def test_clocks_do_not_count_and_the_callers_process_is_left_as_it_was(in_this_process):
    before = dict(os.environ), os.getcwd()
    check_resume(Timed)
    assert (dict(os.environ), os.getcwd()) == before


@pytest.mark.slow
def test_a_tensor_with_a_grad_fn_equals_its_restored_copy(in_this_process):
    torch = pytest.importorskip("torch")

    class KeepsOutput(ResumableTrainable):
        def setup(self, config):
            self.model = torch.nn.Linear(2, 2)

        def step(self):
            if self.iteration == 0:
                self.first_output = self.model(torch.ones(2))
            return {}

    check_resume(KeepsOutput, steps=1)


CALLS = []


def with_a_global(config):
    loop = Loop()
    for _ in loop.steps(9):
        CALLS.append(None)
        loop.report({"loss": 1 / len(CALLS)})


@pytest.mark.slow
def test_a_functions_global_is_found_in_a_new_process():
    with pytest.raises(ResumeDiffers, match="loss: the result is 0.5 straight, 1.0 resumed"):
        check_resume(with_a_global, steps=1)
