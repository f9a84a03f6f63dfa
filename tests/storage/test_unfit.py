"""A file system that cannot keep the storage contract is refused at the start."""

import pytest
from pyarrow import fs

from tune_resume import StorageUnavailable
from tune_resume.checkpoint.history import ensure_identity
from tune_resume.experiment.lease import Lease
from tune_resume.storage.path import StoragePath

Disk = pytest.importorskip("fsspec.implementations.local").LocalFileSystem


class NoMove(Disk):
    protocol = "no-move"

    def mv(self, *_, **__):
        raise NotImplementedError


class NeverReplaces(Disk):
    protocol = "never-replaces"

    def mv(self, source, target, **options):
        if self.exists(target):
            raise FileExistsError(target)
        super().mv(source, target, **options)


class LateListing(Disk):
    protocol = "late-listing"

    def ls(self, *_, **__):
        return []


class Hadoop(Disk):
    protocol = "hdfs"


def folder_on(filesystem, tmp_path):
    return StoragePath(fs.PyFileSystem(fs.FSSpecHandler(filesystem())), tmp_path.as_posix())


@pytest.mark.parametrize(
    "start", [Lease, lambda folder: ensure_identity(folder, "a")], ids=["driver", "trial"]
)
@pytest.mark.parametrize(
    ("filesystem", "reason"),
    [
        (NoMove, "cannot write, move, list or delete"),
        (NeverReplaces, "cannot move a file over another"),
        (LateListing, "does not list"),
        (Hadoop, "replaces a file by deleting it first"),
    ],
)
def test_it_is_refused_by_name_and_nothing_is_left(tmp_path, start, filesystem, reason):
    with pytest.raises(StorageUnavailable, match=f"'{filesystem.protocol}' cannot hold .* it {reason}"):
        start(folder_on(filesystem, tmp_path))
    assert not list(tmp_path.iterdir())


def test_a_fit_one_is_accepted(tmp_path):
    folder = folder_on(Disk, tmp_path)
    assert ensure_identity(folder, "a") == ensure_identity(folder, "a")
    assert folder.names() == ["tune_resume_trial.json"]
