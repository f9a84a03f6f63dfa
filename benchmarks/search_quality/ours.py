"""SafeBOHB's own coordinator, order and model, on simulated workers whose steps take simulated time."""

import numpy as np

from benchmarks.search_quality.counting_ones import LEVELS, MAX_T, Leader, Trial
from tests.search.simulated_tune import Driver, Storage
from tune_resume.search.bohb_model import BohbModel
from tune_resume.search.context import DriverOptions
from tune_resume.search.coordinator import Coordinator
from tune_resume.search.hyperband.policy import HyperBandPolicy
from tune_resume.search.hyperband.state import Settings
from tune_resume.search.trials import Status


class Search:
    """What the tests' simulated driver asks of its world. Here nothing fails."""

    max_pending, checkpoint_frequency, snapshot_rate, restores = 1, 0, 0, True

    def __init__(self, problem, workers, num_samples, seeded, uses_model):
        self.problem, self.workers, self.num_samples = problem, workers, num_samples
        self.storage, self.dice = Storage(), np.random.default_rng(0)
        self.programs = [self] * num_samples  # the driver reads only `restores` of each
        self.model = BohbModel(list(LEVELS)) if uses_model else None
        self.trials, self.leader, self.now, self.steps, self._checkpoints = [], Leader(), 0.0, 0, 0
        np.random.seed(problem.seed)
        settings = Settings(
            *("SafeBOHB", "training_iteration", "score", "min", MAX_T, 3, True),
            seed=problem.seed if seeded else None,
            sampler="bohb",
        )
        policy = HyperBandPolicy(settings, DriverOptions("counting ones"), workers)
        self._driver = TimedDriver(self, Coordinator(policy))

    def run(self, until=float("inf")):
        self._driver.start()
        while self.now < until and not self._driver.is_finished:
            self._driver.step()
        return self

    def new_id(self, number):
        self.trials.append(Trial(self.problem, number, self.model and self.model.propose()))
        if self.model:
            self.model.open_points[str(number)] = self.trials[-1].point
        return str(number)

    def next_checkpoint_name(self):
        self._checkpoints += 1
        return f"checkpoint_{self._checkpoints:06d}"

    def result_of(self, number, iteration):
        trial, self.steps = self.trials[number], self.steps + 1
        self.leader.hear(self.now, trial, iteration)
        score = trial.losses[iteration - 1]
        return {"score": score, "training_iteration": iteration, "timestamp": self.steps, "done": False}

    def _never(self, *_):
        return False

    before = step_raises = damages_checkpoint = _never


class TimedDriver(Driver):
    """Only steps take time. Starts, saves and suggestions take none."""

    def __init__(self, search, coordinator):
        super().__init__(search, coordinator, None)
        self._step_ends = {}  # by trial

    def run_one_worker_event(self):
        search, pending = self.simulation, self.with_status(Status.PENDING)
        if saving := [name for name, worker in self.workers.items() if worker.after_save]:
            self.finish_save(self.trials[saving[0]])
        elif pending and len(self.workers) < search.workers:
            self.start_worker(pending[0])
        elif self.workers:
            for name, worker in self.workers.items():
                step_time = search.trials[int(name)].step_times[worker.iteration]
                self._step_ends.setdefault(name, search.now + step_time)
            name = min(self._step_ends, key=self._step_ends.get)
            search.now = self._step_ends.pop(name)
            self.train(self.trials[name])

    def TellSearcher(self, command):
        model, budget = self.simulation.model, command.result["hyperband_info"].get("budget")
        if model and budget is not None:
            model.add_result(command.searcher_id, budget, command.result["score"])

    def _skip(self, command=None):
        pass

    CompleteInSearcher = SaveSearcher = WriteJournal = PublishLogs = _skip
