"""`time_budget_s`, on the simulated cluster. One turn of its loop takes 0.1 s."""

from dataclasses import replace

import pytest

from tests.search.simulated_tune import DriverEnded
from tests.search.simulator import HyperBandSimulation, WrappedSimulation
from tests.search.test_policies import NINE_END_AT, Scenario
from tune_resume.search.journal_events import Closed, Paused, Resumed, Started
from tune_resume.search.time_budget import seconds_used


def with_budget(simulation, seconds):
    simulation.options = replace(simulation.options, time_budget_s=seconds)
    return simulation


def pauses(simulation):
    return sum(record.get("reason") == "out_of_time" for record in simulation.storage.journal.records)


def test_a_search_that_gets_its_time_in_pieces_runs_no_step_twice():
    scenario = with_budget(Scenario(), 0.35).run().check()
    assert scenario.end_at == NINE_END_AT and pauses(scenario) > 5


@pytest.mark.parametrize("simulation", [HyperBandSimulation, WrappedSimulation])
def test_pauses_among_other_faults_change_no_ending(simulation):
    total = 0
    for seed in range(60):
        paused = with_budget(simulation(seed), 2.0)
        for program in paused.programs:
            program.restores = True  # or it would begin again after each pause
        total += pauses(paused.run().check())
    assert total > 60


def test_a_step_that_outlasts_the_grace_is_named_and_runs_again(caplog):
    scenario = with_budget(Scenario(), 60)
    driver = scenario.new_driver()
    driver.start()
    while len(scenario.by_q[0].steps) < 5:
        driver.step()
    [(winner, worker)] = driver.workers.items()
    worker.is_frozen = True
    with pytest.raises(DriverEnded):
        for _ in range(1000):
            driver.step()
    assert 70 < driver.now < 71
    assert f"{winner} among them, did not end their step and save within 10 s" in caplog.text
    assert scenario.run().end_at == NINE_END_AT
    assert scenario.by_q[0].steps == [1, 2, 3, 4, 5, *range(4, 10)]


KILLED_AFTER_30_S = [Started({}, at=1000), Paused("a", 1, at=1030)]
PREEMPTED_AFTER_20_S = [Resumed(at=5000), Closed("interrupted", at=5020)]
OUT_OF_TIME = [Resumed(at=6000), Closed("out_of_time", at=6050)]


def test_drivers_share_the_budget_until_it_runs_out():
    assert seconds_used([]) == 0
    assert seconds_used(KILLED_AFTER_30_S + PREEMPTED_AFTER_20_S) == 50
    assert seconds_used(KILLED_AFTER_30_S + OUT_OF_TIME) == 0
    assert seconds_used([*KILLED_AFTER_30_S, Closed("finished", at=1040)]) == 0
    assert seconds_used(KILLED_AFTER_30_S + OUT_OF_TIME + [Resumed(at=7000), Paused("a", 2, at=7005)]) == 5


def killed_after(used_s, budget_s):
    scenario = with_budget(Scenario(), budget_s)
    driver = scenario.new_driver()
    driver.start()
    for _ in range(5):
        driver.step()
    records = scenario.storage.journal.records
    records[0]["at"], records[1]["at"] = 0, used_s
    return scenario


def test_a_resume_after_a_kill_has_only_the_time_that_was_left():
    scenario = killed_after(99.5, budget_s=100)
    driver = scenario.new_driver()
    driver.start()
    with pytest.raises(DriverEnded):
        for _ in range(10):
            driver.step()
    assert driver.now >= 0.5 and pauses(scenario) == 1


def test_a_resume_after_a_kill_in_the_grace_has_the_whole_budget():
    scenario = killed_after(105, budget_s=100)
    assert scenario.run().end_at == NINE_END_AT and pauses(scenario) == 0
