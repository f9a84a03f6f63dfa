from pathlib import Path

import pytest

from tune_resume.cli import main
from tune_resume.testing import check_script

SCRIPT = """
import os, pathlib, sys, time
import numpy as np
from tune_resume import Loop

assert os.environ["TUNE_RESUME_CHECK"] == "1"
how, data = sys.argv[1], sys.argv[2].removeprefix("--data=")
rate = float(pathlib.Path(data).read_text()) * float(pathlib.Path("settings/scale").read_text())
loop = Loop("runs/a", save_every_s=600)
weights, velocity = np.zeros(3), np.zeros(3)
loop.track(weights=weights, **({} if how == "leaks" else {"velocity": velocity}))

def train():
    global weights, velocity
    start = time.perf_counter()
    velocity += np.random.rand(3)
    weights += rate * velocity
    pathlib.Path("best.txt").write_text("from the check")
    loop.report({"loss": weights.sum(), "x": time.perf_counter() - start})

if how == "framework":
    loop.restore()
    while loop.iteration < 100:
        train()
else:
    for step in loop.steps(1 if how == "short" else 100):
        assert how != "raises"
        train()
"""


@pytest.fixture
def check(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(check_script, "MAX_BYTES_COPIED", 5000)
    files = {"train.py": SCRIPT, "settings/scale": "2", "large": "0.1" + " " * 9000, "best.txt": "real"}
    Path("settings").mkdir()
    for name, text in files.items():
        Path(name).write_text(text)

    def run(how, *options):
        code = main(["check", *options, "train.py", how, "--data=large"])
        assert {str(path): path.read_text() for path in Path().rglob("*") if path.is_file()} == files
        return code, capfd.readouterr().out

    return run


@pytest.mark.slow
@pytest.mark.parametrize(("how", "options"), [("exact", []), ("framework", ["--steps", "2"])])
def test_an_exact_script_passes_and_leaves_the_folder_as_it_was(check, how, options):
    code, output = check(how, *options)
    assert code == 0 and output.startswith("Resume verified")


@pytest.mark.slow
def test_an_untracked_variable_exits_with_1(check):
    code, output = check("leaks")
    assert code == 1 and "  weights: float64 [3], with other values" in output and "  x:" not in output


@pytest.mark.slow
@pytest.mark.parametrize(("how", "reason"), [("raises", "exited with code 1"), ("short", "more than 1 step")])
def test_a_script_with_nothing_to_compare_exits_with_2(check, how, reason):
    code, output = check(how)
    assert code == 2 and reason in output


def test_bad_arguments(capsys):
    assert main(["check", "no_such.py"]) == main(["check", "--steps", "0", __file__]) == 2
    errors = capsys.readouterr().err
    assert "no_such.py" in errors and "--steps is 0" in errors
