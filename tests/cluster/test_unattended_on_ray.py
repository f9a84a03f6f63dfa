"""What a search meets while nobody watches: a frozen worker, the end of its time, a forgotten `resume`."""

import signal

import psutil
import pytest

THREE = {"qs": [0, 2, 1], "scheduler_arguments": {"max_t": 3}}
THREE_END_AT = {0: 3, 1: 1, 2: 1}


@pytest.mark.extra
def test_a_frozen_worker_is_killed_and_that_uses_up_no_retry(study):
    faults = [{"q": 0, "iteration": 5, "freeze": True}, {"q": 0, "iteration": 8, "raises": True}]
    done = study(faults=faults, every=1, max_failures=1, scheduler_arguments={"step_timeout_s": 5}).run()
    done.assert_ends_right(redone=[(0, 5), (0, 8)])
    frozen = done.rows(done.trials[0])[3]["pid"]
    assert f"its worker (process {frozen} on" in done.log and "killed by step_timeout_s" in done.log
    # Ray 2.44 sends SIGKILL to a stopped process 5 s after its resources are freed.
    _, left = psutil.wait_procs([each for each in psutil.process_iter() if each.pid == frozen], timeout=15)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in left)


@pytest.mark.soak
def test_a_worker_that_freezes_in_setup_is_killed_too(study):
    faults = [{"on": "setup", "q": 5, "freeze": True}]
    done = study(
        faults=faults, max_failures=0, scheduler_arguments={"step_timeout_s": 5}, timeout_s=400
    ).run()
    done.assert_ends_right(redone=[])
    assert "s into a setup; it is tried again" in done.log


@pytest.mark.parametrize(
    ("tuner", "stop_at"),
    [
        pytest.param(False, None, marks=pytest.mark.extra, id="tune.run"),
        pytest.param(True, 8, marks=pytest.mark.soak, id="Tuner"),
    ],
)
def test_the_end_of_the_time_budget_is_a_pause(study, tuner, stop_at):
    # The winner's fifth step, between two rungs, lasts until the budget has run out.
    faults = [{"q": 0, "iteration": 5, "until_out_of_time": True}]
    done = study(
        qs=[0], faults=faults, time_budget_s=10, tuner=tuner, stop_at=stop_at, raise_on_failed_trial=True
    )
    done.run()
    while (0, 5) not in done.steps:  # on a slow machine
        done.resume()
    paused = done.trials[0]
    assert (paused["status"], paused["iteration"]) == ("PAUSED", 5)
    assert done.events("saved")[-1]["iteration"] == 5
    while done.events("closed")[-1]["reason"] == "out_of_time":
        assert len(done.events("closed")) < 6
        done.resume()
    done.assert_ends_right({0: stop_at or 9}, redone=[])


@pytest.mark.parametrize(
    "tuner",
    [pytest.param(False, marks=pytest.mark.soak), pytest.param(True, marks=pytest.mark.extra)],
    ids=["tune.run", "Tuner"],
)
def test_a_fresh_start_moves_an_unfinished_search_aside_where_it_resumes(study, tuner):
    faults = [{"q": 0, "iteration": 7, "driver": "SIGKILL"}]
    done = study(faults=faults, every=1, tuner=tuner).run(-signal.SIGKILL)
    aside = done.plan["experiment"] + "-unfinished-1"
    assert ("To resume it, call tune.Tuner.restore" if tuner else "name='exp', resume='AUTO'") in done.log
    steps, qs = (done.stage / "steps").read_text(), done.plan["qs"]
    done.run(**THREE).assert_ends_right(THREE_END_AT)
    assert f"It has been moved to {aside}" in done.log and done.audit()[0] == 0
    (done.stage / "steps").write_text(steps)
    done.resume(experiment=aside, qs=qs, scheduler_arguments={})
    done.assert_ends_right(redone=[(0, 7)])


@pytest.mark.soak
def test_failed_trials_that_a_resume_restarts_keep_to_max_concurrent_trials(study):
    faults = [{"q": q, "iteration": 1, "raises": True} for q in THREE["qs"]]
    done = study(
        **THREE, faults=faults, scheduler="asha", max_failures=0, max_concurrent_trials=1, tuner=True
    )
    done.run(step_s=0.5).resume(restore={"restart_errored": True}).assert_faults_fired()
    order = [line.split()[0] for line in (done.stage / "steps").read_text().splitlines()[3:]]
    assert len(set(order)) == 3 and order == sorted(order, key=order.index), "two trials ran at once"
    assert len({done.rows(trial)[-1]["pid"] for trial in done.trials.values()}) == 1
