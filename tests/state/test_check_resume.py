import itertools
import pickle
import subprocess
import sys

import numpy as np
import pytest

from tune_resume import ResumableTrainable, ResumeDiffers, check_resume
from tune_resume.testing import check_resume as checking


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


def test_a_tolerance_passes_noise_and_no_more(monkeypatch):
    def resume_in_this_process(job, folder):
        # Enough here, since the closure is rebuilt by `setup`. The slow tests start the new process.
        return checking._run(*pickle.loads(job), "resumed")

    monkeypatch.setattr(checking, "_resume_in_new_process", resume_in_this_process)
    check_resume(Leaky, {"size": 1e-9}, tolerance=1e-6)
    with pytest.raises(ResumeDiffers, match="step 5"):
        check_resume(Leaky, {"size": 1e-3}, tolerance=1e-6)


def test_slips_get_clear_errors():
    with pytest.raises(TypeError, match="subclass of ResumableTrainable"):
        check_resume(lambda config: None, {})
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
