"""The driver is killed or preempted, and the search is resumed."""

import shutil
import signal
import time
from pathlib import Path

import pytest

from tests.cluster.study import FOURTEEN, FOURTEEN_END_AT, NINE, NINE_END_AT
from tests.cluster.trainables import trial_folder

KILLED = -signal.SIGKILL
IN_FLIGHT = 2  # one step on each worker


def kill_at(q, iteration, **more):
    return {"q": q, "iteration": iteration, "driver": "SIGKILL", **more}


def journal_of(study):
    return Path(study.experiment.path, "tune_resume/journal/000000000.jsonl")


@pytest.mark.parametrize(
    "tuner", [pytest.param(False, marks=pytest.mark.extra), True], ids=["tune.run", "Tuner"]
)
def test_killed_early_then_mid_rung_then_with_only_the_winner_left(study, tuner):
    # Trial 2 reuses a worker. Trial 1 starts its own, which can take so long that all the others run first.
    faults = [kill_at(2, 1), kill_at(2, 3), kill_at(0, 7)]
    done = study(faults=faults, every=1, searcher="listed", tuner=tuner, num_to_keep=1 if tuner else None)
    assert len(done.run(KILLED).events("admitted")) < 9
    done.resume(KILLED).resume(KILLED).resume()
    done.assert_ends_right(at_most_redone=3 * IN_FLIGHT).assert_searcher_heard_all_once()
    assert done.audit()[0] == 0


@pytest.mark.extra
def test_killed_with_two_brackets_open_and_the_folder_moved(study):
    done = study(qs=FOURTEEN, faults=[kill_at(10, 2, after=(0, 2))], every=1, searcher="bohb").run(KILLED)
    assert len(done.events("admitted")) < 14  # the rest are made after the move
    assert ("trial-stranded", "warning") in done.audit()[1]
    moved = done.stage / "elsewhere [é]" / "renamed"
    moved.parent.mkdir()
    shutil.move(done.experiment.path, moved)
    done.resume(experiment=str(moved)).assert_ends_right(FOURTEEN_END_AT, at_most_redone=IN_FLIGHT)
    assert done.ending["observations"] == {"1": 9, "3": 8, "9": 3}


@pytest.mark.parametrize("trainable", ["Toy", "Plain"])
@pytest.mark.extra
def test_killed_with_capped_concurrency_and_no_checkpoint_frequency(study, trainable):
    done = study(trainable=trainable, faults=[kill_at(0, 6)], max_concurrent_trials=1).run(KILLED).resume()
    done.assert_ends_right(redone=[(0, 4), (0, 5), (0, 6)])


@pytest.mark.extra
def test_killed_while_ray_deletes_a_plain_trainables_only_other_checkpoint(study):
    done = study(trainable="Plain", every=1, num_to_keep=1, dies_deleting="checkpoint_000005").run(KILLED)
    done.resume(dies_deleting=None).assert_ends_right(redone=[])
    assert len(list(done.stage.glob("results/exp/*/checkpoint_*"))) == 9


@pytest.mark.extra
def test_a_function_with_loop_resumes_from_what_gc_has_left(study):
    done = study(trainable="with_loop", faults=[kill_at(2, 3)]).run(KILLED)
    before = len(list(done.stage.glob("results/exp/*/checkpoint_*")))
    assert done.command("gc", "--apply").returncode == 0
    assert len(list(done.stage.glob("results/exp/*/checkpoint_*"))) < before
    done.resume().assert_ends_right(at_most_redone=IN_FLIGHT)


@pytest.mark.extra
def test_under_a_stock_scheduler_a_trial_finds_checkpoints_that_ray_has_forgotten(study):
    # The pause lets Ray take one snapshot, long before the kill.
    faults = [{"q": 0, "iteration": 1, "sleep": 1}, kill_at(0, 7)]
    done = (
        study(scheduler=None, qs=[0], every=1, stop={"training_iteration": 9}, faults=faults)
        .run(KILLED)
        .resume()
    )
    done.assert_faults_fired()
    assert done.redone == [(0, 7)]
    rows = done.rows(done.trials[0])
    assert [(row["training_iteration"], row["redelivered"]) for row in rows][-4:] == [
        (6, True),
        (7, False),
        (8, False),
        (9, False),
    ]


@pytest.mark.parametrize("how", ["resume_errored", "restart_errored"])
@pytest.mark.extra
def test_fail_fast_on_a_passing_error(study, how):
    faults = [{"q": 0, "iteration": 3, "raises": True}]
    done = study(faults=faults, every=1, fail_fast=True, tuner=True, searcher="listed").run()
    assert done.trials[0]["status"] == "ERROR"
    done.resume(restore={how: True}).assert_ends_right(
        at_most_redone=IN_FLIGHT + 2 * (how == "restart_errored")
    )
    done.assert_searcher_heard_all_once()


@pytest.mark.extra
def test_a_failed_trial_can_be_restarted_under_tune_bohb_after_its_rung_closed(study):
    faults = [{"q": 0, "iteration": 3, "raises": True}]
    done = study(faults=faults, max_failures=0, searcher="bohb").run()
    done.assert_ends_right({**NINE_END_AT, 0: 2, 1: 9}, failed=[0])
    done.resume(resume="AUTO+RESTART_ERRORED").assert_ends_right({**NINE_END_AT, 1: 9})
    assert done.ending["observations"] == {"1": 9, "3": 3, "9": 2}


def test_a_damaged_journal_is_kept_and_rebuilt_from_the_logs(study):
    done = study(faults=[kill_at(0, 7)], every=1, searcher="listed").run(KILLED)
    journal = journal_of(done)
    data = journal.read_bytes()
    journal.write_bytes(data[:900] + b"#" + data[901:-300])
    done.resume().assert_ends_right(redone=[(0, 7)]).assert_searcher_heard_all_once()
    assert "(kept as journal-damaged-" in done.log
    assert len(list(journal.parents[1].glob("journal-damaged-*/*.jsonl"))) == 1


@pytest.mark.extra
def test_resumes_that_would_go_wrong_stop_with_a_message_until_they_are_repaired(study):
    done = study(faults=[kill_at(2, 3)], every=1, searcher="listed")
    assert "holds no search to resume" in done.resume(exit_code=1).log
    done.run(KILLED, resume="AUTO")
    steps, experiment = done.steps, Path(done.experiment.path)
    done.resume(1, scheduler_arguments={"reduction_factor": 2})
    assert "reduction_factor was 3.0 and is now 2.0" in done.log
    for cut in (*experiment.glob("experiment_state-*"), *experiment.glob("searcher-state-*")):
        cut.write_bytes(cut.read_bytes()[:50])
    assert "would have started a new search" in done.resume(1, scheduler_arguments={}, resume="AUTO").log
    assert done.steps == steps
    assert done.command("repair", "--apply").returncode == 0
    done.resume().assert_ends_right(at_most_redone=IN_FLIGHT).assert_searcher_heard_all_once()


@pytest.mark.extra
def test_repair_brings_back_a_missing_snapshot_and_tuner_and_sets_a_damaged_checkpoint_aside(study):
    done = study(faults=[kill_at(0, 7, damage="flip")], every=1, tuner=True).run(KILLED)
    experiment = Path(done.experiment.path)
    for lost in (*experiment.glob("experiment_state-*"), experiment / "tuner.pkl"):
        lost.unlink()
    assert done.audit()[0] == 1
    assert done.command("repair", "--apply").returncode == 0
    assert len(list(experiment.glob("*/damaged_checkpoint_*"))) == 1
    done.resume().assert_ends_right(redone=[(0, 6), (0, 7)])


@pytest.mark.extra
def test_a_damaged_searcher_memory_and_torn_logs(study):
    # The pause lets Ray's own snapshot catch up, since it is all that will be left.
    faults = [{"q": 0, "iteration": 5, "sleep": 1}, kill_at(0, 7)]
    done = study(faults=faults, every=1, searcher="listed", environment={"TUNE_GLOBAL_CHECKPOINT_S": "0.5"})
    experiment = Path(done.run(KILLED).experiment.path)
    (memory := experiment / "tune_resume/searcher.memory").write_bytes(memory.read_bytes()[:-1])
    for name in ("result.json", "progress.csv"):
        with (trial_folder(experiment, 0) / name).open("a") as log:
            log.write('{"loss": 0.')
    assert "searcher.memory does not match its hash" in done.resume(exit_code=1).log
    assert done.command("repair", "--apply").returncode == 0
    done.resume().assert_ends_right(redone=[(0, 7)]).assert_searcher_heard_all_once()


def test_sigterm_saves_the_step_in_flight_and_keeps_the_users_handler(study):
    done = study(faults=[{"q": 0, "iteration": 6, "driver": "SIGTERM", "sleep": 1}]).run(128 + signal.SIGTERM)
    assert (done.stage / "users_handler_ran").exists()
    done.resume(resume="AUTO").assert_ends_right(redone=[])


@pytest.mark.extra
def test_sigint(study):
    done = study(faults=[{"q": 2, "iteration": 3, "driver": "SIGINT", "sleep": 1}], every=1).run()
    assert done.trials[0]["iteration"] < 9
    done.resume().assert_ends_right(at_most_redone=IN_FLIGHT)


def test_a_second_driver_is_refused(study):
    done = study(faults=[{"q": 0, "iteration": 5, "after": (99, 0)}])
    first = done.start()
    while (0, 5) not in done.steps:
        assert first.is_alive()
        time.sleep(0.1)
    assert "is in use by a live driver" in done.resume(exit_code=1, intruder=True).log
    assert "is in use" in (refused := done.command("repair", "--apply")).stderr and refused.returncode
    with (done.stage / "steps").open("a") as steps:
        steps.write("99 0\n")
    done.wait(first).assert_ends_right(redone=[])


@pytest.mark.extra
def test_a_finished_search_is_extended(study):
    done = study(qs=FOURTEEN, num_samples=9, searcher="listed").run().assert_ends_right()
    done.resume(num_samples=14).assert_ends_right(FOURTEEN_END_AT, redone=[])
    done.assert_searcher_heard_all_once(FOURTEEN_END_AT)


@pytest.mark.extra
def test_a_finished_search_without_a_searcher_is_extended(study):
    done = study(qs=NINE[:2]).run().resume(num_samples=2)
    assert sorted(trial["q"] for trial in done.ending["trials"]) == [0, 0, 1, 1]
    assert {trial["status"] for trial in done.ending["trials"]} == {"TERMINATED"}
