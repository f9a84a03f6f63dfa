import pytest

from tune_resume import CannotResume
from tune_resume.experiment.driver_files import INDEX, keep, kept
from tune_resume.experiment.state_files import read_state_file, write_state_file
from tune_resume.storage.layout import DRIVER_FILES
from tune_resume.storage.path import StoragePath


def test_the_backup_of_rays_files_is_replaced_and_read_as_a_set(tmp_path):
    experiment = StoragePath.at(tmp_path)
    assert kept(experiment) == {}
    keep(experiment, {"tuner.pkl": b"same", "snapshot": b"old"})
    keep(experiment, {"tuner.pkl": b"same", "snapshot": b"new"})
    assert kept(experiment) == {"tuner.pkl": b"same", "snapshot": b"new"}
    first, _ = (file for file in (tmp_path / DRIVER_FILES).iterdir() if file.name != INDEX)
    first.write_bytes(b"damaged")
    assert kept(experiment) == {}


def test_a_state_file_is_absent_intact_or_refused(tmp_path):
    file = StoragePath.at(tmp_path / "searcher.memory")
    assert read_state_file(file) is None
    write_state_file(file, b"two\nlines")
    assert read_state_file(file) == b"two\nlines"
    file.write(file.read()[:-1])
    with pytest.raises(CannotResume, match="does not match its hash.*python -m tune_resume repair"):
        read_state_file(file)
