import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.audit.folders import cut, flip
from tests.trial import loop_with_references
from tune_resume import CannotResume, Loop, SaveFailed, UnsavableState


@pytest.mark.parametrize("value", [3, 0.5, "text", None, np.float32(1)])
def test_a_plain_value_is_refused_with_a_pointer_to_state(tmp_path, value):
    with pytest.raises(UnsavableState, match=r"loop\.state\['best'\]"):
        Loop(tmp_path, best=value)


def test_misuse_that_would_lose_state_is_refused(tmp_path):
    with pytest.raises(ValueError, match="needs a folder"):
        Loop()
    with pytest.raises(CannotResume, match="before the restore"):
        Loop(tmp_path).report({})
    (loop := Loop(tmp_path)).restore()
    with pytest.raises(UnsavableState, match="comes after the restore"):
        loop.track(late=[])


def test_a_step_that_raises_or_breaks_is_not_saved(tmp_path):
    seen = []
    with pytest.raises(ZeroDivisionError):
        for step in Loop(tmp_path, seen=seen).steps(5):
            seen.append(step)
            seen.append(1 / (step - 2))
    seen = []
    assert next(Loop(tmp_path, seen=seen).steps(5)) == 2
    assert seen == [0, -0.5, 1, -1]


def test_a_framework_gets_its_newest_intact_folder_back(tmp_path):
    (own := tmp_path / "own").mkdir()
    loop = Loop(tmp_path / "run")
    assert loop.restore() is None
    for epoch in "12":
        (own / "model").write_text(epoch * 100_000)
        loop.report({}, folder=own)
    flip(tmp_path / "run/checkpoint_000001/model")
    folder = (loop := Loop(tmp_path / "run")).restore()
    assert [(path.name, path.read_text()[0]) for path in folder.iterdir()] == [("model", "1")]
    assert loop.iteration == 1


def test_initialize_from_applies_only_when_there_is_nothing_to_resume(tmp_path):
    def run(folder, steps, start=None):
        loop = Loop(tmp_path / folder, weights=(weights := np.zeros(3000)))
        if start:
            loop.initialize_from(start)
        for _ in loop.steps(steps):
            weights += 1
        return weights[0]

    start = tmp_path / "old/checkpoint_000001"
    assert [run("old", 2), run("new", 1, start), run("new", 1, tmp_path / "gone")] == [2, 3, 3]
    cut(tmp_path / "new/checkpoint_000000/tune_resume/arrays-0.safetensors")
    assert run("new", 1, start) == 3


def test_a_format_1_checkpoint_that_refers_to_the_loop_resumes_exactly(tmp_path, caplog):
    folder = shutil.copytree(Path(__file__).parent / "format_1_loop", tmp_path / "old")
    _, straight = loop_with_references.run(tmp_path / "straight", 4)
    loop, logger = loop_with_references.run(folder, 4)
    assert logger.lines == straight.lines
    assert sorted(path.name for path in folder.glob("*checkpoint_*")) == [
        "checkpoint_000002",
        "checkpoint_000003",
    ]
    assert logger.loop is loop and logger.report == loop.report
    assert loop.state == {"loop": loop, "report": loop.report, "classes": [Loop, SaveFailed]}
    assert not [record for record in caplog.records if record.levelname != "INFO"]
