"""The journal alone says which trials have a worker, as `status` and `audit` need it to."""

import pytest

from tests.search.simulator import HyperBandSimulation, WrappedSimulation
from tune_resume.search import commands
from tune_resume.search.journal_events import events_in
from tune_resume.search.state import SearchState
from tune_resume.search.trials import Status


@pytest.mark.parametrize("kind", [HyperBandSimulation, WrappedSimulation])
def test_after_each_write_the_journal_and_ray_agree_on_who_is_running(kind):
    kinds_written = set()

    class Watched(kind):
        def before(self, command):
            super().before(command)
            if not isinstance(command, commands.WriteJournal) or command.events[-1].kind == "closed":
                return
            kinds_written.update(event.kind for event in command.events)
            state = SearchState()
            state.replay([*events_in(self.storage.journal.records), *command.events])
            in_ray = self.driver.coordinator.search.trials
            for trial in state.unfinished & in_ray.keys():
                if not in_ray[trial].is_finished:  # its end is recorded at the next tick
                    is_running = in_ray[trial].status is Status.RUNNING
                    assert (state.trials[trial].status is Status.RUNNING) == is_running

    for seed in range(8):
        Watched(seed).run()
    assert {"running", "requeued", "paused", "resumed"} <= kinds_written
