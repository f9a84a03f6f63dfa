"""The driver's cost for a result at the end of a long search, with a plain loop in the place of Ray's.

The coordinator sees every trial. The last thousand come from Ray's real sampler, and the last 300 are timed,
with their suggestions and with the searcher, journal and lease on disk. Ray spaces its snapshots by what they
cost, so here one is taken after each tenth of the search; the timed trials come just before the last.
"""

import tempfile
import time
from contextlib import ExitStack
from types import SimpleNamespace

from ray import tune
from ray.tune.search import BasicVariantGenerator

from tune_resume.experiment.lease import Lease
from tune_resume.search import commands
from tune_resume.search import tune_events as events
from tune_resume.search.context import DriverOptions
from tune_resume.search.coordinator import Coordinator
from tune_resume.search.hyperband.policy import HyperBandPolicy
from tune_resume.search.hyperband.state import Settings
from tune_resume.search.journal import Journal, JournalContents
from tune_resume.search.trials import Decision, Status, TrialInfo
from tune_resume.storage.path import StoragePath
from tune_resume.tune.driver.searcher import Searcher
from tune_resume.tune.driver.suggester import Suggester

SAMPLED, TIMED = 1000, 300
SETTINGS = Settings("SafeBOHB", "training_iteration", "loss", "min", 2, 2, stop_last_trials=True)


class LongSearch:
    def __init__(self, trials, grid, resources):
        folder = resources.enter_context(tempfile.TemporaryDirectory())
        experiment, self.trials = StoragePath.at(folder), trials
        self.lease, self.journal = resources.enter_context(Lease(experiment)), Journal(experiment, [])
        space = {"x": tune.grid_search(list(range(trials))) if grid else tune.uniform(0, 1)}
        algorithm = BasicVariantGenerator()
        self.suggester = Suggester(algorithm, seed=None, wants_model=not grid)
        spec = {"config": space, "num_samples": 1 if grid else trials, "storage_path": folder}
        algorithm.add_configurations([tune.Experiment("long", tune.Trainable, **spec)])
        self.searcher = Searcher(self.suggester, experiment, vars(SETTINGS), SimpleNamespace(objects={}))
        self.coordinator = Coordinator(HyperBandPolicy(SETTINGS, DriverOptions(folder), workers=1))
        self.made, self.results, self.is_timed = 0, 0, False
        self.send(events.DriverStarted(JournalContents()))

    def send(self, event):
        answer = None
        for command in self.coordinator.handle(event):
            match command:
                case commands.Decide() | commands.StartTrial():
                    answer = command
                case commands.TellSearcher():
                    self.searcher.tell(command.searcher_id, command.result)
                case commands.CompleteInSearcher():
                    self.searcher.complete(command.searcher_id, command.result)
                case commands.CheckLease() if self.is_timed:
                    self.lease.check()
                case commands.SaveSearcher() if self.is_timed:
                    self.searcher.save(command)
                case commands.WriteJournal() if self.is_timed:
                    self.journal.append(command.events)
        return answer

    def run_next_trial(self):
        """And then the paused ones that it has got promoted."""
        if self.made % (self.trials // 10) == 0:
            self.send(events.SnapshotStored())
        trial_id, stored_form = str(self.made), None
        if self.made >= self.trials - SAMPLED:
            is_first = self.made == self.trials - SAMPLED  # Ray asks for that one itself
            trial = self.searcher.algorithm.next_trial() if is_first else self.suggester.next_trial(self.made)
            self.suggester.on_trial_added(trial)
            trial_id, stored_form = trial.trial_id, trial.get_json_state()
        self.made += 1
        described = TrialInfo(trial_id, str(self.made), trial_id, Status.PENDING, {})
        self.send(events.TrialAdded(described, stored_form))
        self.train(trial_id)
        while promoted := self.send(events.TrialWanted()):
            self.train(promoted.trial_id)

    def train(self, trial_id):
        result, decision = self.coordinator.search.trials[trial_id].last_result, Decision.CONTINUE
        self.tick()
        self.send(events.TrialStarted(trial_id))
        self.send(events.StatusChanged(trial_id, Status.RUNNING, result))
        self.tick()
        while decision is Decision.CONTINUE:
            iteration = result.get("training_iteration", 0) + 1
            result = {"training_iteration": iteration, "loss": hash(trial_id) % 1000}
            decision = self.send(events.ResultReceived(trial_id, result)).decision
            self.send(events.ResultLogged(trial_id))
            self.send(events.CheckpointSaved(trial_id, f"checkpoint_{iteration:06d}", iteration))
            self.results += self.is_timed
        status = Status.PAUSED if decision is Decision.PAUSE else Status.TERMINATED
        self.send(events.StatusChanged(trial_id, status, result))
        self.tick()

    def tick(self):
        self.send(events.Tick(time.monotonic(), searcher_finished=False))


def seconds_per_result(sizes, grid):
    """For a search of each size. They take turns, so that a busy disk slows them alike."""
    with ExitStack() as resources:
        searches = {LongSearch(size, grid, resources): 0.0 for size in sizes}
        for search in searches:
            for _ in range(search.trials - TIMED):
                search.run_next_trial()
            search.is_timed = True
        for _ in range(TIMED):
            for search in searches:
                started = time.perf_counter()
                search.run_next_trial()
                searches[search] += time.perf_counter() - started
    for search in searches:
        state = search.coordinator.state
        assert (len(state.trials), state.unfinished) == (search.trials, set()), "the search did not end"
    return [seconds / search.results for search, seconds in searches.items()]
