import json
import os
import pickle
import shutil

import pytest

from tests.audit.folders import (
    LOSER,
    SECOND,
    SNAPSHOT,
    WINNER,
    Study,
    audit,
    contents,
    cut,
    flip,
    found,
    plain_trial,
    run,
    sample,
    save,
    snapshot,
)
from tune_resume.maintenance import gc
from tune_resume.search.journal_events import Ended, ReplayDiffered
from tune_resume.storage.layout import MANIFEST
from tune_resume.storage.local import LocalDisk
from tune_resume.storage.path import StoragePath


def left(folder):
    """The numbers of each trial's checkpoints."""
    numbers = {}
    for path in sorted(folder.glob("*/checkpoint_*")):
        numbers.setdefault(path.parent.name.split("_")[1], []).append(int(path.name.split("_")[1]))
    return numbers


def stock_trials(folder, name=SNAPSHOT, **lengths):
    """Terminated trials with one checkpoint each."""
    trials = [
        plain_trial(folder / f"Train_{trial}", *range(1, last), {"i": last, "done": True})
        for trial, last in lengths.items()
    ]
    for trial in trials:
        (trial / "checkpoint_000000").mkdir()
        (trial / "checkpoint_000000/model").write_text("weights")
    (folder / name).write_bytes(snapshot(dict.fromkeys(lengths, "TERMINATED")))
    return trials


def test_it_only_prints_until_told_to_apply(finished):
    before = contents(finished)
    assert (
        f"Would free Train_{LOSER}/checkpoint_000000: its trial was stopped early" in run("gc", finished).out
    )
    assert contents(finished) == before


def test_losers_and_leftovers_go_and_the_folder_stays_healthy(finished):
    (finished / f"Train_{WINNER}/.writing-1").mkdir()
    (finished / "tune_resume/.writing-2").touch()
    (finished / "tune_resume/pool/0abc").write_text("no checkpoint lists this")
    assert run("gc", finished, "--apply", "--keep-best", 2).code == 0
    assert left(finished) == {WINNER: [0, 1, 2], SECOND: [0, 1]}
    assert not list(finished.rglob(".writing-*")) and len(list(finished.glob("tune_resume/pool/*"))) == 1
    assert found(audit(finished)) == set()
    assert run("gc", finished, "--apply", "--keep-best", 2).out == "Nothing to free.\n"


def test_a_finalist_keeps_its_newest_even_if_it_is_not_among_the_best(finished):
    run("gc", finished, "--apply", "--keep-best", 0)
    assert left(finished) == {WINNER: [2]}


def test_an_old_checkpoint_goes_only_if_a_newer_one_verifies(finished):
    flip(finished / f"Train_{WINNER}/checkpoint_000002/weights")
    run("gc", finished, "--apply", "--keep-best", 0)
    assert left(finished) == {WINNER: [1, 2]}


def test_what_a_resume_needs_stays(tmp_path):
    Study(tmp_path, steps=13)  # 0000000a has yet to go from 1 to 3, where the other two wait
    for iteration in (4, 5):
        save(StoragePath.at(tmp_path / f"Train_{SECOND}"), SECOND, iteration, "automatic")
    run("gc", tmp_path, "--apply", "--keep-best", 0)
    assert {trial: left(tmp_path)[trial] for trial in (WINNER, SECOND)} == {WINNER: [0], SECOND: [1, 3]}


def test_stock_checkpoints_cannot_be_verified_so_only_losers_go(tmp_path):
    folder = sample("healthy", tmp_path / "run")
    assert "The best trials are not known" in run("gc", folder, "--apply").out
    misspelt = run("gc", folder, "--apply", "--metric", "los", "--mode", "min")
    assert "No trial reported a finite los. Its results hold: loss." in misspelt.out
    assert len(left(folder)) == 9
    run("gc", folder, "--apply", "--keep-best", 0)
    assert left(folder) == {"3": [1, 2, 3, 4, 5, 6]}
    assert found(audit(folder)) == set()


def test_the_only_weights_of_a_failed_save_stay(tmp_path):
    folder = sample("assertion", tmp_path / "run")
    before = contents(folder)
    assert "Nothing to free" in run("gc", folder, "--apply", "--keep-best", 0).out
    assert contents(folder) == before


def test_an_unfinished_search_that_may_be_pbt_keeps_all(tmp_path):
    for trial in "ab":
        for iteration in (1, 2):
            save(StoragePath.at(plain_trial(tmp_path / f"Train_{trial}", 1, 2)), trial, iteration)
    for status, expected in (("PAUSED", [0, 1]), ("TERMINATED", [1])):
        (tmp_path / SNAPSHOT).write_bytes(snapshot({"a": "TERMINATED", "b": status}))
        run("gc", tmp_path, "--apply", "--keep-best", 0)
        assert left(tmp_path) == {"a": expected, "b": expected}


def test_a_plain_scripts_save_is_left_alone_while_it_is_fresh(tmp_path):
    save(StoragePath.at(tmp_path), "script", 1)
    (writing := tmp_path / ".writing-1").mkdir()
    run("gc", tmp_path, "--apply")
    assert writing.exists()
    os.utime(writing, (0, 0))
    run("gc", tmp_path, "--apply")
    assert not writing.exists()


def test_one_trial_of_an_experiment_is_not_judged_alone(finished):
    outcome = run("gc", finished / f"Train_{WINNER}", "--apply", "--keep-best", 0)
    assert "give the folder above" in outcome.out and left(finished)[WINNER] == [0, 1, 2]


@pytest.mark.usefixtures("symbolic_links")
def test_the_pool_stays_while_a_trial_that_may_use_it_cannot_be_read(finished, tmp_path):
    (finished / "tune_resume/pool/0abc").write_text("only the linked trial lists this")
    (finished / f"Train_{SECOND}").rename(tmp_path / "elsewhere")
    (finished / f"Train_{SECOND}").symlink_to(tmp_path / "elsewhere")
    before = contents(tmp_path / "elsewhere")
    run("gc", finished, "--apply")
    assert (finished / "tune_resume/pool/0abc").exists() and contents(tmp_path / "elsewhere") == before


@pytest.mark.parametrize("snapshot_knows", [True, False])
def test_a_cut_log_does_not_make_the_winner_a_loser(tmp_path, snapshot_knows):
    winner, _ = stock_trials(tmp_path, a=9, b=3)
    if snapshot_knows:
        plain_trial(winner, 1, 2)
        (tmp_path / SNAPSHOT).write_bytes(snapshot(dict.fromkeys("ab", "TERMINATED"), {"a": 9, "b": 3}))
    else:
        cut(winner / "result.json", 0.2)
    run("gc", tmp_path, "--apply", "--mode", "min")
    assert left(tmp_path) == {"a": [0], "b": [0]}


def test_an_earlier_shorter_run_in_the_folder_keeps_its_winner(tmp_path):
    stock_trials(tmp_path, "experiment_state-2020-01-01_00-00-00.json", a=3, b=1)
    stock_trials(tmp_path, c=9, d=3)
    run("gc", tmp_path, "--apply", "--mode", "min")
    assert left(tmp_path) == {"a": [0], "c": [0]}


def test_a_loser_that_a_stale_snapshot_would_resume_keeps_its_checkpoint(tmp_path):
    stock_trials(tmp_path, a=9, b=3)
    (tmp_path / SNAPSHOT).write_bytes(snapshot({"a": "TERMINATED", "b": "RUNNING"}))
    run("gc", tmp_path, "--apply", "--mode", "min")
    assert left(tmp_path) == {"a": [0], "b": [0]}


def test_a_loser_whose_last_save_is_pending_keeps_the_one_before(tmp_path):
    study = Study(tmp_path)
    study.search.record(Ended(LOSER, "stopped", reason="", save_at=2))
    study.store()
    run("gc", tmp_path, "--apply")
    assert left(tmp_path) == {WINNER: [0, 1, 2], LOSER: [0]}


def test_copies_that_the_user_keeps_in_the_folder_stay_and_displace_nothing(finished):
    shutil.copytree(finished / f"Train_{WINNER}", finished / "Best_copy")
    shutil.copytree(finished / f"Train_{LOSER}", finished / "Odd_one")
    for trial, name in ((SECOND, "checkpoint_000001"), (WINNER, "checkpoint_000002")):
        shutil.copytree(finished / f"Train_{trial}" / name, finished / "my_picks" / name)
    run("gc", finished, "--apply", "--keep-best", 2)
    originals = {WINNER: [0, 1, 2], SECOND: [0, 1], LOSER: [0]}
    assert left(finished) == {**originals, "copy": [0, 1, 2], "one": [0], "picks": [1, 2]}


@pytest.fixture
def as_object_store(monkeypatch):
    """There the manifest is the commit point: it is written last and deleted first."""
    monkeypatch.setattr(LocalDisk, "renames_folders", False)
    monkeypatch.setattr(gc, "GRACE_S", -1)


def test_a_last_checkpoint_that_lost_its_manifest_is_no_leftover(tmp_path, as_object_store):
    trial = plain_trial(tmp_path / "Train_a", {"i": 1, "checkpoint_dir_name": "checkpoint_000000"})
    for iteration in (1, 2):
        (save(StoragePath.at(trial), "a", iteration) / MANIFEST).remove()
    run("gc", tmp_path, "--apply")
    assert left(tmp_path) == {"a": [0]}


@pytest.mark.parametrize("keep_best", [0, 1])
def test_a_killed_gc_is_finished_by_the_next(finished, as_object_store, keep_best):
    for trial in (WINNER, LOSER):
        (finished / f"Train_{trial}/checkpoint_000000" / MANIFEST).unlink()
    run("gc", finished, "--apply", "--keep-best", keep_best)
    assert left(finished) == {WINNER: [0, 1, 2] if keep_best else [2]}


def test_the_checkpoint_that_a_trial_copied_last_is_its_own(tmp_path):
    """PBT leaves Ray pointing there. One folder's name ends in the other's."""
    _, lender = stock_trials(tmp_path, a=9, b_Train_a=3)
    shutil.copytree(lender / "checkpoint_000000", lender / "checkpoint_000001")
    paths = ["/old/run/Train_a/checkpoint_000000", f"/old/run/{lender.name}/checkpoint_000001"]
    state = json.loads((tmp_path / SNAPSHOT).read_text())
    state["trial_data"][0].append({"checkpoint_manager": {"value": pickle.dumps(paths).hex()}})
    (tmp_path / SNAPSHOT).write_text(json.dumps(state))
    run("gc", tmp_path, "--apply", "--mode", "min")
    assert left(tmp_path) == {"a": [0], "b": [1]}
    report = audit(tmp_path, "--mode", "min")
    assert found(report) == set()
    assert report["experiments"][0]["best"]["checkpoint"] == f"{lender.name}/checkpoint_000001"


def test_a_winner_whose_resume_differs_keeps_its_checkpoints(tmp_path):
    study = Study(tmp_path)
    study.search.record(ReplayDiffered(WINNER, "iteration 4 ran again and gave another loss"))
    study.store()
    before = left(tmp_path)
    run("gc", tmp_path, "--apply")
    assert left(tmp_path) == before
    run("gc", tmp_path, "--apply", "--keep-best", "0")
    assert left(tmp_path) != before
