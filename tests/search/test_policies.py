"""Single scenarios, each run through the real coordinator on the simulated cluster."""

import math
from dataclasses import replace

import pytest

from tests.search.simulated_tune import DriverEnded
from tests.search.simulator import HyperBandSimulation, Program
from tune_resume import CannotResume, TrialRestarted
from tune_resume.search import commands, tune_events
from tune_resume.search.hyperband.state import Settings
from tune_resume.search.journal import JournalContents

# In this order no decision is certain before the last trial of a rung has reported, so winners pause too.
NINE = [0, 1, 2, 8, 7, 6, 5, 4, 3]
NINE_END_AT = {0: 9, 1: 3, 2: 3, **dict.fromkeys(range(3, 9), 1)}


class Scenario(HyperBandSimulation):
    """Trial `q` always scores `q`. It runs on one worker, and has only the faults that a test plants."""

    def __init__(self, qs=NINE, scheduler="SafeBOHB", max_t=9, on_restart="restore"):
        super().__init__(seed=0)
        self.settings = Settings(scheduler, "time", "score", "min", max_t, 3, True)
        self.options = replace(self.options, on_restart=on_restart, storage_can_append=True)
        self.by_q = {q: Program([q] * 2000) for q in qs}
        self.programs, self.num_samples = list(self.by_q.values()), len(qs)
        self.per_step = self.workers = self.max_pending = self.max_concurrent = 1
        self.fault_rate = self.checkpoint_frequency = self.snapshot_rate = 0
        self.retry_errored, self.worker_deaths, self.dropped_keys = None, set(), {}
        self.kills_driver = lambda command: False

    def worker_dies(self, number):
        program = self.programs[number]
        fault = program.scores[0], len(program.steps)  # q, and how many steps it has taken
        dies = fault in self.worker_deaths
        self.worker_deaths.discard(fault)
        return dies

    def result_of(self, number, iteration):
        result = super().result_of(number, iteration)
        result.pop(self.dropped_keys.get(self.programs[number].scores[0]), None)
        return result

    def before(self, command):
        if self.kills_driver(command):
            self.kills_driver = lambda command: False
            self.counts["killed driver"] += 1
            raise DriverEnded

    @property
    def end_at(self):
        return {q: program.steps[-1] for q, program in self.by_q.items()}

    @property
    def outcomes(self):
        return [record.outcome for record in self.driver.coordinator.state.trials.values()]


def test_a_bracket_that_is_not_full_with_max_t_10():
    done = Scenario([*NINE, 11, 10, 12], max_t=10).run().check()
    assert done.end_at == {**NINE_END_AT, 0: 10, 10: 10, 11: 10, 12: 3}


def test_hyperband_fills_its_brackets_in_the_other_order():
    scenario = Scenario(range(8), "SafeHyperBand")
    scenario.worker_deaths = {(3, 2)}
    assert scenario.run().end_at == {0: 9, 1: 9, 2: 9, 3: 9, 4: 9, 5: 3, 6: 3, 7: 3}
    assert scenario.by_q[3].steps == [1, 2, *range(1, 10)]


def test_nan_an_infinity_and_a_missing_metric_rank_last(caplog):
    scenario = Scenario()
    scenario.by_q[0].scores[0], scenario.by_q[1].scores[0] = math.nan, -math.inf
    scenario.dropped_keys = {2: "score"}
    assert scenario.run().end_at == {**dict.fromkeys(NINE, 1), 3: 9, 4: 3, 5: 3}
    assert caplog.text.count("so it ranks last") == 3 and "without reporting 'score'" in caplog.text


def test_on_restart_quarantine(caplog):
    scenario = Scenario(on_restart="quarantine")
    scenario.worker_deaths = {(0, 2)}
    assert scenario.run().end_at == {**NINE_END_AT, 0: 2, 1: 9}
    assert scenario.outcomes[0] == "quarantined"
    assert "was quarantined: it went back to iteration 2 after reaching 2" in caplog.text


def test_a_trial_that_never_restores_is_replayed(caplog):
    scenario = Scenario()
    for program in scenario.programs:
        program.restores = False
    assert scenario.run().check().end_at == NINE_END_AT
    assert scenario.by_q[1].steps == [1, 1, 2, 3] and "It is replayed" in caplog.text


def test_on_restart_raise():
    scenario = Scenario(on_restart="raise")
    scenario.by_q[0].restores = False
    with pytest.raises(TrialRestarted, match="went back to iteration 1 after reaching 1"):
        scenario.run()


def test_a_trial_that_never_reports_the_time_attribute_is_quarantined(caplog):
    scenario = Scenario()
    scenario.dropped_keys = {0: "time"}
    assert scenario.run().end_at == {**NINE_END_AT, 0: 1000, 1: 9, 3: 3}
    assert "1000 results in a row had no number for time_attr='time'" in caplog.text


def test_a_searcher_that_suggests_no_more_does_not_hold_up_the_bracket(caplog):
    scenario = Scenario([1, 0, 2, 3])
    scenario.num_samples = 9
    driver = scenario.new_driver()
    driver.start()
    for _ in range(200):
        driver.step()
    assert scenario.end_at == {0: 9, 1: 3, 2: 3, 3: 1} and not driver.coordinator.state.unfinished
    assert caplog.text.count("the bracket continues with fewer trials") == 1


def test_a_trial_that_met_a_stopping_condition_takes_no_promotion_though_the_journal_missed_its_end():
    scenario = Scenario()
    scenario.by_q[0].done_at = 1
    scenario.kills_driver = lambda c: isinstance(c, commands.WriteJournal) and c.events[0].kind == "ended"
    assert scenario.run().check().end_at == {**NINE_END_AT, 0: 1, 1: 9, 3: 3}
    assert scenario.counts["killed driver"] == 1


def test_a_result_that_passes_two_rungs_keeps_its_score_if_the_journal_is_cut_between_them():
    scenario = Scenario()
    scenario.per_step = 3
    scenario.kills_driver = lambda command: (
        scenario.storage.journal.records[-1:]
        and (scenario.storage.journal.records[-1].get("rung") == 1 and scenario.storage.journal.records.pop())
    )
    assert scenario.run().end_at == {**dict.fromkeys(NINE, 1), 0: 3}
    assert scenario.counts["killed driver"] == 1


def test_on_an_object_store_the_results_before_a_checkpoint_survive_a_kill_right_after_the_save():
    scenario = Scenario([0, 1], "SafeHyperBand")
    scenario.options = replace(scenario.options, storage_can_append=False)
    scenario.kills_driver = lambda command: any(scenario.storage.checkpoints.values())
    driver = scenario.new_driver()
    with pytest.raises(DriverEnded):
        driver.start()
        while True:
            if len(scenario.by_q[0].steps) == 3:  # so that it saves between rungs
                driver.send(tune_events.Preempted())
            driver.step()
    assert scenario.run().check().by_q[0].steps == list(range(1, 10))


def killed_when_the_winner_reaches(steps, time_attr="time"):
    scenario = Scenario()
    scenario.settings = replace(scenario.settings, time_attr=time_attr)
    scenario.kills_driver = lambda command: len(scenario.by_q[0].steps) == steps
    driver = scenario.new_driver()
    with pytest.raises(DriverEnded):
        driver.start()
        while True:
            driver.step()
    return scenario


def test_a_lost_journal_is_rebuilt_with_the_same_endings(caplog):
    scenario = killed_when_the_winner_reaches(7)
    scenario.storage.journal = JournalContents()
    assert scenario.run().check().outcomes == ["finished", *["stopped"] * 8]
    assert "The search has no journal. It is rebuilt" in caplog.text


def test_a_lost_journal_is_not_rebuilt_from_a_log_that_lacks_a_rung():
    scenario = killed_when_the_winner_reaches(7, time_attr="training_iteration")
    scenario.storage.journal = JournalContents()
    del max(scenario.storage.logs.values(), key=len)[0]
    with pytest.raises(CannotResume, match="it cannot be rebuilt from result.json: trial 0-"):
        scenario.run()


def test_a_resume_with_other_settings_is_refused_before_any_command():
    scenario = killed_when_the_winner_reaches(7)
    scenario.settings = replace(scenario.settings, reduction_factor=2)
    scenario.kills_driver = lambda command: pytest.fail(f"{command} was carried out")
    with pytest.raises(CannotResume, match="reduction_factor was 3(.0)? and is now 2"):
        scenario.run()


def test_the_driver_can_be_killed_before_any_command():
    total = 0
    while True:
        scenario, seen = Scenario([0, 2, 1], max_t=3), []
        scenario.kills_driver = lambda command, seen=seen, at=total: seen.append(command) or len(seen) > at
        assert scenario.run().check().end_at == {0: 3, 1: 1, 2: 1}
        if not scenario.counts["killed driver"]:
            break
        total += 1
    assert total > 100
