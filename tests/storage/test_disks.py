"""Local disks as they are: full, unable to sync, or with a file that another program holds."""

import errno
import os
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tune_resume import Loop, SaveFailed, StorageUnavailable, cli
from tune_resume.search.journal import Journal, read_journal
from tune_resume.search.journal_events import Resumed
from tune_resume.storage import local
from tune_resume.storage.layout import LEASE
from tune_resume.storage.local import LocalDisk
from tune_resume.storage.path import StoragePath

on_windows = pytest.mark.skipif(os.name != "nt", reason="only Windows has this fault")
not_on_windows = pytest.mark.skipif(os.name == "nt", reason="Windows does not have this fault")


@pytest.fixture(autouse=True)
def short_retries(monkeypatch):
    monkeypatch.setattr(local, "RETRY_S", 0.05)


def train(folder, steps):
    """The step at which it began, and the weights at its end."""
    loop = Loop(folder, weights=(weights := np.zeros(3)))
    loop.restore()
    began_at = loop.iteration
    for _ in loop.steps(steps):
        weights += 1
    return began_at, weights[0]


def fail(monkeypatch, owner, name, code, times=sys.maxsize, when=lambda *_: True):
    """Make a call raise. Returns a list with an item for each time that it did."""
    real, failures = getattr(owner, name), []

    def failing(*arguments):
        if len(failures) < times and when(*arguments):
            failures.append(arguments)
            raise OSError(code, os.strerror(code))
        return real(*arguments)

    monkeypatch.setattr(owner, name, failing)
    return failures


def is_folder(descriptor):
    return stat.S_ISDIR(os.fstat(descriptor).st_mode)


def is_checkpoint(source, _):
    return Path(source).name.startswith("checkpoint_")


@not_on_windows
def test_a_file_system_that_cannot_sync_folders_works(tmp_path, monkeypatch):
    failures = fail(monkeypatch, os, "fsync", errno.EINVAL, when=is_folder)
    assert [train(tmp_path / "a", 2), train(tmp_path / "a", 3)] == [(0, 2), (2, 3)] and failures


@not_on_windows
def test_a_folder_whose_sync_fails_is_an_error(tmp_path, monkeypatch):
    fail(monkeypatch, os, "fsync", errno.EIO, when=is_folder)
    with pytest.raises(StorageUnavailable, match="could not be synced"):
        StoragePath.at(tmp_path / "file").write(b"1")


@not_on_windows
def test_a_file_name_is_either_restored_or_refused_at_the_save(tmp_path):
    (own := tmp_path / "own").mkdir()
    (own / "w:0.npy").write_bytes(b"weights")
    for _ in (loop := Loop(tmp_path / "run")).steps(2):
        loop.report({}, folder=own)
    again = Loop(tmp_path / "run")
    assert (again.restore() / "w:0.npy").read_bytes() == b"weights" and again.iteration == 2
    (own / "..\\up").touch()
    with pytest.raises(SaveFailed, match="Save under another name"):
        again.report({}, folder=own)


def test_a_blocked_commit_is_tried_again_and_then_fails_the_save(tmp_path, monkeypatch):
    failures = fail(monkeypatch, os, "rename", errno.EACCES, times=1)
    assert train(tmp_path, 1) == (0, 1) and failures
    with monkeypatch.context() as patch, pytest.raises(SaveFailed, match="PermissionError"):
        fail(patch, os, "rename", errno.EACCES)
        train(tmp_path, 2)
    assert train(tmp_path, 2) == (1, 2)


def test_an_old_checkpoint_that_cannot_be_deleted_gives_a_warning(tmp_path, monkeypatch, caplog):
    fail(monkeypatch, os, "rename", errno.EACCES, when=is_checkpoint)
    assert train(tmp_path, 3) == (0, 3)
    assert "checkpoint_000000 is no longer needed, but could not be deleted" in caplog.text


@on_windows
def test_training_goes_on_while_a_reader_has_an_old_checkpoint_open(tmp_path, caplog):
    train(tmp_path, 1)
    with open(tmp_path / "checkpoint_000000/tune_resume/state.json", "rb"):
        assert train(tmp_path, 3) == (1, 3)
    assert "could not be deleted" in caplog.text


@on_windows
def test_a_missing_drive_is_named():
    drive = next(f"{letter}:" for letter in "QRSTUV" if not os.path.exists(f"{letter}:/"))
    with pytest.raises(StorageUnavailable, match=f"drive or share {drive}"):
        Loop(f"{drive}/runs/a")


@pytest.mark.parametrize("can_write", [True, False])
def test_a_damaged_checkpoint_that_cannot_be_renamed_is_passed_over(tmp_path, monkeypatch, caplog, can_write):
    train(tmp_path, 2)
    (tmp_path / "checkpoint_000001/tune_resume/state.json").write_bytes(b"damaged")
    fail(monkeypatch, os, "rename", errno.EACCES, when=is_checkpoint)
    if not can_write:
        fail(monkeypatch, LocalDisk, "replace", errno.EROFS)
    assert train(tmp_path, 1) == (1, 1)
    assert ("marked by damaged_checkpoint_000001.txt" if can_write else "left as it is") in caplog.text


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC])
def test_a_journal_write_that_failed_can_be_repeated(tmp_path, monkeypatch, code):
    experiment = StoragePath.at(tmp_path)
    journal = Journal(experiment, [])
    journal.append([Resumed()])
    with monkeypatch.context() as patch, pytest.raises(StorageUnavailable, match="000000000.jsonl"):
        fail(patch, os, "fsync", code)
        journal.append([Resumed(), Resumed()])
    journal.append([Resumed()])
    contents = read_journal(experiment)
    assert (len(contents.records), contents.damage, contents.torn_tail) == (2, None, False)


def test_gc_frees_a_disk_with_no_room_for_a_lease_or_a_rename(tmp_path, monkeypatch):
    train(tmp_path, 3)
    (tmp_path / LEASE).write_bytes(b"")  # as the full disk left it
    leases = fail(monkeypatch, LocalDisk, "replace", errno.ENOSPC)
    renames = fail(monkeypatch, os, "rename", errno.ENOSPC)
    assert cli.main(["gc", str(tmp_path), "--keep-best", "0", "--apply"]) == 0 and leases and renames
    assert [path.name for path in tmp_path.glob("*checkpoint_*")] == ["checkpoint_000002"]


KILLED_IN_ITS_SECOND_SAVE = """
import os, sys, numpy
from tune_resume import Loop
for done, _ in enumerate(Loop(sys.argv[1], weights=(weights := numpy.zeros(3))).steps()):
    weights += 1
    if done:
        os.rename = lambda *_: os._exit(9)
"""


def test_a_resume_removes_what_a_killed_save_left_and_a_reader_does_not(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED_IN_ITS_SECOND_SAVE, tmp_path]).returncode == 9
    Loop(tmp_path, weights=np.zeros(3)).restore()
    assert len(list(tmp_path.glob(".writing-*"))) == 1
    assert train(tmp_path, 1) == (1, 1) and not list(tmp_path.glob(".writing-*"))
