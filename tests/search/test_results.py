"""What a search hands back, in single scenarios on the simulated cluster."""

from dataclasses import replace

from tests.search.test_policies import NINE, NINE_END_AT, Scenario
from tune_resume.search.history import LoggedHistory
from tune_resume.search.restarts import TrialProgress
from tune_resume.search.saved_state import Exploit, SavedScheduler
from tune_resume.search.tune_events import LogsRead, TrialLog


def test_a_dropped_trial_whose_worker_dies_in_its_last_save_runs_again_for_that_checkpoint():
    scenario = Scenario()
    scenario.worker_deaths = {(8, 1), (2, 3)}
    assert scenario.run().end_at == NINE_END_AT and not scenario.worker_deaths
    assert (scenario.by_q[8].steps, scenario.by_q[2].steps) == ([1, 1], [1, 2, 3, 2, 3])
    newest = [max(saved.items())[1] for saved in scenario.storage.checkpoints.values()]
    assert newest == [NINE_END_AT[q] for q in NINE]


class KilledAfterTheTimersSave(Scenario):
    """On an object store, the winner reports its metric at 4 and not at 5 to 9. Its timer saves at 6."""

    def __init__(self):
        super().__init__()
        self.options = replace(self.options, storage_can_append=False)
        self.kills_driver = lambda command: self.by_q[0].steps[-1:] == [7]

    def result_of(self, number, iteration):
        result = super().result_of(number, iteration)
        if iteration > 4:
            del result["score"]
        return {**result, "save_follows": iteration == 6}

    def step_raises(self, number, iteration):
        if iteration == 7:
            [trial_id] = self.driver.workers
            self.storage.checkpoints[trial_id][self.next_checkpoint_name()] = 6
        return super().step_raises(number, iteration)


def test_on_an_object_store_a_timers_save_leaves_no_result_behind():
    done = KilledAfterTheTimersSave().run()
    winners_log = max(done.storage.logs.values(), key=len)
    assert [row["training_iteration"] for row in winners_log] == list(range(1, 10))
    assert done.counts["killed driver"] == 1 and done.by_q[0].steps == [1, 2, 3, 4, 5, 6, 7, 7, 8, 9]
    assert [r["score"] for r in done.storage.journal.records if r["kind"] == "result"][-1] == 0


def logged(history, iterations):
    kept = []
    for iteration in iterations:
        history.observe("a", {"training_iteration": iteration})
        if history.should_log:
            kept.append(iteration)
    return kept


def resumed_after_an_exploit_at_2(iterations, highest):
    log = TrialLog([{"training_iteration": iteration} for iteration in iterations], {}, {}, {}, [])
    saved = SavedScheduler({"a": TrialProgress(highest)}, {}, {"a": Exploit(2, "b/checkpoint_000000", 0)})
    history = LoggedHistory()
    history.remember_logs(LogsRead({"a": log}, saved))
    return history


def test_steps_from_another_trials_checkpoint_are_no_repeats():
    history = LoggedHistory()
    assert logged(history, [1, 2, 3, 2, 3, 4]) == [1, 2, 3, 4]
    history.on_exploit("a", 2)
    assert logged(history, [3, 3, 4]) == [3, 4]
    assert logged(resumed_after_an_exploit_at_2([1, 2, 3, 4], highest=2), [3, 4]) == [3, 4]
    assert logged(resumed_after_an_exploit_at_2([1, 2, 3, 4, 3], highest=3), [3, 4]) == [4]
