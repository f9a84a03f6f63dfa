"""The real coordinator on the simulated cluster, with a simulated check."""

import math
import random
from dataclasses import replace

import pytest

from tests.search.simulated_tune import Driver, DriverEnded
from tests.search.simulator import HyperBandSimulation, WrappedSimulation
from tests.search.test_policies import Scenario
from tune_resume.check.verdict import Verdict, not_verified
from tune_resume.search import commands, tune_events
from tune_resume.search.messages import log_summary
from tune_resume.search.trials import Status

VERIFIED = Verdict("verified", "Resume verified.")
DIFFERS = Verdict("differs", "Resume differs:\n  loss: other\nLook for state.")


class CheckingDriver(Driver):
    polls_left = None  # while the check runs

    def StartCheck(self, command):
        assert not self.workers and not self.simulation.verdicts, "it started late, or a second time"
        self.simulation.starts += 1
        self.polls_left = self.simulation.check_takes

    def PollCheck(self, command):
        active = len(self.with_status(Status.PENDING) + self.with_status(Status.RUNNING))
        assert active + 1 <= self.simulation.options.max_concurrent
        self.simulation.limits.append(command.limit_s)
        self.polls_left -= 1
        return None if self.polls_left > 0 else self.WaitForCheck(command)

    def WaitForCheck(self, command):
        return tune_events.CheckEnded(self.simulation.verdict)

    def StopCheck(self, command):
        self.polls_left = None

    def Exit(self, command):
        self.send(tune_events.SearchEnding(is_complete=False))
        raise DriverEnded


def with_check(simulation, verdict=VERIFIED, takes=5, cap=1000):
    """`takes` counts polls."""

    class Checked(type(simulation)):
        starts = 0

        @property
        def verdicts(self):
            return self.recorded("checked")

        def recorded(self, kind):
            return [record for record in self.storage.journal.records if record["kind"] == kind]

        def new_driver(self):
            plain = super().new_driver()
            return CheckingDriver(self, plain.coordinator, plain.inner)

        def run(self):
            super().run()
            self.fault_rate = 0
            self.driver.tick()
            self.driver.send(tune_events.SearchEnding(is_complete=True))
            return self

    simulation.__class__ = Checked
    simulation.options = replace(simulation.options, verify_resume=verdict is not None, max_concurrent=cap)
    simulation.max_concurrent = cap
    simulation.verdict, simulation.check_takes, simulation.limits = verdict, takes, []
    return simulation


@pytest.mark.parametrize("kind", [HyperBandSimulation, WrappedSimulation])
def test_under_random_faults_there_is_one_verdict_and_the_search_ends_as_without_it(kind):
    rerun = 0
    for seed in range(60):
        dice = random.Random(seed)
        done = with_check(kind(seed), takes=dice.choice([1, 30, 300]), cap=dice.choice([1, 2, 1000])).run()
        done.check()
        all_failed = all(
            record.outcome == "failed" for record in done.driver.coordinator.state.trials.values()
        )
        assert len(done.verdicts) == 1 or all_failed, seed
        assert not done.recorded("replay_differed")
        rerun += done.starts > 1
    assert rerun


def test_a_search_that_ends_first_waits_for_the_verdict_and_the_summary_repeats_it(caplog):
    done = with_check(Scenario(), DIFFERS, takes=math.inf).run()
    log_summary(done.driver.coordinator.state)
    assert [record["outcome"] for record in done.verdicts] == ["differs"]
    assert caplog.text.count("loss: other") == 2
    interrupted = {
        q: record.interrupted_at for q, record in enumerate(done.driver.coordinator.state.trials.values())
    }
    assert interrupted[0] == 1


def test_a_slow_first_step_of_a_real_trial_gives_the_check_more_time():
    scenario = with_check(Scenario(), takes=20)
    result_of = scenario.result_of
    scenario.result_of = lambda *arguments: {**result_of(*arguments), "time_this_iter_s": 600}
    assert list(dict.fromkeys(scenario.run().limits)) == [180, math.inf, 180 + 6000]


@pytest.mark.parametrize("is_preempted", [False, True])
def test_an_interrupted_check_leaves_no_verdict(is_preempted, caplog):
    scenario = with_check(Scenario(), not_verified("its process died"), takes=3)
    driver = scenario.driver = scenario.new_driver()
    driver.start()
    driver.step()
    if is_preempted:
        driver.send(tune_events.Preempted())
        driver.tick()
    driver.send(tune_events.SearchEnding(is_complete=False))
    assert driver.polls_left is None and not scenario.verdicts
    assert caplog.text.count("The check runs when it is resumed") == 1


def replaying(scenario, factor):
    """Trial 0 loses its worker in its last rung, and each step that it repeats scores `factor` as much."""
    scenario.by_q[0].scores = [-1.0] * 9
    scenario.worker_deaths, result_of = {(-1.0, 6)}, scenario.result_of

    def result(number, iteration):
        found = result_of(number, iteration)
        if scenario.programs[number].steps.count(iteration) > 1:
            found["score"] *= factor
        return {**found, "seconds": random.random()}

    scenario.result_of = result
    return scenario


@pytest.mark.parametrize(
    ("verdict", "factor", "is_reported"),
    [
        (None, 1.001, True),
        (None, 1.00001, False),
        (VERIFIED, 1.001, True),
        (VERIFIED, 1 + 1e-7, False),
        (Verdict("noisy", "", 1e-7), 1.001, True),
        (Verdict("noisy", "", 1e-5), 1.001, False),
    ],
)
def test_a_replayed_step_is_judged_by_the_noise_that_a_late_check_measures(verdict, factor, is_reported):
    done = with_check(replaying(Scenario(), factor), verdict, takes=math.inf).run()
    assert done.by_q[0].steps == [1, 2, 3, 4, 5, 6, 4, 5, 6, 7, 8, 9]
    messages = [record["message"] for record in done.recorded("replay_differed")]
    assert len(messages) == is_reported
    assert all("iteration 4 ran again and gave score=-1.001, not -1.0" in message for message in messages)


def test_a_step_that_a_new_driver_repeats_is_compared_with_the_log():
    scenario = with_check(replaying(Scenario(), 2))
    scenario.worker_deaths = set()
    scenario.kills_driver = lambda command: (
        len(scenario.by_q[0].steps) == 6 and isinstance(command, commands.Decide)
    )
    assert len(scenario.run().recorded("replay_differed")) == 1 and scenario.counts["killed driver"] == 1


def test_a_replay_is_compared_under_a_wrapped_scheduler():
    found = 0
    for seed in range(20):
        simulation = with_check(WrappedSimulation(seed))
        result_of = simulation.result_of
        simulation.result_of = lambda *arguments, of=result_of: {**of(*arguments), "loss": random.random()}
        found += len(simulation.run().recorded("replay_differed"))
    assert found
