"""`status`: what it shows of a search that is running, interrupted or finished."""

import json
import math
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.audit.folders import SAMPLES, SECOND, WINNER, Study, audit, contents, flip, lines, run
from tune_resume import cli
from tune_resume.audit.read import latest
from tune_resume.experiment.lease import Lease
from tune_resume.search.journal import Journal
from tune_resume.search.journal_events import (
    Admitted,
    Checked,
    Closed,
    Ended,
    Recovered,
    Replaced,
    Requeued,
    Resumed,
    Running,
    Started,
)
from tune_resume.storage.layout import LEASE
from tune_resume.storage.path import StoragePath
from tune_resume.storage.records import encode_record

FROZEN = Path(__file__).parents[1] / "frozen"
JOURNAL = "tune_resume/journal/000000000.jsonl"


def status(folder):
    outcome = run("status", folder, "--json")
    assert (outcome.code, outcome.err) == (0, "")
    return json.loads(outcome.out)


def statuses(report):
    return {trial["trial_id"]: trial["status"] for trial in report["trials"]}


def test_a_finished_search(finished):
    shown = status(finished)
    assert (shown["state"], shown["driver"], shown["steps_left"]) == ("finished", None, 0)
    assert [shown["leader"][key] for key in ("trial_id", "iteration", "score")] == [WINNER, 9, 0.1 + 1 / 9]
    (bracket,) = shown["brackets"]
    assert [list(rung.values()) for rung in bracket["rungs"]] == [[1, 9, 9, 3], [3, 3, 3, 1], [9, 1, 1, 0]]
    printed = run("status", finished).out
    assert "9/9 at 1 -> 3/3 at 3 -> 1/1 at 9" in printed and "9 trials (9 TERMINATED)" in printed
    assert f"Leader: {WINNER}, with loss 0.211111 at iteration 9" in printed


@pytest.mark.parametrize("count", [9, 11, 17])
def test_the_steps_left_are_those_that_the_search_goes_on_to_take(tmp_path, count):
    total = sum(map(len, Study(tmp_path / "whole", count, checkpoints=False).rows.values()))
    for steps in range(0, total, 5):
        Study(tmp_path / str(steps), count, steps=steps, checkpoints=False)
        shown = status(tmp_path / str(steps))
        assert (shown["state"], shown["steps_left"]) == ("interrupted", total - steps)


def steps_taken(study):
    return sum(map(len, study.rows.values()))


@pytest.mark.parametrize("min_t", [None, 3])
@pytest.mark.parametrize("count", [7, 17, 45])
def test_the_steps_left_include_the_trials_that_num_samples_still_calls_for(tmp_path, count, min_t):
    total = steps_taken(Study(tmp_path / "whole", count, checkpoints=False, min_t=min_t))
    for admitted in (1, 6):
        folder = tmp_path / str(admitted)
        study = Study(folder, admitted, steps=4, checkpoints=False, min_t=min_t, to_come=count - admitted)
        shown = status(folder)
        assert (shown["num_samples"], shown["steps_left"]) == (count, total - steps_taken(study))
        assert shown["brackets"][0]["rungs"][0]["time"] == (min_t or 1)
    assert f", and {count - 6} to come" in run("status", folder).out
    assert shown["brackets"][0]["rungs"][0]["expected"] == (3 if min_t else min(count, 9))


@pytest.mark.parametrize(("count", "max_t"), [(17, 27), (17, 40), (30, 9), (30, 27)])
def test_a_search_that_grows(tmp_path, count, max_t):
    def finished_once(name):
        return Study(tmp_path / name, 17, checkpoints=False)

    total = steps_taken(finished_once("whole").grow(count, max_t))
    shown = status(tmp_path / "whole")
    assert [shown[key] for key in ("state", "steps_left", "max_t")] == ["finished", 0, max_t]
    assert shown["leader"]["iteration"] == shown["brackets"][0]["rungs"][-1]["time"] == max_t
    for admitted, steps in ((17, 0), (count, total - 20), (count, total - 1)):
        study = finished_once(str(steps)).grow(admitted, max_t, steps, to_come=count - admitted)
        with Lease(study.place):
            shown = status(tmp_path / str(steps))
        assert shown["steps_left"] == total - steps_taken(study) > 0


def test_finalists_wait_again_once_max_t_is_raised(tmp_path):
    study = Study(tmp_path).grow(9, 27, steps=0)
    assert status(tmp_path)["state"] == "interrupted"
    with Lease(study.place):
        assert Counter(statuses(status(tmp_path)).values()) == {"TERMINATED": 8, "PAUSED": 1}
    printed = run("status", tmp_path).out
    assert "max_t raised from 9 to 27" in printed and "1/1 at 9 -> 0/1 at 27" in printed


def test_a_trial_is_running_only_while_it_has_a_worker_and_a_live_driver(tmp_path):
    study = Study(tmp_path, steps=17)  # Ray's snapshot says PAUSED throughout

    def after(*events):
        study.journal.append(events)
        assert statuses(audit(tmp_path)) == statuses(status(tmp_path))
        return statuses(status(tmp_path))[WINNER]

    assert statuses(status(tmp_path))[WINNER] == "PAUSED"
    with Lease(study.place):
        shown = status(tmp_path)
        assert (shown["state"], shown["driver"].split()[0]) == ("running", "process")
        assert after() == "RUNNING"
        assert f"{WINNER}  5" in run("status", tmp_path).out
        assert after(Requeued(WINNER)) == "PENDING"
        assert after(Running(WINNER), Resumed()) == "PAUSED"
        assert after(Ended(WINNER, "failed", "")) == "ERROR"


@pytest.mark.parametrize(
    ("steps", "closed", "lease_is_left", "state"),
    [
        (None, "finished", True, "finished"),
        (None, None, True, "interrupted"),
        (None, "interrupted", False, "interrupted"),
        (17, "out_of_time", False, "out_of_time"),
        (17, "finished", False, "interrupted"),
    ],
)
def test_how_the_last_driver_ended(tmp_path, steps, closed, lease_is_left, state):
    study = Study(tmp_path, steps=steps, checkpoints=False)
    study.journal.append([Closed(closed)] if closed else [])
    if lease_is_left:
        (study.place / LEASE).write(encode_record({"pid": 1, "host": "another", "beat": 0}))
    assert status(tmp_path)["state"] == state


def test_recoveries_losses_and_the_verdict_are_shown_as_text(tmp_path):
    study = Study(tmp_path, steps=17)
    study.journal.append(
        [
            Recovered(SECOND, "[bold] its worker died\x1b[2J"),
            Resumed(),
            Checked("differs", "Resume differs:\n  self.rng", 0.0),
            Ended(WINNER, "quarantined", "it kept restarting"),
        ]
    )
    shown, printed = status(tmp_path), run("status", tmp_path).out
    assert (shown["resumes"], shown["check"]["outcome"], shown["leader"]["trial_id"]) == (
        1,
        "differs",
        SECOND,
    )
    assert shown["lost_trials"] == [{"trial_id": WINNER, "message": "quarantined: it kept restarting"}]
    assert f"{SECOND}: [bold] its worker died\\x1b[2J" in printed and "\n  self.rng\n" in printed


def test_a_trial_that_was_restarted_under_a_new_id_counts_once(tmp_path):
    study = Study(tmp_path, steps=17)
    study.journal.append([Ended(WINNER, "failed", ""), Replaced("new", WINNER, "0", "Train_new")])
    shown = status(tmp_path)
    assert (len(shown["trials"]), statuses(shown)["new"], shown["lost_trials"]) == (9, "PENDING", [])


def test_under_safe_scheduler_scores_come_from_the_ends_of_the_logs(tmp_path, monkeypatch):
    monkeypatch.setattr(latest, "FIRST_READ", 7)
    scores = {"often": [1, 2, 3], "rarely": [9, 4, None, None], "diverged": [8, math.nan], "new": []}
    settings = {"scheduler": "SafeScheduler", "inner": "ASHA", "metric": "eval/reward", "mode": "max"}
    admitted = [Admitted(trial, trial, trial) for trial in scores] + [Admitted("outside", "", "../often")]
    Journal(StoragePath.at(tmp_path), []).append([Started(settings), *admitted])
    for trial, values in scores.items():
        rows = [
            {"training_iteration": i, "eval": {} if value is None else {"reward": value}}
            for i, value in enumerate(values, 1)
        ]
        StoragePath.at(tmp_path / trial / "result.json").write(lines(rows).encode() + b'{"training_iterat')
    shown = status(tmp_path)
    progress = [(trial["iteration"], trial["score"]) for trial in shown["trials"]]
    assert progress == [(3, 3), (4, 4), (2, None), (0, None), (0, None)]
    assert (shown["leader"]["trial_id"], shown["brackets"], shown["steps_left"]) == ("rarely", [], None)
    assert "SafeScheduler(ASHA), max eval/reward" in run("status", tmp_path).out


def test_a_journal_of_format_1():
    shown = status(FROZEN / "format_1")
    assert Counter(statuses(shown).values()) == {"PAUSED": 2, "TERMINATED": 1, "PENDING": 1}
    assert [(rung["reported"], rung["expected"]) for rung in shown["brackets"][0]["rungs"]] == [
        (3, 4),
        (1, 2),
        (0, 1),
    ]
    assert (shown["state"], shown["steps_left"]) == ("interrupted", 4)


@pytest.mark.parametrize("name", ["bohb", "hyperband", "pbt"])
def test_it_names_the_audits_best_trial_in_a_stored_search(name):
    folder = FROZEN / "format_1_tuner/ray-2.61" / name
    leader, best = status(folder)["leader"], audit(folder)["experiments"][0]["best"]
    assert (leader["trial_id"], leader["score"]) == (best["trial_id"], best["score"])


def test_a_damaged_journal_is_shown_up_to_its_damage_and_says_so(finished):
    flip(finished / JOURNAL)
    assert "line" in status(finished)["journal_damage"]
    assert "only up to its damage" in run("status", finished).out
    (finished / JOURNAL).write_bytes(b"?" + (finished / JOURNAL).read_bytes())
    outcome = run("status", finished)
    assert (outcome.code, "cannot be read" in outcome.err) == (2, True)


@pytest.mark.parametrize("flags", [(), ("--watch",)])
def test_a_folder_without_a_journal_exits_2(finished, flags):
    for folder in (SAMPLES / "ray08-bohb-healthy", finished.parent, finished / f"Train_{WINNER}"):
        outcome = run("status", folder, *flags)
        assert (outcome.code, outcome.out, "holds no journal" in outcome.err) == (2, "", True)
    assert "cannot be read as a folder" in run("status", finished / "absent", *flags).err


def test_watch_prints_each_change_outlives_an_outage_and_ends_with_the_search(
    interrupted, finished, tmp_path, monkeypatch
):
    changes = iter(
        [
            lambda: None,
            lambda: interrupted.rename(tmp_path / "away"),
            lambda: None,
            lambda: finished.rename(interrupted),
        ]
    )
    monkeypatch.setattr(cli.time, "sleep", lambda _: next(changes)())
    outcome = run("status", interrupted, "--watch", "--json")
    assert [json.loads(line)["state"] for line in outcome.out.splitlines()] == ["interrupted", "finished"]
    assert (outcome.code, outcome.err.count("cannot be read as a folder")) == (0, 1)


def test_ctrl_c_ends_a_watch_quietly(interrupted, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(cli.time, "sleep", interrupt)
    outcome = run("status", interrupted, "--watch")
    assert (outcome.code, outcome.err, "interrupted; no driver is live" in outcome.out) == (0, "", True)


def test_it_writes_nothing_and_imports_only_what_it_needs(interrupted):
    before = contents(interrupted), {path: path.stat().st_mtime_ns for path in interrupted.rglob("*")}
    script = (
        "import sys; from tune_resume.cli import main\n"
        "sys.exit(main() or bool({'ray', 'torch', 'tune_resume.audit.checks'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", script, "status", interrupted], check=True, capture_output=True)
    assert before == (
        contents(interrupted),
        {path: path.stat().st_mtime_ns for path in interrupted.rglob("*")},
    )
