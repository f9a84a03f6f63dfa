"""Dead workers, damaged checkpoints and odd trials under one driver."""

import math
from pathlib import Path

import pytest

from tests.cluster.study import FOURTEEN, FOURTEEN_END_AT, NINE, NINE_END_AT


def test_an_undisturbed_study_redoes_nothing_and_audits_clean(study):
    done = study(searcher="listed", max_failures=0, tuner=True).run().assert_ends_right(redone=[])
    done.assert_searcher_heard_all_once()
    assert done.log.count("9 at 1 -> 3 at 3 -> 1 at 9") == 1
    assert f"To resume it, call tune.Tuner.restore('{done.experiment}', trainable).fit()" in done.log
    code, findings = done.audit()
    assert code == 0 and {severity for _, severity in findings} <= {"info"}


def test_a_worker_that_is_slow_to_start_is_not_discarded(study):
    # Trial 1's process stays in `setup` until the other worker has taken five more trials.
    done = study(searcher="listed", faults=[{"on": "setup", "q": 1, "after": (5, 1)}]).run()
    done.assert_ends_right(redone=[])
    assert done.rows(done.trials[1])[0]["pid"] != done.rows(done.trials[0])[0]["pid"]


def test_without_actor_reuse(study):
    done = study(reuse_actors=False, qs=[0, 2, 1], scheduler_arguments={"max_t": 3}).run()
    done.assert_ends_right({0: 3, 1: 1, 2: 1}, redone=[])


def test_a_journal_write_that_fails_where_ray_swallows_errors_ends_the_driver(study):
    done = study(fails_to_journal="saved").run(exit_code=1)
    assert "a planted full disk" in done.log and not done.events("saved")
    done.resume(fails_to_journal=None).assert_ends_right(at_most_redone=2)


def test_a_killed_worker_goes_back_to_its_last_rung_on_a_ray_that_lacks_every_optional_name(study):
    faults = [{"q": 0, "iteration": 6, "die": True}]
    done = study(faults=faults, searcher="listed", lacks_optional_names=True, max_failures=0).run()
    assert done.log.count("lacks TuneController._actor_cache") == 1
    done.assert_ends_right(redone=[(0, 4), (0, 5), (0, 6)]).assert_searcher_heard_all_once()
    assert f"{done.trials[0]['id']} recovered: its worker died" in done.log
    assert done.audit()[0] == 0


def test_workers_killed_in_two_open_brackets_redo_one_step_each(study):
    faults = [
        {"q": 0, "iteration": 2, "after": (10, 2), "die": True},
        {"q": 10, "iteration": 2, "after": (0, 2), "die": True},
    ]
    done = study(qs=FOURTEEN, every=1, faults=faults, searcher="bohb", num_samples=14).run()
    done.assert_ends_right(FOURTEEN_END_AT, redone=[(0, 2), (10, 2)])
    assert done.ending["observations"] == {"1": 9, "3": 8, "9": 3}
    assert done.ending["model_pick"]


def test_every_kind_of_damage_to_a_running_trial_costs_one_checkpoint(study):
    kinds = {2: "delete", 4: "cut", 6: "flip", 8: "rival"}
    faults = [{"q": 0, "iteration": after + 1, "damage": how, "die": True} for after, how in kinds.items()]
    done = study(every=1, faults=faults).run()
    done.assert_ends_right(redone=[(0, iteration) for iteration in range(2, 10)])
    assert len(list(done.stage.glob("results/exp/*/damaged_checkpoint_*"))) == 3
    for found in ("is missing", "bytes; its manifest says", "has hash", "was saved by trial"):
        assert found in done.log


def test_every_kind_of_damage_to_a_paused_trial_costs_one_checkpoint(study):
    kinds = {0: "delete", 1: "cut", 2: "flip"}
    faults = [{"q": 8, "iteration": 1, "damage": how, "victim": victim} for victim, how in kinds.items()]
    faults.append({"q": 14, "iteration": 1, "damage": "rival", "victim": 10})
    done = study(qs=FOURTEEN, faults=faults, searcher="listed", limiter=1).run()
    done.assert_ends_right(FOURTEEN_END_AT, redone=[(0, 1), (1, 1), (2, 1), (10, 1), (10, 2), (10, 3)])
    done.assert_searcher_heard_all_once(FOURTEEN_END_AT)


def test_a_worker_that_dies_while_saving_restoring_or_being_reused(study):
    faults = [
        {"on": "save", "q": 1, "iteration": 1, "die": True},
        {"on": "restore", "q": 0, "iteration": 1, "die": True},
        {"on": "setup", "q": 5, "die": True},
        {"on": "setup", "q": 4, "raises": True},
    ]
    done = study(trainable="ToyWithFiles", faults=faults, max_concurrent_trials=1).run()
    done.assert_ends_right(redone=[(1, 1)])


def test_a_failed_save_says_so_and_leaves_the_earlier_ones(study):
    faults = [{"on": "save", "q": 0, "iteration": 5, "raises": True}]
    done = study(trainable="ToyWithFiles", faults=faults, every=1).run().assert_ends_right(redone=[(0, 5)])
    assert "(iteration 5) was not saved. RuntimeError: a planted error" in done.log


def test_nan_and_a_trial_that_always_raises_rank_last(study):
    results = [{"q": 0, "set": {"loss": math.nan}}, {"q": 2, "set": {"loss": -math.inf}}]
    faults = [{"q": 1, "raises": True, "always": True}]
    done = study(results=results, faults=faults, max_failures=1, searcher="bohb").run()
    done.assert_ends_right({0: 1, 1: 0, 2: 1, 3: 9, 4: 3, 5: 3, 6: 1, 7: 1, 8: 1}, failed=[1])
    assert f"{done.trials[1]['id']} failed: RuntimeError: a planted error" in done.log
    assert done.ending["observations"] == {"1": 8, "3": 3, "9": 1}


def test_a_plain_trainable_that_skipped_its_checkpoint_is_sent_back_to_it(study):
    faults = [
        {"q": 0, "iteration": 8, "die": True},
        {"on": "restore", "q": 0, "iteration": 7, "raises": True},
    ]
    done = (
        study(trainable="Forgetful", faults=faults, every=1).run().assert_ends_right(redone=[(0, 1), (0, 8)])
    )
    assert "it is restored again from checkpoint_000006" in done.log


@pytest.mark.extra
def test_a_refused_reset_does_not_hold_up_the_bracket(study):
    done = study(trainable="WithoutReset", max_concurrent_trials=1).run()
    done.assert_ends_right({**NINE_END_AT, 8: 0}, failed=[8])


def test_on_restart_raise(study):
    done = study(trainable="never_restores", scheduler_arguments={"on_restart": "raise"}).run(exit_code=1)
    assert "TrialRestarted: Trial" in done.log and "went back to iteration 1 after reaching 1" in done.log


@pytest.mark.extra
def test_a_trial_that_keeps_restarting_is_quarantined_though_retries_are_unlimited(study):
    faults = [{"q": 0, "iteration": 2, "raises": True, "always": True}]
    done = study(faults=faults, max_failures=-1).run().assert_ends_right({**NINE_END_AT, 0: 1, 1: 9})
    assert "restarted 5 times without progress" in done.log
    assert "trial-quarantined" in {code for code, _ in done.audit()[1]}


@pytest.mark.extra
def test_a_searcher_that_runs_dry_closes_the_bracket(study):
    done = study(searcher="listed", qs=[1, 0, 2, 3], num_samples=9).run()
    done.assert_ends_right({0: 9, 1: 3, 2: 3, 3: 1}, redone=[])
    assert "the bracket continues with fewer trials" in done.log


def test_the_users_time_attribute_can_jump_two_rungs_or_be_absent(study):
    results = [{"q": 0, "iteration": 2, "drop": "epoch"}, {"q": 5, "iteration": 1, "drop": "loss"}]
    arguments = {"time_attr": "epoch"}
    done = study(epochs_a_step=3, results=results, scheduler_arguments=arguments, searcher="bohb").run()
    done.assert_ends_right({**dict.fromkeys(NINE, 1), 0: 3}, redone=[])
    assert done.ending["observations"] == {"1": 9, "3": 9, "9": 1}
    assert "without reporting 'loss', so it ranks last" in done.log


@pytest.mark.extra
def test_a_misspelt_metric_still_stops_the_search(study):
    assert "did not include the specified metric" in study(metric="los").run(exit_code=1).log


def test_stop_and_done_end_a_trial_early_and_a_death_in_that_last_save_loses_nothing(study):
    results = [{"q": 0, "iteration": 2, "set": {"done": True}}]
    faults = [{"on": "save", "q": q, "iteration": last, "die": True} for q, last in ((0, 2), (1, 7))]
    done = study(results=results, stop={"training_iteration": 7}, searcher="listed", tuner=True)
    done.run(trainable="ToyWithFiles", faults=faults)
    done.assert_ends_right({**NINE_END_AT, 0: 2, 1: 7}, redone=[(0, 2), (1, 4), (1, 5), (1, 6), (1, 7)])
    done.assert_searcher_heard_all_once({**NINE_END_AT, 0: 2, 1: 7})
    assert [Path(done.trials[q]["checkpoint"], "note").read_text() for q in (0, 1)] == ["2", "7"]


@pytest.mark.extra
def test_a_finalist_that_trains_past_max_t_ends_at_stop_though_it_dies_in_its_last_save(study):
    faults = [{"on": "save", "q": 0, "iteration": 11, "die": True}]
    done = study(trainable="ToyWithFiles", faults=faults, scheduler_arguments={"stop_last_trials": False})
    done.run(stop={"training_iteration": 11}).assert_ends_right({**NINE_END_AT, 0: 11})


@pytest.mark.parametrize("trainable", ["Toy", pytest.param("Plain", marks=pytest.mark.extra)])
def test_with_only_the_score_stored_beside_checkpoints(study, trainable):
    environment = {"TUNE_ONLY_STORE_CHECKPOINT_SCORE_ATTRIBUTE": "1"}
    done = study(trainable=trainable, environment=environment, searcher="bohb", max_concurrent_trials=1).run()
    done.assert_ends_right(redone=[])


def test_a_function_with_loop_redoes_nothing_at_a_pause_and_survives_damage(study):
    faults = [
        {"q": 0, "iteration": 6, "damage": "flip", "die": True},
        {"q": 8, "iteration": 1, "damage": "delete", "victim": 1},
    ]
    done = study(trainable="with_loop", faults=faults, max_concurrent_trials=1).run()
    done.assert_ends_right(redone=[(0, 5), (0, 6), (1, 1)])


@pytest.mark.extra
def test_a_loop_that_breaks_still_reports_and_one_that_raises_after_its_last_report_is_heard(study):
    faults = [{"on": "reported", "q": 0, "iteration": 9, "raises": True}]
    done = study(trainable="breaks_at_3", max_concurrent_trials=1, faults=faults).run()
    done.assert_ends_right(redone=[(0, 9)])
    assert "RuntimeError: a planted error; it is tried again" in done.log
