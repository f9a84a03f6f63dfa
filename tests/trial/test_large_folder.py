"""A save does not list a large folder, and still numbers, prunes and refuses as it would if it did."""

import shutil

import pytest

from tune_resume import CannotResume, Loop
from tune_resume.checkpoint.recent import MOST_ENTRIES_TO_LIST
from tune_resume.storage.path import StoragePath


@pytest.fixture
def folder(tmp_path):
    for number in range(MOST_ENTRIES_TO_LIST):
        (tmp_path / f"sample_{number}.png").touch()
    return tmp_path


def after_steps(folder, count):
    (loop := Loop(folder)).restore()
    for _ in range(count):
        loop.report({})
    return loop


def numbers(folder):
    return sorted(int(path.name.removeprefix("checkpoint_")) for path in folder.glob("checkpoint_*"))


def test_saves_are_numbered_and_pruned_with_no_listing(folder, monkeypatch):
    loop, listed, entries = after_steps(folder, 1), [], StoragePath.entries
    with monkeypatch.context() as patch:
        patch.setattr(StoragePath, "entries", lambda path, *args: listed.append(path) or entries(path, *args))
        for step in range(1, 8):
            loop.report({})
            assert numbers(folder) == [step - 1, step]
    assert not listed and after_steps(folder, 0).iteration == 8


@pytest.mark.parametrize("others_steps", [1, 2, 5])
def test_another_loops_saves_are_still_noticed(folder, others_steps):
    loop = after_steps(folder, 3)
    after_steps(folder, others_steps)
    before = numbers(folder)
    with pytest.raises(CannotResume, match="Another Loop has saved"):
        loop.report({})
    assert numbers(folder) == before


def test_a_save_that_was_deleted_does_not_count_as_one_to_fall_back_on(folder):
    loop = after_steps(folder, 4)
    shutil.rmtree(folder / "checkpoint_000003")
    loop.report({})
    assert numbers(folder) == [2, 3] and after_steps(folder, 0).iteration == 5
