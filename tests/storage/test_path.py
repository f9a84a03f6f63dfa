import os
from types import SimpleNamespace

import pytest
from pyarrow import fs

from tune_resume import StorageUnavailable
from tune_resume.storage import local
from tune_resume.storage import path as path_module
from tune_resume.storage.path import StoragePath, stays_inside, without_retries


@pytest.fixture
def pauses(monkeypatch):
    """Gives the module a clock on which sleeping takes no time. Lists each sleep."""
    pauses = []
    monkeypatch.setattr(
        path_module, "time", SimpleNamespace(sleep=pauses.append, monotonic=lambda: sum(pauses))
    )
    return pauses


@pytest.fixture(params=["local", "not local"])
def folder(request, tmp_path):
    if request.param == "local":
        return StoragePath.at(tmp_path)
    return StoragePath(fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem()), "bucket")


def fail(*_):
    raise OSError("no answer")


def test_files_are_written_moved_and_removed(folder):
    (folder / "a/b/file").write(b"old")
    (folder / "a/b/file").write(b"new")
    (folder / "a").move_to(folder / "c")
    assert folder.names() == ["c"] and (folder / "c/b/file").read() == b"new"
    (folder / "c").remove()
    (folder / "c").remove()
    assert folder.names() == [] and (folder / "c").names() == []


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_write_that_fails_leaves_the_old_bytes_and_no_other_file(tmp_path, monkeypatch, pauses, step):
    file = StoragePath.at(tmp_path / "file")
    file.write(b"old")
    monkeypatch.setattr(os, step, fail)
    with pytest.raises(StorageUnavailable, match="no answer"):
        file.write(b"new")
    assert file.read() == b"old" and file.parent.names() == ["file"]


def test_a_transient_error_is_retried_with_growing_pauses(folder, pauses):
    assert folder.with_retries(lambda: "answer" if len(pauses) == 3 else fail()) == "answer"
    assert pauses == [0.1, 0.2, 0.4]


def test_remote_storage_is_retried_for_longer(folder, pauses):
    with pytest.raises(StorageUnavailable, match="No checkpoint was marked as damaged"):
        folder.with_retries(fail)
    limit_s = local.RETRY_S if folder.backend.has_os_paths else 300
    assert limit_s < sum(pauses) <= limit_s + 5


def test_a_missing_file_is_not_retried(folder, pauses):
    with pytest.raises(FileNotFoundError):
        (folder / "absent").read()
    assert pauses == []


def test_retries_can_be_turned_off_for_a_while(folder, pauses):
    with without_retries(), pytest.raises(OSError, match="no answer"):
        folder.with_retries(fail)
    assert pauses == []
    with pytest.raises(StorageUnavailable):
        folder.with_retries(fail)


def test_only_a_relative_path_with_no_parent_step_stays_inside():
    assert stays_inside("a/b.txt")
    assert not any(
        map(stays_inside, ["", "/a", "../a", "a/../../b", "a\\..\\..\\b", "C:/a", "//host/share/a"])
    )
    assert stays_inside("w:0.npy") == (os.name != "nt")  # there, it is a file on drive W
