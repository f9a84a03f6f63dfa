"""The iterations of a trial that Ray starts with no checkpoint, and so counts from 1 again."""

import pytest

from tune_resume.search.numbering import IterationNumbering
from tune_resume.search.tune_events import LogsRead, TrialLog


def numbered(runs, name="epoch", time_attr="training_iteration", numbering=None, **more):
    """Each run is the values that one process reports for the counter."""
    numbering, rows = numbering or IterationNumbering(time_attr), []
    for run in runs:
        for count, value in enumerate(run, 1):
            rows.append({name: value, "training_iteration": count, "iterations_since_restore": count, **more})
            numbering.renumber("a", rows[-1])
    return rows


def iterations(*arguments, **options):
    return [row["training_iteration"] for row in numbered(*arguments, **options)]


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ([[1], [2, 3], [4]], [1, 2, 3, 4]),
        ([[0], [1.0], [2]], [1, 2, 3]),
        ([[100], [200, 300], [400]], [1, 2, 3, 4]),
        ([[1, 2, 3], [3, 4], [2]], [1, 2, 3, 3, 4, 2]),  # from older checkpoints of its own
        ([[1, 2], [1, 2, 3], [4]], [1, 2, 1, 2, 3, 4]),  # a real restart
        ([[200], [210]], [1, 1]),  # as the lengths of episodes vary
        ([[5, 3], [7]], [1, 2, 1]),
        ([[1, 1], [2]], [1, 2, 1]),
        ([[0.3], [0.6]], [1, 1]),
        ([["one"], [None], [float("nan")], [float("inf")]], [1, 1, 1, 1]),
    ],
)
def test_the_trials_own_counter_decides(runs, expected, caplog):
    assert iterations(runs) == expected
    assert not caplog.records


def test_only_a_usual_name_or_the_time_attribute_is_a_counter():
    assert iterations([[1], [2]], name="round") == [1, 1]
    assert iterations([[1], [2]], name="round", time_attr="round") == [1, 2]


def test_a_result_of_this_package_or_of_a_restored_trial_is_left_alone():
    assert iterations([[1], [2]], resume_note="") == [1, 1]
    numbering = IterationNumbering("training_iteration")
    numbered([[1], [2]], numbering=numbering)
    restored = {"epoch": 3, "training_iteration": 3, "iterations_since_restore": 1}
    numbering.renumber("a", restored)
    assert restored["training_iteration"] == 3


def test_a_new_driver_counts_on_from_the_log():
    numbering = IterationNumbering("training_iteration")
    numbering.remember_logs(LogsRead({"a": TrialLog(numbered([[1], [2, 3], [3]]), {}, {}, {}, [])}))
    assert iterations([[4, 5]], numbering=numbering) == [4, 5]


def test_training_that_was_never_reported_is_named_once(caplog):
    assert iterations([[1], [4], [7]], time_attr="epoch") == [1, 2, 3]
    assert not caplog.records
    assert iterations([[1], [4], [10]]) == [1, 2, 3]
    [record] = caplog.records
    assert "from epoch 1 to 4" in record.message and "time_attr='epoch'" in record.message
