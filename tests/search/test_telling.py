import pytest

from tune_resume.tune.driver.telling import Pace


@pytest.mark.parametrize(("reuses", "training_s", "hints"), [(False, 0, 1), (False, 1000, 0), (True, 0, 0)])
def test_the_hint_to_reuse_actors_comes_once_and_only_when_start_up_dominates(
    caplog, reuses, training_s, hints
):
    pace = Pace(reuses)
    for _ in range(30):
        pace.trained(training_s)
        pace.started(running=2)
    assert caplog.text.count("reuse_actors=True") == hints
