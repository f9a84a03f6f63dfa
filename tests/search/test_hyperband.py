import pytest

from tune_resume.search.hyperband.shapes import bracket_specs
from tune_resume.search.hyperband.state import HyperBandState, Settings
from tune_resume.search.journal_events import Revived, Saved
from tune_resume.search.restarts import MAX_FAILED_RESTARTS, RestartDetector, ResultKind
from tune_resume.search.state import Action, SearchState


def test_brackets_have_rays_sizes():
    sizes = [(81, 27, 9, 3, 1), (34, 12, 4, 2), (15, 5, 2), (8, 3), (5,)]
    assert [spec.sizes for spec in bracket_specs(81, 3, widest_first=True)] == sizes
    assert [spec.sizes for spec in bracket_specs(81, 3, widest_first=False)] == sizes[::-1]


@pytest.mark.parametrize("factor", [2, 2.5, 3, 4])
def test_rungs_rise_to_exactly_max_t(factor):
    for max_t in range(1, 300):
        for spec in bracket_specs(max_t, factor, widest_first=True):
            assert spec.times[-1] == max_t and list(spec.times) == sorted(set(spec.times))


def nine():
    state = HyperBandState(Settings("SafeBOHB", "training_iteration", "loss", "min", 9, 3, True))
    for name in "abcdefghi":
        state.admit(name, name, name)
    return state


def report(state, **losses):
    for name, loss in losses.items():
        state.report(name, 1, 1, loss)
        state.record(Saved(name, "checkpoint_000000", 1))
    state.decide_promotions()
    return "".join(state.action(name).value[0] for name in losses)


def test_a_decision_comes_as_soon_as_it_is_certain():
    state = nine()
    assert report(state, a=1, b=2, c=3, d=4) == "wwws"
    assert report(state, e=5, f=6, g=0) == "ssr"


def test_a_trial_that_comes_back_late_is_only_an_extra_promotion():
    state = nine()
    state.end("a", "failed")
    assert report(state, b=1, c=2, d=3, e=4, f=5, g=6, h=7, i=8) == "rrrsssss"
    state.record(Revived("a"))
    assert report(state, a=0) == "r"
    assert state.action("d") is Action.RUN


def one_trial():
    state = SearchState()
    state.admit("a", "a", "a")
    return state, RestartDetector(state, "restore")


def test_the_detector_sees_a_restart_in_the_time_attribute_alone():
    _, detector = one_trial()
    seen = [detector.observe("a", iteration, time) for iteration, time in enumerate([1, 2, 1, 2, 3], 1)]
    assert seen == [ResultKind.NEW, ResultKind.NEW, ResultKind.RESTART, ResultKind.REPLAY, ResultKind.NEW]


def test_a_redelivery_and_an_exploit_are_no_restarts():
    state, detector = one_trial()
    detector.observe("a", 5, 5)
    assert detector.observe("a", 5, 5, redelivered=True) is ResultKind.REPLAY
    detector.on_exploit("a", 2, "b/checkpoint_000001")
    assert detector.observe("a", 3, 3) is ResultKind.NEW and not state.trials["a"].recoveries


@pytest.mark.parametrize(
    ("restarts", "outcome"), [([1] * MAX_FAILED_RESTARTS, "quarantined"), (range(1, 20), None)]
)
def test_only_restarts_without_progress_lead_to_quarantine(restarts, outcome):
    state, detector = one_trial()
    detector.observe("a", 50, None)
    for iteration in restarts:
        assert detector.observe("a", iteration, None) is ResultKind.RESTART
        detector.observe("a", iteration + 1, None)
    assert state.trials["a"].outcome == outcome
