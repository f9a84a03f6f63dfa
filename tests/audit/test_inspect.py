import re
import subprocess
import sys

import numpy as np
import pytest

from tests.audit.folders import SAMPLES, SECOND, WINNER, flip, run
from tune_resume import Loop


def train(folder, **objects):
    """Two steps of a plain script. Returns its last checkpoint."""
    loop = Loop(folder, **objects)
    for step in loop.steps(2):
        objects["model"]["weights"] += 1
        loop.report({"loss": 1 / (step + 1)})
    return max(folder.glob("checkpoint_*"))


def model(width=3, start=0.0):
    return {"weights": np.full((2, width), start), "bias": np.zeros(2)}


def row(printed, name):
    return next((re.split(r"\s{2,}", line.strip()) for line in printed.splitlines() if name in line), None)


@pytest.fixture
def checkpoint(tmp_path):
    return train(tmp_path / "a", model=model(), notes=["[red]\x1b[2J"])


def test_it_lists_attributes_without_torch_or_ray(checkpoint):
    script = (
        "import sys, tune_resume.cli as c; sys.exit(c.main() or bool({'torch', 'ray'} & set(sys.modules)))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, "inspect", checkpoint], text=True)
    assert printed.splitlines()[0].endswith(": intact")
    assert row(printed, "iteration") == ["iteration", "2"]
    assert row(printed, "weights")[-1] == "48 bytes"
    assert "[red]" in printed and "\x1b" not in printed


def test_it_tells_other_values_from_other_shapes_and_absent_names(checkpoint, tmp_path):
    moved = run("inspect", checkpoint, train(tmp_path / "b", model=model(start=5.0))).out
    assert row(moved, "weights")[-1] == "other values"
    assert (row(moved, "notes")[-1], row(moved, "bias")) == ("absent", None)
    _, before, after = row(
        run("inspect", checkpoint, train(tmp_path / "c", model=model(width=4))).out, "weights"
    )
    assert "3" in before and "4" in after
    assert run("inspect", checkpoint, checkpoint).out.endswith("They hold the same values.\n")


def test_damage_is_named_and_not_shown_as_a_difference(checkpoint, finished):
    flip(next(checkpoint.rglob("*.safetensors")))
    flip(finished / f"Train_{SECOND}/checkpoint_000000/weights")
    good = finished / f"Train_{WINNER}/checkpoint_000000"
    for arguments in ([checkpoint], [good, checkpoint], [finished / f"Train_{SECOND}/checkpoint_000000"]):
        outcome = run("inspect", *arguments)
        assert (outcome.code, "has hash" in outcome.out, "differ" in outcome.out) == (1, True, False)


def test_a_stock_checkpoint_is_compared_by_its_files():
    trial = next(SAMPLES.glob("*healthy/Agent_3*"))
    assert "cannot be verified" in run("inspect", trial / "checkpoint_1").out
    printed = run("inspect", trial / "checkpoint_1", trial / "checkpoint_2").out
    assert (row(printed, "./actor.h5")[-1], row(printed, ".is_checkpoint")) == ("other values", None)


@pytest.mark.parametrize("path", [".", f"Train_{WINNER}", "absent"])
def test_what_is_no_checkpoint_exits_2(finished, path):
    outcome = run("inspect", finished / path)
    assert (outcome.code, outcome.out) == (2, "")


def test_a_folder_that_holds_runs_is_no_checkpoint_but_a_renamed_one_is(checkpoint, finished, tmp_path):
    (checkpoint.parent / "tune_resume").mkdir(exist_ok=True)  # its pool
    (tmp_path / "empty").mkdir()
    for folder in (checkpoint.parent, tmp_path, tmp_path / "empty"):
        assert run("inspect", folder).code == 2
    assert run("inspect", checkpoint.rename(tmp_path / "best")).code == 0
