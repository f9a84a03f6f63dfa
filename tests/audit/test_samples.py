"""Folders from real runs of Ray 0.5 to 2.48."""

import json
import shutil
from pathlib import Path

import pytest

from tests.audit.folders import SAMPLES, audit, found, messages, run, sample

PUBLIC = Path(__file__).parents[3] / "shared/samples/public"
EXPECTED = json.loads((PUBLIC / "expected.json").read_text()) if PUBLIC.exists() else {}
needs_public = pytest.mark.skipif(not EXPECTED, reason="the published folders are not beside this checkout")


def test_the_healthy_run_has_no_finding_and_a_best_trial():
    report = audit(SAMPLES / "ray08-bohb-healthy", "--metric", "loss", "--mode", "min")
    assert report["findings"] == []
    assert sorted(trial["last_iteration"] for trial in report["trials"]) == [1] * 6 + [3, 3, 6]
    best = report["experiments"][0]["best"]
    assert (best["trial_id"], Path(best["checkpoint"]).name, best["verified"]) == (
        "316e7ed4",
        "checkpoint_6",
        False,
    )


def test_the_failed_run_is_reported_in_order_of_cause():
    outcome = run("audit", SAMPLES / "ray08-bohb-assertion", "--metric", "loss", "--mode", "min")
    expected_order = [
        "`_save` returned checkpoint_1/model, which does not exist",
        "Make `_save` return the path of a file that it wrote",
        "After iteration 3 it reported iteration 1",
        "experiment_id changed",
        "assert delta >= 0",
        "Best trusted trial: 294b0196",  # 275c958e scored better, but restarted
    ]
    assert outcome.code == 1
    assert sorted(expected_order, key=outcome.out.index) == expected_order


def test_only_the_two_that_restarted_are_distrusted():
    report = audit(SAMPLES / "ray08-bohb-assertion")
    restarted = {"275c958e", "286f44bc"}
    for code in ("iteration-regressed", "experiment-id-changed"):
        assert {trial for each, trial in found(report) if each == code} == restarted
    assert {trial["trial_id"] for trial in report["trials"] if not trial["trusted"]} == restarted
    assert len({trial for code, trial in found(report) if code == "save-failed"}) == 9


@pytest.fixture
def agent(tmp_path):
    return next(sample("healthy", tmp_path / "run").glob("Agent_7*"))


def test_metadata_is_missed_only_when_it_is_nowhere_that_ray_puts_it(agent):
    (agent / "checkpoint_3/actor.h5.tune_metadata").rename(agent / "checkpoint_3.tune_metadata")
    assert found(audit(agent.parent)) == set()
    (agent / "checkpoint_3.tune_metadata").unlink()
    assert found(audit(agent.parent)) == {("metadata-missing", "325ff49e")}


def test_a_restore_that_lacked_metadata_counts_though_the_file_is_elsewhere(agent):
    (agent / "error.txt").write_text(
        "Failure # 1 (occurred at 2026-12-25_08-21-35)\nTraceback (most recent call last):\n"
        '  File "ray/tune/trainable.py", line 403, in restore\n'
        "FileNotFoundError: [Errno 2] No such file or directory: '/x/tmpab/checkpoint_1/.tune_metadata'\n"
    )
    assert found(audit(agent.parent)) == {("metadata-missing", "325ff49e")}


@pytest.mark.parametrize(
    ("left", "code"),
    [
        (".tune_metadata", "metadata-missing"),
        ("a.h5", "metadata-missing"),
        ("a.tune_metadata", "restore-failed"),
    ],
)
def test_what_a_failed_restore_left_says_why(agent, left, code):
    (agent / "tmpab_1restore_from_object").mkdir()
    (agent / "tmpab_1restore_from_object" / left).write_text("x")
    assert found(audit(agent.parent)) == {(code, "325ff49e")}


def test_the_snapshots_pickle_shows_a_lost_checkpoint_without_being_loaded(agent):
    shutil.rmtree(next(agent.parent.glob("Agent_3*")) / "checkpoint_6")
    report = audit(agent.parent)
    assert found(report) == {("checkpoint-missing", "316e7ed4")}
    assert "the newest left is checkpoint_5" in messages(report, "checkpoint-missing")


@needs_public
@pytest.mark.parametrize("name", EXPECTED)
def test_published_folders(name):
    report, expected = audit(PUBLIC / name), EXPECTED[name]

    def folder(path):
        return (
            (PUBLIC / name / path).relative_to(PUBLIC / name).parts[0]
            if path not in (".", "error.txt")
            else name
        )

    assert {folder(t["path"]): t["last_iteration"] for t in report["trials"]} == expected["last_iteration"]
    assert len(report["trials"]) == expected["trials"]
    for code, key in (("iteration-regressed", "regressed"), ("trial-errored", "errored")):
        assert [folder(f["path"]) for f in report["findings"] if f["code"] == code] == expected[key]
    # Their weights were left out, and one was published while it ran.
    assert {code for code, _ in found(report)} <= {"metadata-missing", "trial-errored", "trial-stranded"}


@needs_public
def test_all_published_folders_at_once():
    report = audit(PUBLIC)
    assert len(report["trials"]) == sum(each["trials"] for each in EXPECTED.values())
