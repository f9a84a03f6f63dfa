import pytest

from tests.search.simulator import Simulation


def check(seeds):
    deaths = faults = 0
    for seed in seeds:
        try:
            done = Simulation(seed).run().check()
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error
        deaths, faults = deaths + done.driver_deaths, faults + sum(trial.faults for trial in done.trials)
    assert min(deaths, faults) > len(seeds) / 4


def test_every_schedule_promotes_as_plain_halving_does():
    check(range(500))


@pytest.mark.soak
@pytest.mark.parametrize("start", range(0, 100_000, 20_000))
def test_many_more_schedules(start):
    check(range(start, start + 20_000))
