"""Stock Ray's logs of a trial that resumes from checkpoints outside Tune, as Ray Train's do."""

import pytest

from tests.audit.folders import audit, found, plain_trial


@pytest.mark.parametrize(
    ("name", "runs", "is_restart"),
    [
        ("epoch", [[1], [2], [3, 4]], False),
        ("epoch", [[0, 1], [2]], False),
        ("step", [[50], [100, 150]], False),
        ("epoch", [[1, 2], [1, 2, 3]], True),
        ("step", [[200], [210]], True),
        ("width", [[1], [2]], True),
    ],
)
def test_a_trial_whose_own_counter_goes_on_has_not_restarted(tmp_path, name, runs, is_restart):
    rows = [
        {"i": count, "iterations_since_restore": count, "trial_id": "a", name: value}
        for run in runs
        for count, value in enumerate(run, 1)
    ]
    report = audit(plain_trial(tmp_path / "Train_a", *rows), "--metric", "loss", "--mode", "min")
    assert bool(found(report)) == is_restart
    assert (report["experiments"][0]["best"] is None) == is_restart
