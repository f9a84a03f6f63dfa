import pytest

from tune_resume.experiment import driver_files
from tune_resume.storage.path import StoragePath
from tune_resume.tune.driver import file_syncer
from tune_resume.tune.driver.file_syncer import DriverFileSyncer

SNAPSHOT = "experiment_state-2030-01-01_00-00-00.json"
SEARCHER = "searcher-state-2030-01-01_00-00-00.pkl"


@pytest.fixture
def folders(tmp_path):
    staging, stored = tmp_path / "staging", tmp_path / "stored"
    for folder in (staging, stored):
        (folder / "trial").mkdir(parents=True)
    return staging, stored


def syncer_for(staging, stored, on_snapshot=lambda: None):
    return DriverFileSyncer(staging, StoragePath.at(stored), SNAPSHOT, on_snapshot)


def test_the_snapshot_is_stored_last_and_kept_with_the_files_that_go_with_it(folders, monkeypatch):
    staging, stored = folders
    (stored / "tuner.pkl").write_bytes(b"tuner")
    (staging / "experiment_state-2029-01-01_00-00-00.json").write_bytes(b"an earlier driver's")
    order, write = [], StoragePath.write
    syncer = syncer_for(staging, stored, lambda: order.append("told"))
    for name in (SNAPSHOT, SEARCHER):
        (staging / name).write_bytes(name.encode())
    monkeypatch.setattr(StoragePath, "write", lambda path, data: (order.append(path.name), write(path, data)))
    syncer.sync_up()
    assert order[-3:] == [SEARCHER, SNAPSHOT, "told"]
    assert set(driver_files.kept(StoragePath.at(stored))) == {SNAPSHOT, SEARCHER, "tuner.pkl"}
    assert [path.name for path in stored.glob("experiment_state-*")] == [SNAPSHOT]


def test_a_drivers_files_sort_last_though_the_clock_went_back(folders):
    staging, stored = folders
    for name in (SNAPSHOT, SEARCHER):
        (stored / name.replace("00-00-00", "08-59-59")).write_bytes(b"earlier")
    syncer = syncer_for(staging, stored)
    for name in (SNAPSHOT, SEARCHER):
        (staging / name).write_bytes(b"later")
    syncer.sync_up()
    last = [max(stored.glob(pattern)) for pattern in ("experiment_state-*", "searcher-state-*")]
    assert [path.read_bytes() for path in last] == [b"later", b"later"]
    assert set(driver_files.kept(StoragePath.at(stored))) == {path.name for path in last}


def test_a_cut_log_is_continued_from_its_last_complete_line(folders):
    staging, stored = folders
    (stored / "trial/result.json").write_bytes(b'{"a": 1}\n{"a": ')
    (staging / "trial/progress.csv").write_bytes(b"left by an earlier driver\n")
    syncer = syncer_for(staging, stored)
    assert syncer.fetch_logs("trial") == b'{"a": 1}\n'
    with (staging / "trial/result.json").open("ab") as log:
        log.write(b'{"a": 2}\n')
    syncer.publish_logs("trial")
    assert (stored / "trial/result.json").read_bytes() == b'{"a": 1}\n{"a": 2}\n'
    assert not (stored / "trial/progress.csv").exists()


def test_a_file_that_is_no_log_is_replaced_and_not_appended_to(folders):
    staging, stored = folders
    (stored / "trial/params.json").write_bytes(b'{"rate": 1}')
    syncer = syncer_for(staging, stored)
    (staging / "trial/params.json").write_bytes(b'{"rate": 2.5}')
    syncer.publish_logs("trial")
    assert (stored / "trial/params.json").read_bytes() == b'{"rate": 2.5}'


def test_a_log_that_another_program_holds_gives_one_warning_and_loses_no_row(folders, monkeypatch, caplog):
    def open_as_on_windows(path, mode):
        raise PermissionError(13, "Permission denied")

    def add_row(row):
        with log.open("ab") as file:
            file.write(row)
        syncer.publish_logs("trial")

    staging, stored = folders
    syncer, log = syncer_for(staging, stored), staging / "trial/progress.csv"
    add_row(b"1\n")
    with monkeypatch.context() as patch:
        patch.setattr(file_syncer, "open", open_as_on_windows, raising=False)
        add_row(b"2\n")
        log.write_bytes((stored / "trial/progress.csv").read_bytes())  # as Ray does when the trial restarts
        add_row(b"3\n")
    assert caplog.text.count("another program has it open") == 1
    syncer.publish_logs("trial")
    assert (stored / "trial/progress.csv").read_bytes() == b"1\n2\n3\n"
