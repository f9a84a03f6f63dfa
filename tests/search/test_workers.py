"""Dead and frozen workers, on the simulated cluster. One turn of its loop takes 0.1 s."""

from dataclasses import replace

import pytest

from tests.search.simulator import WrappedSimulation
from tests.search.test_policies import NINE_END_AT, Scenario
from tune_resume.search import commands, tune_events
from tune_resume.search.trials import Status


class Dying(Scenario):
    """The winner's worker dies this often after its checkpoint at 3, each time before its next result."""

    def __init__(self, deaths):
        super().__init__()
        self.deaths = deaths

    def worker_dies(self, number):
        winner = next(iter(self.driver.trials.values()))
        dies = number == 0 and self.deaths > 0 and (winner.checkpoint or ("", 0))[1] == 3
        self.deaths -= dies
        return dies


def test_four_deaths_without_progress_are_not_counted_and_the_fifth_is(caplog):
    assert Dying(4).run().end_at == NINE_END_AT
    assert caplog.text.count("a planted fault; it is tried again") == 4
    lost = Dying(5).run()
    assert lost.end_at[0] == 3 and lost.outcomes[0] == "failed"
    assert "failed: a planted fault, 5 times in a row without progress" in caplog.text


def test_a_trial_that_makes_progress_survives_any_number_of_deaths(caplog):
    scenario = Scenario()
    scenario.checkpoint_frequency = 1
    scenario.worker_dies = lambda number: number == 0 and next(every_third) == 2
    every_third = (turn % 3 for turn in range(1000))
    assert scenario.run().end_at == NINE_END_AT
    assert caplog.text.count("it is tried again") > 5


def running(scenario, steps):
    """A driver, and the winner's id, once the winner has taken this many steps and is in the next."""
    scenario.driver = driver = scenario.new_driver()
    driver.start()
    while len(scenario.by_q[0].steps) < steps:
        driver.step()
    return driver, next(iter(driver.trials))


@pytest.mark.parametrize(
    ("worker_died", "fails_fast", "is_uncounted"),
    [(True, False, True), (False, False, None), (True, True, None)],
)
def test_an_exception_counts_and_so_does_a_death_under_fail_fast(worker_died, fails_fast, is_uncounted):
    driver, winner = running(Scenario(), 5)
    assert driver.send(tune_events.TrialFailed(winner, "", worker_died, fails_fast)) is is_uncounted


def wait(driver, seconds, in_setup=()):
    """Returns the workers that are to be killed meanwhile."""
    killed = []
    for _ in range(seconds):
        driver.now += 1
        emitted = driver.coordinator.handle(tune_events.Tick(driver.now, False, in_setup=in_setup))
        killed += [command.trial_id for command in emitted if isinstance(command, commands.KillWorker)]
    return killed


@pytest.mark.parametrize(("step_s", "overdue_s"), [(0.1, 30), (20, 200)])
def test_a_frozen_worker_is_named_once_when_it_is_far_overdue(step_s, overdue_s, caplog):
    scenario = Scenario()
    result_of, details = scenario.result_of, {"time_this_iter_s": step_s, "pid": 77, "hostname": "node-3"}
    scenario.result_of = lambda *which: result_of(*which) | details
    driver, winner = running(scenario, 5)
    assert wait(driver, overdue_s - 1) == [] and "frozen" not in caplog.text
    assert wait(driver, 2) == [] and "frozen" in caplog.text
    assert wait(driver, 1000) == []
    [warning] = [message for message in caplog.messages if "frozen" in message]
    assert warning.startswith(f"Trial {winner} is ") and "(process 77 on node-3)" in warning


def test_a_long_first_step_is_not_taken_for_a_frozen_worker(caplog):
    scenario = Scenario()
    driver = scenario.new_driver()
    driver.start()
    while not driver.workers:
        driver.step()
    wait(driver, 1700)
    assert "frozen" not in caplog.text
    wait(driver, 200)
    assert "frozen" in caplog.text


def with_timeout(seconds):
    scenario = Scenario()
    scenario.options = replace(scenario.options, step_timeout_s=seconds)
    return scenario


def test_step_timeout_s_sends_a_frozen_trial_back_to_its_checkpoint(caplog):
    driver, winner = running(scenario := with_timeout(5), 5)
    driver.workers[winner].is_frozen = True
    for _ in range(200):
        driver.step()
    assert scenario.end_at == NINE_END_AT and scenario.by_q[0].steps == [1, 2, 3, 4, 5, *range(4, 10)]
    assert caplog.text.count("was killed by step_timeout_s, 5 s into a step; it is tried again") == 1


def test_time_that_the_driver_itself_stood_still_kills_no_worker():
    driver, winner = running(with_timeout(5), 5)
    driver.now += 300
    assert wait(driver, 2) == []
    assert wait(driver, 4) == [winner]


def test_a_setup_is_killed_only_once_it_is_also_far_overdue(caplog):
    driver, starting = running(with_timeout(5), 5)
    driver.fail(driver.trials[starting], worker_died=True)
    assert wait(driver, 29, [starting]) == []
    assert wait(driver, 3, [starting]) == [starting]

    driver.set_status(driver.trials[starting], Status.RUNNING)  # as Ray does before it reports the death
    driver.send(tune_events.TrialFailed(starting, "its worker died", worker_died=True))
    driver.send(tune_events.TrialRetried(starting))
    assert "killed by step_timeout_s, 31 s into a setup; it is tried again" in caplog.text


@pytest.mark.parametrize("cap", [1, 2])
def test_the_cap_holds_for_the_trials_that_a_resume_runs_again(cap):
    resumed_with_more_than_the_cap = 0
    for seed in range(40):
        simulation = WrappedSimulation(seed)
        simulation.workers, new_driver = 5, simulation.new_driver

        def capped_from_the_first_resume(simulation=simulation, new_driver=new_driver):
            nonlocal resumed_with_more_than_the_cap
            if simulation.storage.snapshot is None:
                return new_driver()
            resumed_with_more_than_the_cap += len(simulation.driver.coordinator.state.unfinished) > cap
            simulation.options = replace(simulation.options, max_concurrent=cap)
            driver = new_driver()
            start_worker = driver.start_worker

            def start_checked(trial):
                start_worker(trial)
                assert len(driver.workers) <= cap

            driver.start_worker = start_checked
            return driver

        simulation.new_driver = capped_from_the_first_resume
        simulation.run().check()
    assert resumed_with_more_than_the_cap > 5
