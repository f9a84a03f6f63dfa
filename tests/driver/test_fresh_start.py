"""A run that was not asked to resume, in a folder that holds an earlier search."""

from contextlib import ExitStack
from pathlib import Path

import pytest
from pyarrow import fs as arrow

from tune_resume import CannotResume
from tune_resume.experiment import driver_files
from tune_resume.experiment.lease import Lease, live_driver
from tune_resume.search.journal import Journal
from tune_resume.search.journal_events import Admitted, Closed, Ended, Extended, Resumed, Started
from tune_resume.storage.layout import LEASE
from tune_resume.storage.path import StoragePath
from tune_resume.tune.driver.fresh_start import FreshStart

RUNNING = [Started({}), Admitted("a", "0", "trial_a")]
ALL_ENDED = [*RUNNING, Ended("a", "finished", "")]
FINISHED = [*ALL_ENDED, Closed("finished")]
EXTENDED = [*FINISHED, Resumed(), Admitted("b", "1", "trial_b")]


@pytest.fixture
def experiment(tmp_path):
    return StoragePath.at(tmp_path / "exp")


def fill(experiment, events, tuner=b"earlier"):
    Journal(experiment, []).append(events)
    (experiment / "trial_a/result.json").write(b"{}\n")
    files = {"experiment_state-1.json": b"{}"} | ({"tuner.pkl": tuner} if tuner else {})
    for name, data in files.items():
        (experiment / name).write(data)
    driver_files.keep(experiment, files)
    return contents(experiment)


def contents(folder):
    names = [entry.path.removeprefix(folder.path + "/") for entry in folder.entries(True) if entry.is_file]
    return {name: (folder / name).read() for name in names if name != LEASE}


def start(experiment, by_tuner=True):
    if by_tuner:
        (experiment / "tuner.pkl").write(b"new")
    with ExitStack() as resources:
        FreshStart(experiment, "exp", by_tuner).take_folder(resources)
        assert live_driver(experiment)


@pytest.mark.parametrize("by_tuner", [True, False])
@pytest.mark.parametrize("earlier_tuner", [b"earlier", None])
def test_an_unfinished_search_moves_with_every_byte(experiment, by_tuner, earlier_tuner, caplog):
    new_tuner = {"tuner.pkl": b"new"} if by_tuner else {}
    for number in (1, 2):
        before = fill(experiment, RUNNING, earlier_tuner)
        start(experiment, by_tuner)
        aside = experiment.parent / f"exp-unfinished-{number}"
        assert contents(aside) == before and not (aside / LEASE).exists()
        assert contents(experiment) == {".validate_storage_marker": b""} | new_tuner
        assert f"name='{aside.name}', resume='AUTO'" in caplog.messages[-1]
        assert (f"Tuner.restore('{aside}'" in caplog.messages[-1]) is bool(earlier_tuner)
        experiment.remove()


@pytest.mark.parametrize(
    "events",
    [
        [*ALL_ENDED, Closed("out_of_time")],
        [*ALL_ENDED, Closed("interrupted")],
        [*RUNNING, Ended("a", "finished", "", save_at=9)],
    ],
)
def test_a_search_with_no_trial_under_way_can_be_unfinished_too(experiment, events):
    before = fill(experiment, events)
    start(experiment)
    assert contents(experiment.parent / "exp-unfinished-1") == before


def test_a_search_that_was_killed_between_two_trials_moves(experiment):
    before = fill(experiment, ALL_ENDED)
    (experiment / LEASE).write(b"")
    start(experiment)
    assert contents(experiment.parent / "exp-unfinished-1") == before


@pytest.mark.parametrize(
    "events",
    [FINISHED, ALL_ENDED, [*FINISHED, Resumed(), Closed("interrupted")], [Started({})]],
    ids=["finished", "finished in format 1", "finished and resumed", "no trial"],
)
def test_any_other_search_stays(experiment, events):
    before = fill(experiment, events)
    start(experiment)
    assert contents(experiment) == before | {"tuner.pkl": b"new"} and experiment.parent.names() == ["exp"]


def test_the_trials_of_a_search_that_finished_before_the_unfinished_one_keep_their_paths(experiment):
    before = fill(experiment, RUNNING)
    older = {"trial_z/result.json": b"{}\n", "trial_z/checkpoint_000000/model": b"weights"}
    for name, data in older.items():
        (experiment / name).write(data)
    start(experiment, by_tuner=False)
    assert contents(experiment.parent / "exp-unfinished-1") == before
    assert contents(experiment) == older | {".validate_storage_marker": b""}


def assert_refused(experiment, before, reason):
    with pytest.raises(CannotResume, match=reason):
        start(experiment)
    assert contents(experiment) == before and experiment.parent.names() == ["exp"]


def test_nothing_changes_under_a_live_driver(experiment):
    before = fill(experiment, RUNNING)
    with Lease(experiment):
        assert_refused(experiment, before, "is in use by a live driver")


def test_nothing_changes_on_an_object_store(tmp_path):
    experiment = StoragePath(arrow.SubTreeFileSystem(str(tmp_path), arrow.LocalFileSystem()), "bucket/exp")
    assert_refused(experiment, fill(experiment, RUNNING), "only a local disk can move a folder")


def test_nothing_changes_if_the_search_may_have_handed_out_its_paths(experiment):
    assert_refused(experiment, fill(experiment, EXTENDED), "had finished before it was extended")
    journal = next(Path(experiment.path).rglob("*.jsonl"))
    journal.write_bytes(journal.read_bytes().replace(b"trial_a", b"trial_#"))
    assert_refused(experiment, contents(experiment), "its journal is damaged")


@pytest.mark.parametrize(
    "growth", [[Extended(9)], [Admitted("b", "1", "trial_b"), Ended("b", "finished", "")]]
)
def test_a_search_that_was_killed_while_it_grew_is_kept(experiment, growth):
    assert_refused(experiment, fill(experiment, [*FINISHED, Resumed(), *growth]), "before it was extended")
