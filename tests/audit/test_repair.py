import shutil
import subprocess
import sys

import pytest

from tests.audit.folders import (
    PICKLE,
    SEARCHER,
    SECOND,
    SNAPSHOT,
    WINNER,
    audit,
    contents,
    cut,
    flip,
    found,
    plain_trial,
    run,
    sample,
    snapshot,
)
from tune_resume.experiment.lease import Lease
from tune_resume.storage.path import StoragePath

NEWEST = f"Train_{WINNER}/checkpoint_000001"
DRIVER_FILES = (SNAPSHOT, SEARCHER, "tuner.pkl")
LATER = "2026-06-06_06-06-06"

# Dies without any clean-up, just before its Nth rename. Every change that it makes ends in one.
KILLED_AT = """
import os, sys
from tune_resume.cli import main
left = int(sys.argv.pop(1))
def count(event, arguments):
    global left
    if event == "os.rename" and not str(arguments[1]).endswith(("driver.json", ".pyc")):
        left -= 1
        if left < 0:
            os._exit(9)
sys.addaudithook(count)
sys.exit(main())
"""


def start_afresh(folder):
    """As Ray does when its resume fails."""
    cut(folder / SNAPSHOT)
    (folder / f"experiment_state-{LATER}.json").write_bytes(snapshot({"ffffffff": "PENDING"}))
    (folder / f"search_gen_state-{LATER}.json").write_bytes(PICKLE)


def cut_a_later_runs(folder):
    (folder / f"experiment_state-{LATER}.json").write_bytes((folder / SNAPSHOT).read_bytes()[:99])
    (folder / f"search_gen_state-{LATER}.json").write_bytes(PICKLE)


def begin_in_a_later_time_zone(folder):
    (folder / f"experiment_state-{LATER}.json").write_bytes(snapshot({WINNER: "RUNNING"}, start_time=1.6e9))
    (folder / f"search_gen_state-{LATER}.json").write_bytes(PICKLE)


def put_out_of_step(folder):
    cut(folder / SEARCHER)
    (folder / SNAPSHOT).write_bytes(snapshot({WINNER: "RUNNING"}))


def replace_with_a_folder(file):
    file.unlink()
    file.mkdir()


def top_level(folder):
    return {name: data for name, data in contents(folder).items() if "/" not in name and name[0] != "."}


@pytest.mark.parametrize(
    "plant",
    [
        *(lambda folder, name=name: cut(folder / name) for name in DRIVER_FILES),
        *(lambda folder, name=name: flip(folder / name) for name in DRIVER_FILES),
        *(lambda folder, name=name: (folder / name).unlink() for name in DRIVER_FILES),
        lambda folder: replace_with_a_folder(folder / SNAPSHOT),
        *(start_afresh, cut_a_later_runs, begin_in_a_later_time_zone, put_out_of_step),
        lambda folder: flip(folder / "tune_resume/searcher.memory"),
        lambda folder: flip(folder / NEWEST / "weights"),
        lambda folder: shutil.copytree(
            folder / f"Train_{SECOND}/checkpoint_000001", folder / NEWEST, dirs_exist_ok=True
        ),
    ],
)
def test_repair_fixes_it_loses_nothing_and_then_has_nothing_to_do(interrupted, plant):
    good = top_level(interrupted)
    plant(interrupted)
    broken = contents(interrupted)
    assert found(audit(interrupted), "error")

    assert "Add --apply" in run("repair", interrupted).out
    assert contents(interrupted) == broken

    assert run("repair", interrupted, "--apply").code == 0
    repaired = contents(interrupted)
    assert top_level(interrupted) == good
    assert found(audit(interrupted)) == {("trial-stranded", WINNER)}
    assert set(broken.values()) <= set(repaired.values())

    assert run("repair", interrupted, "--apply").out == "Nothing to repair.\n"
    assert contents(interrupted) == repaired


def test_copying_back_what_was_replaced_undoes_it(interrupted):
    start_afresh(interrupted)
    broken = top_level(interrupted)
    run("repair", interrupted, "--apply")
    assert top_level(interrupted) != broken
    (backup,) = interrupted.glob("tune_resume/replaced-*")
    shutil.copytree(backup, interrupted, dirs_exist_ok=True)
    assert top_level(interrupted) == broken


@pytest.mark.slow
def test_a_repair_killed_at_any_point_is_finished_by_the_next(interrupted, tmp_path):
    good = top_level(interrupted)
    start_afresh(interrupted)
    flip(interrupted / NEWEST / "weights")
    broken = set(contents(interrupted).values())
    for renames in range(20):
        folder = shutil.copytree(interrupted, tmp_path / str(renames))
        command = [sys.executable, "-c", KILLED_AT, str(renames), "repair", folder, "--apply"]
        code = subprocess.run(command, capture_output=True).returncode
        assert run("repair", folder, "--apply").code == 0
        assert top_level(folder) == good and broken <= set(contents(folder).values())
        assert found(audit(folder), "error") == set()
        if code != 9:
            break
    assert (code, renames) == (0, 5)


@pytest.mark.parametrize("command", ["repair", "gc"])
@pytest.mark.parametrize("part", ["", f"Train_{WINNER}"])
def test_nothing_is_touched_under_a_live_driver(interrupted, command, part):
    flip(interrupted / NEWEST / "weights")
    with Lease(StoragePath.at(interrupted)):
        before = contents(interrupted).keys()
        outcome = run(command, interrupted / part, "--apply")
        assert {
            name for name in contents(interrupted).keys() ^ before if name[:12] != "tune_resume/"
        } == set()
    assert (outcome.code, "is in use by process" in outcome.err) == (2, True)


@pytest.mark.parametrize("command", ["repair", "gc"])
@pytest.mark.usefixtures("symbolic_links")
def test_nothing_changes_where_a_link_hides_the_lease(interrupted, tmp_path, command):
    flip(interrupted / NEWEST / "weights")
    (interrupted / "tune_resume").rename(tmp_path / "elsewhere")
    (interrupted / "tune_resume").symlink_to(tmp_path / "elsewhere")
    before = contents(interrupted)
    outcome = run(command, interrupted, "--apply")
    assert (outcome.code, "tune_resume is a link" in outcome.err, contents(interrupted)) == (2, True, before)


def test_a_checkpoint_that_setup_can_rebuild_stays(interrupted):
    flip(interrupted / NEWEST / "data")
    assert run("repair", interrupted, "--apply").out == "Nothing to repair.\n"


def test_it_says_what_it_cannot_fix(tmp_path, interrupted):
    stock = sample("healthy", tmp_path / "stock")
    cut(next(stock.glob("experiment_state*")))
    cut(interrupted / SNAPSHOT)
    flip(interrupted / "tune_resume/driver_files/index.json")
    for folder in (stock, interrupted):
        before = contents(folder)
        outcome = run("repair", folder, "--apply")
        assert (outcome.code, "no good copy was kept" in outcome.out) == (1, True)
        assert contents(folder) == before


def test_a_finalists_lost_weights_are_still_reported_after_a_repair(finished):
    flip(finished / f"Train_{WINNER}/checkpoint_000002/weights")
    assert "newest intact one is checkpoint_000001" in run("repair", finished, "--apply").out
    report = audit(finished)
    assert found(report) == found(report, "warning") == {("checkpoint-missing", WINNER)}


def test_a_stock_checkpoint_is_not_ours_for_what_its_metadata_says(tmp_path):
    (checkpoint := plain_trial(tmp_path, 1) / "checkpoint_000000").mkdir()
    (checkpoint / "model").write_text("weights")
    (checkpoint / ".metadata.json").write_text('{"mlflow_experiment_id": "7"}')
    assert audit(tmp_path)["findings"] == []
    assert run("repair", tmp_path, "--apply").out == "Nothing to repair.\n"
    assert "cannot be verified" in run("inspect", checkpoint).out
