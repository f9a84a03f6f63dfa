import inspect
import logging
import sys
import textwrap
from collections import Counter

import pytest

from tests.search.simulator import HyperBandSimulation, WrappedSimulation
from tune_resume import CannotResume
from tune_resume.search.coordinator import Coordinator
from tune_resume.search.hyperband.policy import HyperBandPolicy
from tune_resume.search.recovery import Recovery
from tune_resume.search.searcher_sync import SearcherSync
from tune_resume.search.wrapped_policy import WrappedPolicy

FAULTS = ("dead worker", "damaged checkpoint", "killed driver", "cut journal", "SIGTERM", "fail_fast")


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level(logging.ERROR, "tune_resume")


def check(simulation, seeds):
    faults = Counter()
    for seed in seeds:
        try:
            faults += simulation(seed).run().check().counts
        except (AssertionError, CannotResume) as error:
            raise AssertionError(f"{simulation.__name__}({seed}): {error}") from error
    assert min(faults[kind] for kind in FAULTS) > len(seeds) / 100, faults


@pytest.mark.parametrize("simulation", [HyperBandSimulation, WrappedSimulation])
def test_every_schedule_ends_as_an_undisturbed_search_does(simulation):
    check(simulation, range(300))


@pytest.mark.soak
@pytest.mark.parametrize("start", range(0, 100_000, 5000))
def test_many_more_schedules(start):
    check(HyperBandSimulation, range(start, start + 4000))
    check(WrappedSimulation, range(start + 4000, start + 5000))


# Each is a method, a piece of its source, and what to put in its place.
PLANTED_BUGS = {
    "the journal is written before the logs": (
        Coordinator._commit,
        "while self._unpublished:",
        "while self._unpublished and not search.unwritten:",
    ),
    "the searcher is told a result again": (
        SearcherSync.report_result,
        "iteration > trial.last_reported",
        "iteration >= trial.last_reported",
    ),
    "the logs of trials that ended since the searcher was saved are not read": (
        Recovery.on_searcher_loaded,
        "*search.searcher.open_trials, ",
        "",
    ),
    "trials that fail_fast cut short stay ended": (
        Recovery.on_logs_read,
        " or self._was_cut_short(trial)",
        "",
    ),
    "a failed trial is not revived": (Recovery._register_trials, "state.record(Revived(trial_id))", "pass"),
    "trials newer than the snapshot are admitted out of order": (
        Recovery._register_trials,
        "sorted(search.trials.values(), key=_trial_number)",
        "search.trials.values()",
    ),
    "a trial that was killed in its last save is not run again": (
        HyperBandPolicy._end_with_checkpoint,
        "must_save=True",
        "must_save=False",
    ),
    "a wrapped scheduler's trials lose their progress": (
        WrappedPolicy.replay_logs,
        "search.restarts.progress[trial_id] = saved.progress[trial_id]",
        "pass",
    ),
    "other trials run before a pause has its checkpoint": (
        WrappedPolicy.replay_logs,
        "set(self._open_trials)",
        "set()",
    ),
}


@pytest.mark.parametrize("bug", PLANTED_BUGS)
def test_the_simulator_catches_a_planted_bug(bug, monkeypatch):
    method, right, wrong = PLANTED_BUGS[bug]
    module, (owner, name) = sys.modules[method.__module__], method.__qualname__.split(".")
    source, defined = textwrap.dedent(inspect.getsource(method)), {}
    assert source.count(right) == 1
    exec(source.replace(right, wrong), vars(module), defined)
    monkeypatch.setattr(getattr(module, owner), name, defined[name])
    with pytest.raises(AssertionError, match=r"Simulation\(\d+\): "):
        # These are the seeds that pass without the bug.
        check(WrappedSimulation if owner == "WrappedPolicy" else HyperBandSimulation, range(300))
