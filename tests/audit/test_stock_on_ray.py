"""Folders that the installed Ray writes, with none of this package, as it runs into faults."""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.audit.folders import audit, cut, found, messages, run
from tune_resume.audit.read.liveness import find_stock_driver

pytestmark = pytest.mark.extra


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """The storage folder, and what `audit` and `gc` made of the last run while its driver lived."""
    storage = tmp_path_factory.mktemp("stock")
    with (storage / "driver.log").open("w") as log:
        script = Path(__file__).with_name("stock_run.py")
        driver = subprocess.Popen([sys.executable, script, storage], stdout=log, stderr=log)
    try:
        while not (storage / "ready").exists():
            assert driver.poll() is None, (storage / "driver.log").read_text()
            time.sleep(0.1)
        while_live = audit(storage / "killed"), run("gc", storage / "killed", "--apply")
        snapshot = next(storage.glob("killed/experiment_state-*")).name
        assert str(driver.pid) in find_stock_driver([], snapshot), (
            "between trials, it is known by its snapshot"
        )
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in [psutil.Process(driver.pid), *psutil.Process(driver.pid).children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        driver.wait()
    return storage, while_live


def by_x(report, *severities):
    """(code, the trial's x) of the findings."""
    xs = {trial["trial_id"]: int(trial["path"].split("x=")[1].split("_")[0]) for trial in report["trials"]}
    return {(code, xs.get(trial)) for code, trial in found(report, *severities)}


@pytest.mark.parametrize("name", ["healthy", "pruned", "pbt"])
def test_healthy_runs_on_ray(stock, name):
    report = audit(stock[0] / name, "--mode", "min")
    assert report["findings"] == []
    assert (stock[0] / name / report["experiments"][0]["best"]["checkpoint"]).is_dir()


def test_nan_scores_on_ray(stock):
    report = audit(stock[0] / "nan", "--mode", "min")
    assert by_x(report) == {("metric-nan", -1)}
    assert "x=2" in report["experiments"][0]["best"]["path"]


def test_a_trial_that_never_restores_on_ray(stock):
    report = audit(stock[0] / "never-restores")
    assert ("iteration-regressed", 1) in by_x(report, "error")
    assert {code for code, _ in found(report)} == {"iteration-regressed"}


def test_a_paused_trials_checkpoint_deleted_on_ray(stock):
    report = audit(stock[0] / "deleted")
    assert by_x(report) == {("checkpoint-missing", 1), ("trial-errored", 1)}
    assert "after iteration 2" in messages(report, "trial-errored")


def test_fail_fast_cuts_only_the_trial_that_had_not_ended_on_ray(stock):
    report = audit(stock[0] / "fail-fast")
    assert sorted(code for code, _ in found(report)) == ["trial-errored", "trial-stranded"]
    assert [trial["last_iteration"] for trial in report["trials"] if trial["trusted"]] == [2]


def test_a_dead_worker_that_caught_up_on_ray(stock):
    report = audit(stock[0] / "rewound")
    assert (found(report), by_x(report, "info")) == (
        set(),
        {("iteration-regressed", 1), ("trial-errored", 1)},
    )


def test_a_live_driver_then_a_killed_one_then_a_cut_snapshot_on_ray(stock):
    folder, (report, gc) = stock[0] / "killed", stock[1]
    assert (found(report), found(report, "info"), gc.code) == (set(), {("run-in-progress", None)}, 2)
    assert by_x(audit(folder), "error") == {("trial-stranded", 2), ("trial-stranded", 3)}
    cut(next(folder.glob("experiment_state-*.json")))
    assert found(audit(folder)) == {("snapshot-damaged", None)}
