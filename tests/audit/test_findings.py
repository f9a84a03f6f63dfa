"""Each kind of damage, planted in a healthy folder."""

import json
import math
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.audit.folders import (
    LOSER,
    PICKLE,
    SEARCHER,
    SECOND,
    SNAPSHOT,
    WINNER,
    Study,
    audit,
    cut,
    flip,
    found,
    messages,
    plain_trial,
    run,
    sample,
    save,
    snapshot,
)
from tune_resume.experiment.lease import Lease
from tune_resume.search.journal_events import Exploited, Recovered
from tune_resume.storage import path as storage_path
from tune_resume.storage.path import StoragePath
from tune_resume.storage.records import encode_record

NEWEST = f"Train_{WINNER}/checkpoint_000002"
MANIFEST = f"{NEWEST}/tune_resume/manifest.json"
JOURNAL = "tune_resume/journal/000000000.jsonl"


def replace_with_a_rivals(folder):
    shutil.rmtree(folder / NEWEST)
    shutil.copytree(folder / f"Train_{SECOND}/checkpoint_000001", folder / NEWEST)


def lose_identity_too(folder):
    replace_with_a_rivals(folder)
    (folder / f"Train_{WINNER}/tune_resume_trial.json").unlink()


def test_a_healthy_search_has_no_finding(finished):
    report = audit(finished)
    assert (report["format"], report["findings"]) == (1, [])
    assert [trial["last_iteration"] for trial in report["trials"]] == [9, 3, 3] + [1] * 6
    best = report["experiments"][0]["best"]
    assert (best["trial_id"], best["checkpoint"], best["verified"]) == (WINNER, NEWEST, True)


def test_losers_need_no_checkpoint(tmp_path):
    Study(tmp_path, checkpoints=False)
    assert audit(tmp_path)["findings"] == []


@pytest.mark.parametrize(
    ("plant", "code", "said"),
    [
        (lambda f: flip(f / NEWEST / "weights"), "checkpoint-damaged", "weights has hash"),
        (lambda f: cut(f / NEWEST / "weights"), "checkpoint-damaged", "is 150 bytes; its manifest says 300"),
        (lambda f: (f / NEWEST / "weights").unlink(), "checkpoint-damaged", "weights is missing"),
        (lambda f: flip(f / MANIFEST), "checkpoint-damaged", "manifest.json"),
        (
            lambda f: shutil.rmtree(f / NEWEST / "tune_resume"),
            "checkpoint-damaged",
            "manifest.json is missing",
        ),
        (lambda f: shutil.rmtree(f / NEWEST), "checkpoint-missing", "the newest left is checkpoint_000001"),
        (replace_with_a_rivals, "checkpoint-foreign", f"was saved by trial {SECOND}"),
        (lose_identity_too, "checkpoint-foreign", f"was saved by trial {SECOND}"),
        (
            lambda f: (f / MANIFEST).write_bytes(encode_record({}, 99)),
            "format-unsupported",
            "format version 99",
        ),
    ],
)
def test_a_bad_checkpoint_is_named_and_the_one_before_offered(finished, plant, code, said):
    plant(finished)
    report = audit(finished)
    assert found(report) == found(report, "error") == {(code, WINNER)}
    assert said in messages(report, code)
    assert report["findings"][0]["path"] == NEWEST
    assert report["experiments"][0]["best"]["checkpoint"].endswith("checkpoint_000001")


def test_quick_sees_sizes_but_not_hashes_and_says_so(finished):
    flip(finished / NEWEST / "weights")
    cut(finished / f"Train_{SECOND}/checkpoint_000000/weights")
    report = audit(finished, "--quick")
    assert found(report) == {("checkpoint-damaged", SECOND)}
    assert not report["experiments"][0]["best"]["verified"]


def test_damage_that_setup_can_undo_is_a_warning(finished):
    flip(finished / NEWEST / "data")
    report = audit(finished)
    assert found(report) == found(report, "warning") == {("checkpoint-damaged", WINNER)}


@pytest.mark.parametrize(
    ("plant", "code", "severity"),
    [
        (lambda f: cut(f / SNAPSHOT), "snapshot-damaged", "error"),
        (lambda f: cut(f / SNAPSHOT, 0), "snapshot-damaged", "error"),
        (lambda f: (f / SNAPSHOT).write_text("[1]"), "snapshot-damaged", "error"),
        (lambda f: (f / SNAPSHOT).unlink(), "snapshot-damaged", "error"),
        (lambda f: (f / "experiment_state-2020-01-01_00-00-00.json").touch(), "snapshot-damaged", "warning"),
        (lambda f: cut(f / SEARCHER), "driver-file-damaged", "error"),
        (lambda f: (f / SEARCHER).write_bytes(bytes(40)), "driver-file-damaged", "error"),
        (lambda f: (f / "tuner.pkl").unlink(), "driver-file-damaged", "error"),
        (lambda f: cut(f / "tune_resume/searcher.memory", 0.97), "driver-file-damaged", "error"),
        (lambda f: flip(f / JOURNAL), "journal-damaged", "warning"),
        (lambda f: (f / JOURNAL).unlink(), "journal-damaged", "warning"),
    ],
)
def test_damage_to_the_drivers_files(finished, plant, code, severity):
    plant(finished)
    report = audit(finished)
    assert found(report) == found(report, severity) == {(code, None)}
    assert {trial["status"] for trial in report["trials"]} == {"TERMINATED"}


@pytest.mark.parametrize(
    ("data", "is_intact"), [(PICKLE, True), (b"{}", True), (PICKLE[:-1], False), (bytes(9), False)]
)
def test_a_stock_searchers_state_is_checked_without_a_good_copy(tmp_path, data, is_intact):
    plain_trial(tmp_path / "Train_a", 1)
    (tmp_path / SNAPSHOT).write_bytes(snapshot({"a": "TERMINATED"}))
    (tmp_path / SEARCHER).write_bytes(data)
    assert found(audit(tmp_path)) == (set() if is_intact else {("driver-file-damaged", None)})
    (tmp_path / SNAPSHOT).unlink()
    assert ("snapshot-damaged", None) in found(audit(tmp_path), "error")


def test_a_killed_driver_strands_trials_and_a_live_one_does_not(interrupted):
    assert found(audit(interrupted)) == {("trial-stranded", WINNER)}
    cut(interrupted / SNAPSHOT)
    cut(interrupted / f"Train_{WINNER}/result.json", 0.95)
    with Lease(StoragePath.at(interrupted)):
        report = audit(interrupted)
    assert (found(report), found(report, "info")) == (set(), {("run-in-progress", None)})


def test_the_journal_outranks_a_stale_snapshot(tmp_path):
    study = Study(tmp_path, steps=17)
    study.search.end(WINNER, "quarantined", "it kept restarting")
    study.journal.append(study.events)  # and nothing else
    report = audit(tmp_path)
    assert found(report) == {("trial-quarantined", WINNER)}
    assert report["experiments"][0]["best"]["trial_id"] == SECOND


def test_recoveries_and_leftovers_are_only_information(tmp_path):
    study = Study(tmp_path)
    study.search.record(Recovered(WINNER, "its worker died"))
    study.rows[WINNER][3]["resume_note"] = "its worker died"
    study.store()
    (tmp_path / f"Train_{WINNER}/.writing-1").mkdir()
    (tmp_path / f"Train_{WINNER}/checkpoint_000000").rename(
        tmp_path / f"Train_{WINNER}/damaged_checkpoint_000000"
    )
    shutil.rmtree(tmp_path / f"Train_{LOSER}/checkpoint_000000")
    codes = [(finding["code"], finding["severity"]) for finding in audit(tmp_path)["findings"]]
    expected = ["trial-recovered", "checkpoint-set-aside", "checkpoint-missing", "save-unfinished"]
    assert codes == [(code, "info") for code in expected]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([1, 2, 1, 2, 3], [("iteration-regressed", "error")]),
        ([1, 2, 3, 4, 3, 4], [("iteration-regressed", "info")]),
        ([1, 2, 3, 4, 3, 2, 3, 4], [("iteration-regressed", "info")]),
        ([1, 2, 3, 4, 2, 3], [("iteration-regressed", "error")]),
        (
            [{"i": 1, "experiment_id": "a"}, {"i": 2, "experiment_id": "b"}],
            [("experiment-id-changed", "error")],
        ),
        ([1, {"i": 2, "experiment_id": "b"}], []),
        ([1, 2, {"i": 2, "redelivered": True}, 3], []),
        ([1, 2, {"i": 2, "done": True}], []),
        ([1, 2, 3, {"i": 1, "restored_from": "elsewhere"}], []),
        (
            [
                {"i": 5, "config": {"lr": 1}, "experiment_id": "a"},
                {"i": 3, "config": {"lr": 2}, "experiment_id": "b"},
            ],
            [],
        ),
        (
            [{"i": 5, "config": {"f": "<f at 0x1>"}}, {"i": 1, "config": {"f": "<f at 0x2>"}}],
            [("iteration-regressed", "error")],
        ),
        ([1, 5, 9], []),
        ([{"i": i, "iterations_since_restore": n} for n, i in enumerate([1, 2, 1, 2], 1)], []),
        (
            [{"i": i, "iterations_since_restore": i} for i in [1, 2, 1, 2]],
            [("iteration-regressed", "error")],
        ),
        ([1, {"i": 2, "loss": math.nan}], [("metric-nan", "warning")]),
        ([1, {"i": 2, "loss": -math.inf}], [("metric-nan", "warning")]),
        ([{"i": 1, "loss": math.nan}, 2], []),
        ([{"i": 1, "unused": math.nan}], [("metric-nan", "info")]),
    ],
)
def test_what_a_stock_log_shows(tmp_path, rows, expected):
    report = audit(plain_trial(tmp_path, *rows))
    assert [(finding["code"], finding["severity"]) for finding in report["findings"]] == expected


def test_stock_pbt_may_go_back_under_the_same_config(tmp_path):
    plain_trial(tmp_path / "t", *({"i": i, "experiment_tag": "1_x=5@perturbed[x=5]"} for i in (1, 2, 3, 2)))
    assert found(audit(tmp_path)) == {("iteration-regressed", None)}
    (tmp_path / "pbt_global.txt").write_text(json.dumps(["1_x=5", "0_x=5", 3, 1, {}, {}]) + "\n")
    assert found(audit(tmp_path)) == set()


@pytest.mark.parametrize(
    ("drift", "exploited", "expected"), [(0, False, ["info"]), (1, False, ["warning"]), (1, True, [])]
)
def test_a_replay_under_a_safe_scheduler_is_judged_by_its_numbers(tmp_path, drift, exploited, expected):
    study = Study(tmp_path)
    study.rows[WINNER][:0] = [{**row, "loss": row["loss"] + drift} for row in study.rows[WINNER][:3]]
    if exploited:
        study.search.record(Exploited(WINNER, iteration=1, source="elsewhere"))
    study.store()
    assert [finding["severity"] for finding in audit(tmp_path)["findings"]] == expected


@pytest.mark.parametrize("value", [math.nan, None, "nan", "tensor(0.5)", [1], 10**400])
def test_a_score_that_is_no_number_cannot_win(tmp_path, value):
    plain_trial(tmp_path / "good", {"i": 1, "eval": {"reward": 1}})
    plain_trial(tmp_path / "bad", {"i": 1, "eval": {"reward": 9}}, {"i": 2, "eval": {"reward": value}})
    report = audit(tmp_path, "--metric", "eval/reward", "--mode", "max")
    assert found(report) == {("metric-nan", None)}
    assert report["experiments"][0]["best"]["path"] == "good"


def test_a_metric_reported_now_and_then_or_misspelt_is_no_nan(tmp_path):
    plain_trial(tmp_path, {"i": 1, "score": 3}, 2)
    report = audit(tmp_path, "--metric", "score", "--mode", "max")
    assert (report["findings"], report["experiments"][0]["best"]["score"]) == ([], 3)
    outcome = run("audit", tmp_path, "--metric", "los", "--mode", "min")
    assert (outcome.code, "No trial reported a finite los. Its results hold: loss." in outcome.out) == (
        0,
        True,
    )


def test_a_rare_metric_is_judged_by_its_last_report_if_it_had_one(tmp_path):
    plain_trial(tmp_path / "stopped_before_it", 1)
    plain_trial(tmp_path / "diverged", {"i": 1, "score": 9.0}, {"i": 2, "score": math.nan}, 3)
    plain_trial(tmp_path / "good", 1, {"i": 2, "score": 1.0})
    report = audit(tmp_path, "--metric", "score", "--mode", "max")
    assert [finding["path"] for finding in report["findings"]] == ["diverged/result.json"]
    assert report["experiments"][0]["best"]["path"] == "good"


def test_the_best_score_comes_with_its_own_iteration(tmp_path):
    plain_trial(tmp_path, {"i": 1, "score": 3}, 2)
    best = audit(tmp_path, "--metric", "score", "--mode", "max")["experiments"][0]["best"]
    assert (best["score"], best["iteration"]) == (3, 1)


def test_a_winner_whose_log_is_behind_is_ranked_by_the_snapshot(tmp_path):
    folder = sample("healthy", tmp_path / "run")
    with_full_log = audit(folder, "--metric", "loss", "--mode", "min")["experiments"]
    log = next(folder.glob("Agent_3*/result.json"))
    log.write_text(log.read_text().splitlines()[0])
    assert audit(folder, "--metric", "loss", "--mode", "min")["experiments"] == with_full_log


def test_the_snapshot_shows_what_the_folders_lack(tmp_path):
    plain_trial(tmp_path / "Train_short", 1)
    plain_trial(tmp_path / "Train_empty")
    statuses = dict.fromkeys(["short", "empty", "gone"], "TERMINATED") | {"failed": "ERROR"}
    (tmp_path / SNAPSHOT).write_bytes(snapshot(statuses, {"short": 2, "empty": 2, "gone": 2, "failed": 0}))
    report = audit(tmp_path)
    assert found(report) == {("log-damaged", "empty"), ("trial-missing", "gone"), ("trial-errored", "failed")}
    assert found(report, "info") == {("log-behind", "short")}


def test_the_journal_shows_what_the_folders_lack_when_the_snapshot_is_stale(finished):
    shutil.rmtree(finished / f"Train_{WINNER}")
    (finished / f"Train_{SECOND}/result.json").unlink()
    assert found(audit(finished)) == {("trial-missing", WINNER), ("log-damaged", SECOND)}


def test_a_checkpoint_from_before_the_package_is_not_damaged(tmp_path):
    (plain_trial(tmp_path, 1) / "checkpoint_000000").mkdir()
    (tmp_path / "checkpoint_000000/model").write_text("weights")
    save(StoragePath.at(tmp_path), "t", 1)
    assert audit(tmp_path)["findings"] == []
    (tmp_path / "checkpoint_000000/model").write_text("")
    assert found(audit(tmp_path)) == {("checkpoint-damaged", "t")}


@pytest.mark.skipif(os.name != "posix", reason="it takes POSIX permissions")
@pytest.mark.parametrize(
    "path", [f"Train_{SECOND}", f"Train_{SECOND}/result.json", f"{NEWEST}/weights", SNAPSHOT, "tune_resume"]
)
def test_one_unreadable_file_is_a_finding_and_no_damage(finished, monkeypatch, path):
    monkeypatch.setattr(storage_path.time, "sleep", lambda _: pytest.fail("it waited for the storage"))
    with tempfile.TemporaryDirectory() as scratch:  # pytest's own folders admit only their owner
        os.chmod(scratch, 0o755)
        folder, user = shutil.copytree(finished, Path(scratch, "run")), os.geteuid()
        assert audit(folder)["findings"] == []
        (folder / path).chmod(0)
        os.seteuid(user or 65534)  # permissions do not bind root
        try:
            report, plan = audit(folder), run("repair", folder)
        finally:
            os.seteuid(user)
    assert {finding["code"] for finding in report["findings"]} == {"file-unreadable"}
    assert (plan.code, "Would" in plan.out) == (1, False)
