"""One seed gives one search, and a search can grow: seeded schedules through the real coordinator."""

import logging
import math
import random
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import pytest

from tests.search.simulated_tune import DriverEnded
from tests.search.simulator import HyperBandSimulation, Program
from tune_resume import CannotResume
from tune_resume.search import tune_events
from tune_resume.search.hyperband.shapes import bracket_specs, extended_spec
from tune_resume.search.hyperband.state import Settings


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level(logging.ERROR, "tune_resume")


class SeededSimulation(HyperBandSimulation):
    """`search` fixes the settings and what each configuration does; `schedule` the workers and the faults."""

    def __init__(self, search, schedule, seed=0):
        super().__init__(schedule)
        dice = random.Random(search)
        max_t, factor = dice.choice([(9, 3), (4, 2), (3, 3), (5, 2.5), (1, 3)])
        scheduler, parallelism = dice.choice(["SafeBOHB", "SafeHyperBand"]), dice.randint(1, 3)
        self.settings = Settings(
            scheduler, "time", "score", "min", max_t, factor, True, None, seed, parallelism
        )
        self.per_step, self.retry_errored = dice.choice([1, 1, 1, 3]), None
        values = [*range(dice.choice([3, 50])), math.nan]
        self.programs = [
            Program([dice.choice(values) for _ in range(40)]) for _ in range(dice.randint(8, 26))
        ]
        self.num_samples = len(self.programs)
        for program in self.programs:
            if dice.random() < 0.08:
                program.fails_at = dice.randint(1, max_t)
            elif dice.random() < 0.05 and self.per_step == 1 and max_t > 1:
                program.done_at = dice.randint(1, max_t - 1)

    def finish(self):
        self.run()
        self.driver.TakeSnapshot()
        self.calls = list(self.driver.searcher.calls)
        self.fault_rate, fault_rate = 0, self.fault_rate
        self.driver.send(tune_events.SearchEnding(is_complete=True))
        self.fault_rate = fault_rate
        return self

    @property
    def calls_up_to_last_suggestion(self):
        return self.calls[: self.calls.index(("suggest", self.num_samples - 1))]

    def check_searcher(self, heard, expected):
        """A result at a rung that its trial was not promoted to is not due, and need not be told."""
        assert not heard - expected
        assert all(budget is not None for _, _, budget in expected - heard)


def undisturbed(search, **options):
    simulation = SeededSimulation(search, schedule=0, **options)
    simulation.fault_rate, simulation.workers = 0, 1
    return simulation


def check_one_sequence(searches):
    faults = Counter()
    for search in searches:
        expected = undisturbed(search).finish().check().calls_up_to_last_suggestion
        for schedule in range(3 * search, 3 * search + 3):
            simulation = SeededSimulation(search, schedule).finish().check()
            assert simulation.calls_up_to_last_suggestion == expected, (search, schedule)
            faults += simulation.counts
    assert min(faults[kind] for kind in ("dead worker", "killed driver", "cut journal", "SIGTERM")) > 5


def test_with_a_seed_the_searcher_gets_the_same_calls_under_any_timing_and_any_kills():
    check_one_sequence(range(25))


def test_without_a_seed_they_depend_on_timing():
    runs = [SeededSimulation(search=0, schedule=schedule, seed=None).finish() for schedule in range(3)]
    assert len({tuple(run.calls_up_to_last_suggestion) for run in runs}) == 3


def steps_of(simulation):
    return [max(program.steps, default=0) for program in simulation.programs]


def check_more_samples(searches):
    for search in searches:
        at_once = undisturbed(search).finish()
        first_bracket = at_once.specs()[0].sizes[0]
        if first_bracket >= at_once.num_samples:
            continue
        for grown in (undisturbed(search), SeededSimulation(search, schedule=search)):
            grown.num_samples = first_bracket
            grown.finish().num_samples = at_once.num_samples
            grown.finish().check()  # which also finds any step that ran twice for no cause
            assert grown.calls_up_to_last_suggestion == at_once.calls_up_to_last_suggestion, search
            assert steps_of(grown) == steps_of(at_once)


def test_raising_num_samples_after_a_whole_bracket_gives_the_larger_search():
    check_more_samples(range(15))


def test_raising_num_samples_inside_a_bracket_is_repeatable_too():
    for search in range(8):
        runs = [undisturbed(search), SeededSimulation(search, schedule=search)]
        for run in runs:
            run._damage_journal = lambda: None  # only the journal says where a bracket was closed
            run.num_samples = 2
            run.finish().num_samples = len(run.programs)
            run.finish()
        assert runs[0].calls_up_to_last_suggestion == runs[1].calls_up_to_last_suggestion, search
        assert steps_of(runs[0]) == steps_of(runs[1]) and min(map(len, (runs[0].calls, runs[1].calls))) > 8


class ExtendedSimulation(SeededSimulation):
    def raise_max_t(self, max_t):
        self.first, self.settings = self.settings, replace(self.settings, max_t=max_t)
        return self

    def specs(self):
        first = self.first
        specs = bracket_specs(first.max_t, first.reduction_factor, first.scheduler == "SafeBOHB")
        return [extended_spec(spec, self.settings.max_t, first.reduction_factor) for spec in specs]

    def check_searcher(self, heard, expected):
        assert max(heard.values()) == 1


def check_higher_max_t(searches):
    went_on = 0
    for search in searches:
        simulation = ExtendedSimulation(search, schedule=search, seed=search % 2 or None)
        if search % 3:
            before = steps_of(simulation.finish())
        else:  # it is raised while the search is unfinished
            simulation.driver = simulation.new_driver()
            with suppress(DriverEnded):
                simulation.driver.start()
                for _ in range(40):
                    simulation.driver.step()
            simulation.counts["killed driver"] += 1
            if simulation.storage.searcher is None:
                continue
            before = steps_of(simulation)
        max_t = simulation.settings.max_t
        simulation.raise_max_t(random.Random(search).choice([max_t + 1, 3 * max_t, 4 * max_t]))
        simulation.counts["killed driver"] = min(simulation.counts["killed driver"], 1)
        try:
            simulation.finish().check()
        except (AssertionError, CannotResume) as error:
            raise AssertionError(f"search {search}: {error}") from error
        went_on += max(steps_of(simulation)) > max(before)
    assert went_on > len(searches) / 2


def test_raising_max_t_trains_the_finalists_on():
    check_higher_max_t([*range(40), 139, 607])  # in those two, a finalist's promotions are rebuilt late


@pytest.mark.soak
@pytest.mark.parametrize("check", [check_one_sequence, check_more_samples, check_higher_max_t])
def test_many_more_searches(check):
    check(range(100, 700))


def test_the_added_rungs_take_all_finalists_and_then_halve():
    [_, spec, _] = bracket_specs(9, 3, widest_first=True)
    assert str(extended_spec(spec, 81, 3)) == "5 at 3 -> 2 at 9 -> 2 at 27 -> 1 at 81"
    assert str(extended_spec(spec, 10, 3)) == "5 at 3 -> 2 at 9 -> 2 at 10"


@pytest.mark.parametrize(
    ("min_t", "times"), [(9, (9, 27, 81)), (10, (27, 81)), (81, (81,)), (1, (1, 3, 9, 27, 81))]
)
def test_no_rung_is_below_min_t(min_t, times):
    specs = bracket_specs(81, 3, widest_first=True, min_t=min_t)
    assert specs[0].times == times and len(specs) == len(times)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_t": 3}, "any whole number above 9"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"min_t": 3}, "min_t was None and is now 3"),
        ({"parallelism": 7}, "parallelism was 2 and is now 7"),
        ({"sampler": "OptunaSearch"}, "sampler was .* and is now 'OptunaSearch'"),
        ({"searcher_space": "x up to 2"}, "x up to 1.* and is now .*x up to 2"),
    ],
)
def test_a_change_that_cannot_work_is_refused_and_changes_nothing(change, message):
    simulation = undisturbed(0)
    simulation.settings = replace(
        simulation.settings, max_t=9, parallelism=2, sampler="TuneBOHB", searcher_space="x up to 1"
    )
    journal = list(simulation.finish().storage.journal.records)
    simulation.settings = replace(simulation.settings, **change)
    with pytest.raises(CannotResume, match=message):
        simulation.run()
    assert simulation.storage.journal.records == journal


def test_an_omitted_parallelism_is_that_of_the_first_driver():
    simulation = undisturbed(0)
    simulation.settings, simulation.workers = replace(simulation.settings, parallelism=None), 3
    simulation.max_concurrent = simulation.options.max_concurrent
    simulation.finish().workers = 5
    assert simulation.finish().driver.coordinator.state.settings.parallelism == 3
