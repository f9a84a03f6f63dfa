"""What a search hands back after crashes: its best result, its histories and its curves."""

import signal
from pathlib import Path

import numpy as np
import pytest
from ray import tune

import tune_resume
from tests.cluster.study import NINE_END_AT
from tests.cluster.trainables import undisturbed
from tests.driver.event_files import curve_in


@pytest.mark.extra
def test_a_killed_search_hands_back_what_an_unbroken_one_does(study, tmp_path):
    # Its name has brackets, its loss is an array, Ray adds no logger, and the clock goes back nine hours.
    environment = {"TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1", "TZ": "JST-9"}
    faults = [{"q": 0, "iteration": 3, "die": True}, {"q": 0, "iteration": 7, "driver": "SIGKILL"}]
    done = study(
        experiment=str(tmp_path / "mlp[64, 64]"),
        trainable="ToyWithArrayLoss",
        loggers=["CSVLoggerCallback", "TBXLoggerCallback"],
        faults=faults,
        max_concurrent_trials=1,
    )
    done.run(-signal.SIGKILL, environment=environment).resume(environment={**environment, "TZ": "UTC0"})
    done.assert_ends_right(redone=[(0, iteration) for iteration in range(2, 8)])
    assert "result.json is still written" in done.log and done.audit()[0] == 0

    analysis = tune.ExperimentAnalysis(done.plan["experiment"], default_metric="loss", default_mode="min")
    assert [trial.status for trial in analysis.trials] == ["TERMINATED"] * 9
    assert analysis.best_config["q"] == 0
    for trial in analysis.trials:
        q = trial.config["q"]
        history = list(enumerate(undisturbed(q, NINE_END_AT[q]), 1))
        table = analysis.trial_dataframes[trial.trial_id]
        assert list(table["training_iteration"]) == [iteration for iteration, _ in history]
        assert curve_in(Path(trial.path), "loss") == [(at, np.float32(loss)) for at, loss in history]
        weights = np.zeros(512)
        tune_resume.load(trial.checkpoint.path, weights=weights)
        assert q + np.tanh(weights.mean() / 9) / 4 == trial.last_result["loss"] == history[-1][1]


@pytest.mark.extra
def test_synchronous_pbt_waits_for_a_donor_that_died_in_its_save_and_outlives_a_member(study):
    # Trial 1 is the best and trial 0 the worst. Trial 2 comes last to each perturbation, and fails at 6.
    faults = [
        {"on": "save", "q": 1, "iteration": 3, "die": True},
        {"q": 1, "iteration": 2, "needs": 0, "sleep": 2},
        {"q": 2, "iteration": 3, "after": (1, 3), "sleep": 1},
        {"q": 2, "iteration": 6, "after": (0, 6)},
        {"q": 2, "iteration": 6, "after": (1, 6), "raises": True, "always": True},
    ]
    done = study(scheduler="pbt", scheduler_arguments={"synch": True}, trainable="ClimberWithFiles")
    done.run(qs=[0, 4, 2], faults=faults, max_failures=1, stop={"training_iteration": 7})
    done.assert_faults_fired()
    trials = sorted(done.ending["trials"], key=lambda trial: trial["id"])
    assert [(t["status"], t["iteration"]) for t in trials] == [("TERMINATED", 7)] * 2 + [("ERROR", 5)]
    assert [event["iteration"] for event in done.events("lineage")] == [3, 6]
    worst, best = done.rows(trials[0]), done.rows(trials[1])
    assert -worst[3]["loss"] == 3 * 5 + worst[3]["rate"]
    height_at_6 = max(-worst[5]["loss"], -best[5]["loss"])
    for rows in (worst, best):
        assert [row["training_iteration"] for row in rows] == list(range(1, 8))
        assert -rows[6]["loss"] == pytest.approx(height_at_6 + rows[6]["rate"])


@pytest.mark.soak
def test_a_save_that_hangs_does_not_hang_synchronous_pbt(study):
    faults = [{"on": "save", "q": 1, "iteration": 3, "freeze": True}]
    done = study(scheduler="pbt", scheduler_arguments={"synch": True}, trainable="ClimberWithFiles")
    done.run(qs=[0, 4], faults=faults, step_timeout_s=8, stop={"training_iteration": 4}).assert_faults_fired()
    assert "killed by step_timeout_s" in done.log
    worst, best = (done.rows(trial) for trial in sorted(done.ending["trials"], key=lambda t: t["id"]))
    assert [-row["loss"] for row in best] == [5, 10, 15, 20]
    assert [-row["loss"] for row in worst] == [1, 2, 3, 15 + worst[3]["rate"]]
