import pytest

from tune_resume.tune.driver.startup_hint import StartupHint


@pytest.mark.parametrize(("enabled", "step_s", "hints"), [(True, 0, 1), (True, 1000, 0), (False, 0, 0)])
def test_the_hint_to_reuse_actors_comes_once_and_only_when_start_up_dominates(caplog, enabled, step_s, hints):
    hint = StartupHint(enabled)
    for _ in range(30):
        hint.on_result(step_s)
        hint.on_trial_start(running=2)
    assert caplog.text.count("reuse_actors=True") == hints
