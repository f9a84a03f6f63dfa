"""Stock folders that several runs share, that `fail_fast` ended, or whose rows someone rearranged."""

import json
import random

import pytest

from tests.audit.folders import SNAPSHOT, WINNER, audit, found, messages, plain_trial, run, snapshot

BY_LOSS = ("--metric", "loss", "--mode", "min")
EARLIER_SNAPSHOT = "experiment_state-2025-01-01_00-00-00.json"


def advice(report):
    return {f["trial_id"]: f["fix"] for f in report["findings"] if f["code"] != "trial-missing"}


def test_a_resume_is_advised_only_for_the_trials_that_it_would_run(tmp_path):
    for trial in ("left", "failed", "carried", "new", "new_failed"):
        plain_trial(tmp_path / f"Train_{trial}", 1)
    (tmp_path / EARLIER_SNAPSHOT).write_bytes(
        snapshot({"left": "RUNNING", "failed": "ERROR", "carried": "PAUSED"})
    )
    (tmp_path / SNAPSHOT).write_bytes(
        snapshot({"carried": "PAUSED", "new": "RUNNING", "new_failed": "ERROR"})
    )
    fixes = advice(audit(tmp_path))
    assert {trial for trial in fixes if "Tuner.restore" in fixes[trial]} == {"carried", "new", "new_failed"}
    assert {trial for trial in fixes if "A resume leaves them out" in fixes[trial]} == {"left", "failed"}


@pytest.mark.parametrize(("status", "code"), [("RUNNING", "trial-stranded"), ("ERROR", "trial-errored")])
def test_a_trial_without_a_folder_got_as_far_as_the_snapshot_says(tmp_path, status, code):
    (tmp_path / SNAPSHOT).write_bytes(snapshot({"gone": status}, {"gone": 2}))
    assert "after iteration 2" in messages(audit(tmp_path), code)


def mark_failed(file, fail_fast):
    state = json.loads(file.read_bytes())
    state["runner_data"].update(_fail_fast=fail_fast, _has_errored=True)
    file.write_text(json.dumps(state))


@pytest.mark.parametrize("fail_fast", [True, False])
def test_trials_that_fail_fast_cut_are_named_and_cannot_win(tmp_path, fail_fast):
    plain_trial(tmp_path / "Train_done", 1, 2, {"i": 3, "done": True})
    plain_trial(tmp_path / "Train_cut", {"i": 1, "loss": 0.0})
    plain_trial(tmp_path / "Train_earlier", 1)
    (tmp_path / "Train_cut/checkpoint_000000").mkdir()
    (tmp_path / "Train_cut/checkpoint_000000/model").write_text("weights")
    (tmp_path / EARLIER_SNAPSHOT).write_bytes(snapshot({"earlier": "TERMINATED"}))
    statuses = dict.fromkeys(["done", "cut", "never_ran"], "TERMINATED") | {"failed": "ERROR"}
    (tmp_path / SNAPSHOT).write_bytes(snapshot(statuses))
    mark_failed(tmp_path / SNAPSHOT, fail_fast)
    report = audit(tmp_path, *BY_LOSS)
    stranded = {trial for code, trial in found(report, "error") if code == "trial-stranded"}
    assert stranded == ({"cut", "never_ran"} if fail_fast else set())
    assert report["experiments"][0]["best"]["trial_id"] == ("done" if fail_fast else "cut")
    (tmp_path / SNAPSHOT).write_bytes(snapshot({**statuses, "failed": "TERMINATED"}))  # as after a retry
    mark_failed(tmp_path / SNAPSHOT, fail_fast)
    assert ("Train_cut" in run("gc", tmp_path, "--keep-best", "0").out) != fail_fast


def test_under_a_safe_scheduler_a_trial_that_fail_fast_cut_only_needs_a_resume(interrupted):
    trials = [folder.name.removeprefix("Train_") for folder in interrupted.glob("Train_*")]
    (interrupted / SNAPSHOT).write_bytes(snapshot(dict.fromkeys(trials, "TERMINATED")))
    mark_failed(interrupted / SNAPSHOT, fail_fast=True)
    report = audit(interrupted)
    assert found(report) == found(report, "warning") == {("trial-stranded", WINNER)}


def stretch(first, last, starting_at):
    """The rows of one process, which reports once a minute."""
    return [
        {"i": i, "timestamp": 60 * (starting_at + n), "iterations_since_restore": n}
        for n, i in enumerate(range(first, last + 1), 1)
    ]


WHOLE = stretch(1, 5, 100) + stretch(6, 10, 200)
REORDERED = ("log-out-of-order", "info")


@pytest.mark.parametrize(
    ("rows", "last", "expected"),
    [
        (WHOLE[5:] + WHOLE[:5], 10, [REORDERED]),
        (WHOLE[::-1], 10, [REORDERED]),
        (random.Random(0).sample(WHOLE, 10), 10, [REORDERED]),
        (stretch(6, 10, 200) + stretch(1, 7, 100), 10, [("iteration-regressed", "info"), REORDERED]),
        (stretch(6, 10, 100) + stretch(1, 5, 200), 5, [("iteration-regressed", "error")]),
        (stretch(6, 10, 100) + stretch(1, 5, 98), 5, [("iteration-regressed", "error")]),
        (stretch(1, 10, 200) + stretch(6, 7, 100), 7, [("iteration-regressed", "error")]),
        ([*WHOLE[5:], *WHOLE[:4], 5], 5, [("iteration-regressed", "error")]),
    ],
    ids=["joined", "reversed", "shuffled", "replayed", "restart", "slow-clock", "very-slow-clock", "no-time"],
)
def test_timestamps_tell_rearranged_rows_from_a_restart(tmp_path, rows, last, expected):
    report = audit(plain_trial(tmp_path, *rows), *BY_LOSS)
    assert [(finding["code"], finding["severity"]) for finding in report["findings"]] == expected
    assert report["trials"][0]["last_iteration"] == last


def test_a_rearranged_table_is_scored_by_its_latest_row_and_its_bad_line_is_still_named(tmp_path):
    (tmp_path / "progress.csv").write_text(
        "loss,training_iteration,timestamp\n.1,3,30\n?\n.3,1,10\n.2,2,20\n"
    )
    report = audit(tmp_path, *BY_LOSS)
    best = report["experiments"][0]["best"]
    assert (best["score"], best["iteration"]) == (0.1, 3)
    assert "line 3 has 1 fields" in messages(report, "log-damaged")
