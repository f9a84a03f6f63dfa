"""`SafeScheduler` around Ray's own schedulers."""

import signal
from itertools import pairwise

import pytest

KILLED = -signal.SIGKILL


@pytest.mark.parametrize(
    ("scheduler", "end_at"),
    [
        ("asha", {0: 9, 1: 1, 2: 1, 3: 1}),
        pytest.param("median", {0: 9, 1: 9, 2: 2, 3: 2}, marks=pytest.mark.extra),
    ],
)
def test_the_scheduler_remembers_the_trials_before_a_restart(study, scheduler, end_at):
    # One at a time, so that the outcome is fixed. With no memory, the trial after the kill would run to 9.
    faults = [{"q": 0, "iteration": 5, "die": True}, {"q": 2, "iteration": 1, "driver": "SIGKILL"}]
    done = study(scheduler=scheduler, qs=[0, 1, 2, 3], faults=faults, searcher="listed", limiter=1, every=3)
    done.run(KILLED, stop={"training_iteration": 9}).resume()
    done.assert_ends_right(end_at, redone=[(0, 4), (0, 5), (2, 1)])
    assert {severity for _, severity in done.audit()[1]} == {"info"}


@pytest.mark.parametrize("synch", [True, pytest.param(False, marks=pytest.mark.extra)])
def test_under_pbt_a_crash_undoes_no_exploit_and_mutations_take_effect(study, synch):
    # Trial 0 is the worse one. The driver dies in its first step after an exploit, its worker in the second.
    first = 4 if synch else 7
    faults = [
        {"q": 1, "iteration": first, "sleep": 60},
        {"q": 0, "iteration": first, "after": (1, first), "driver": "SIGKILL"},
        {"q": 0, "iteration": first + 1, "die": True},
    ]
    if not synch:  # a donor saves only once it has a rival
        faults += [{"q": 1, "iteration": 6, "after": (0, 4)}, {"q": 0, "iteration": 6, "after": (1, 7)}]
    done = study(
        scheduler="pbt", scheduler_arguments={"synch": synch}, trainable="Climber", qs=[0, 4], every=1
    )
    assert done.run(KILLED, faults=faults, stop={"training_iteration": 12}).events("lineage")
    done.resume().assert_faults_fired()
    assert not done.events("restart")
    rows = done.rows(min(done.ending["trials"], key=lambda trial: trial["id"]))[first - 1 :]
    donors_height, rate = 5 * (first - 1), rows[0]["rate"]
    assert rate in (4, 6)
    assert [-row["loss"] for row in rows[:2]] == [donors_height + rate, donors_height + 2 * rate]
    assert {trial["iteration"] for trial in done.ending["trials"]} == {12}
    for trial in done.ending["trials"]:
        rows = [row for row in done.rows(trial) if not row["redelivered"]]
        assert [row["rate"] for row in rows] == [row["config"]["rate"] for row in rows]
        for before, after in pairwise(rows):
            if after["rate"] == before["rate"] and not after["restored_from"]:
                assert after["loss"] == pytest.approx(before["loss"] - after["rate"])
        rates = [row["rate"] for row in rows]
        changes = [after for before, after in pairwise(rates) if after != before]
        assert rates[0] not in changes, "it went back to its first configuration"
    assert done.audit()[0] == 0


def test_under_pbt_a_trial_that_is_exploited_while_it_saves_trains_on(study):
    # Trial 0 is the worse one, and is still in the save of its pause when its donor reports.
    faults = [
        {"on": "save", "q": 0, "iteration": 3, "after": (1, 3), "sleep": 2},
        {"q": 1, "iteration": 3, "after": (0, 3), "sleep": 0.7},
    ]
    done = study(scheduler="pbt", scheduler_arguments={"synch": True}, trainable="ClimberWithFiles")
    done.run(qs=[0, 4], faults=faults, every=1, stop={"training_iteration": 5})
    done.assert_faults_fired()
    assert [trial["iteration"] for trial in done.ending["trials"]] == [5, 5]
    last = done.rows(done.ending["trials"][0])[-1]
    assert last["rate"] in (4, 6) and last["loss"] == -(3 * 5 + 2 * last["rate"])
    assert done.audit()[0] == 0


@pytest.mark.extra
def test_kills_in_the_last_save_neither_undo_a_stop_nor_lose_the_checkpoint(study):
    faults = [
        {"on": "save", "q": 0, "iteration": 3, "driver": "SIGKILL"},
        {"on": "save", "q": 1, "iteration": 1, "die": True},
    ]
    done = study(scheduler="asha", scheduler_arguments={"max_t": 3}, trainable="ToyWithFiles", qs=[0, 1])
    done.run(KILLED, faults=faults, tuner=True, max_concurrent_trials=1).resume()
    done.assert_ends_right({0: 3, 1: 1}, redone=[(0, 1), (0, 2), (0, 3), (1, 1)])
    assert all(trial["checkpoint"] for trial in done.ending["trials"])


def test_under_pbt_a_function_whose_donor_checkpoint_is_gone_or_damaged_goes_on_from_its_own(study):
    # Trial 1 is the worse one. Its donor's checkpoints are hit just as it is about to take them over.
    done = study(scheduler="pbt", scheduler_arguments={"synch": True}, trainable="with_loop", qs=[0, 4])
    done.run(stop={"training_iteration": 7}, hits_donor=["delete", "flip"], max_failures=0)
    assert "which it was to copy, is missing" in done.log and "the checkpoint to copy" in done.log
    assert [(t["status"], t["iteration"]) for t in done.ending["trials"]] == [("TERMINATED", 7)] * 2
