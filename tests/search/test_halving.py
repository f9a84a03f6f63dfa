import pytest
from ray.tune.schedulers import HyperBandForBOHB

from tune_resume.search.hyperband.shapes import plan
from tune_resume.search.hyperband.state import HyperBandState, Settings
from tune_resume.search.restarts import MAX_SETBACKS, Guard, Sighting
from tune_resume.search.state import Action, SearchState


def test_brackets_have_rays_sizes():
    sizes = [(81, 27, 9, 3, 1), (34, 12, 4, 2), (15, 5, 2), (8, 3), (5,)]
    assert [shape.sizes for shape in plan(81, 3, widest_first=True)] == sizes
    assert [shape.sizes for shape in plan(81, 3, widest_first=False)] == sizes[::-1]


@pytest.mark.parametrize("factor", [2, 2.5, 3, 4])
def test_rungs_rise_to_exactly_max_t_and_start_as_rays_do(factor):
    for max_t in range(1, 300):
        rays = HyperBandForBOHB(max_t=max_t, reduction_factor=factor)
        for shape in plan(max_t, factor, widest_first=True):
            assert shape.times[-1] == max_t and list(shape.times) == sorted(set(shape.times))
            assert shape.sizes[0] == rays._get_n0(len(shape.sizes) - 1)


def nine():
    halving = HyperBandState(Settings("SafeBOHB", "training_iteration", "loss", "min", 9, 3, True))
    for name in "abcdefghi":
        halving.admit(name, name, name)
    return halving


def report(halving, **losses):
    for name, loss in losses.items():
        halving.report(name, 1, 1, loss)
    halving.settle()
    return "".join(halving.action(name).value[0] for name in losses)


def test_a_verdict_comes_as_soon_as_it_is_certain():
    halving = nine()
    assert report(halving, a=1, b=2, c=3, d=4) == "wwws"
    assert report(halving, e=5, f=6, g=0) == "ssr"


def test_a_trial_that_comes_back_late_is_only_an_extra_promotion():
    halving = nine()
    halving.end("a", "failed")
    assert report(halving, b=1, c=2, d=3, e=4, f=5, g=6, h=7, i=8) == "rrrsssss"
    halving.record("revived", trial="a")
    assert report(halving, a=0) == "r"
    assert halving.action("d") is Action.RUN


def guarded():
    ledger = SearchState()
    ledger.admit("a", "a", "a")
    return ledger, Guard(ledger, "restore")


def test_the_guard_sees_a_restart_in_the_time_attribute_alone():
    _, guard = guarded()
    seen = [guard.observe("a", iteration, time) for iteration, time in enumerate([1, 2, 1, 2, 3], 1)]
    assert seen == [Sighting.FRESH, Sighting.FRESH, Sighting.RESTART, Sighting.REPLAY, Sighting.FRESH]


def test_a_redelivery_and_a_new_lineage_are_no_restarts():
    ledger, guard = guarded()
    guard.observe("a", 5, 5)
    assert guard.observe("a", 5, 5, redelivered=True) is Sighting.REPLAY
    guard.rebase("a", 2, "b/checkpoint_000001")
    assert guard.observe("a", 3, 3) is Sighting.FRESH and not ledger.trials["a"].recoveries


@pytest.mark.parametrize(("restarts", "outcome"), [([1] * MAX_SETBACKS, "quarantined"), (range(1, 20), None)])
def test_only_restarts_without_progress_lead_to_quarantine(restarts, outcome):
    ledger, guard = guarded()
    guard.observe("a", 50, None)
    for iteration in restarts:
        assert guard.observe("a", iteration, None) is Sighting.RESTART
        guard.observe("a", iteration + 1, None)
    assert ledger.trials["a"].outcome == outcome
