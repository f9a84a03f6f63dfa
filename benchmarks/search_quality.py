"""Regret on counting ones (Falkner, Klein and Hutter, 2018), with simulated workers, at equal budget.

Eight categorical and eight continuous parameters; budgets of 9 to 729 samples, as 1 to 81 steps of 9. Time
is counted in steps, and a promoted trial pays only for its new ones, under all three schedulers.
"""

import argparse
import copy
import logging
import warnings
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import numpy as np
from hpbandster.core.dispatcher import Job
from hpbandster.optimizers.iterations import SuccessiveHalving
from ray import tune
from ray.tune.schedulers import HyperBandForBOHB
from ray.tune.search.bohb import TuneBOHB

from tune_resume.search.hyperband.state import HyperBandState, Settings
from tune_resume.search.state import Action

SPACE = {f"c{i}": tune.choice([0, 1]) for i in range(8)} | {f"x{i}": tune.uniform(0, 1) for i in range(8)}
MAX_T, SAMPLES_A_STEP, WORKERS = 81, 9, 4


class Trial:
    def __init__(self, name, config, generator):
        self.trial_id, self.config, self.generator = name, config, generator
        self.status, self.is_saving, self.steps, self.ones = "PENDING", False, 0, 0

    def step(self):
        self.steps += 1
        self.ones += self.generator.binomial(SAMPLES_A_STEP, [self.config[f"x{i}"] for i in range(8)]).sum()
        self.loss = -sum(self.config[f"c{i}"] for i in range(8)) - self.ones / (SAMPLES_A_STEP * self.steps)
        return {"loss": self.loss, "training_iteration": self.steps}

    @property
    def regret(self):
        return 1 - sum(self.config.values()) / 16


class Search:
    """`start` gives a free worker a trial. `hear` says whether the trial keeps its worker."""

    def __init__(self, seed):
        np.random.seed(seed)
        self.generator, self.trials = np.random.default_rng(seed), []
        self.searcher = TuneBOHB(TuneBOHB.convert_search_space(SPACE), metric="loss", mode="min", seed=seed)

    def suggest(self):
        name = str(len(self.trials))
        self.trials.append(Trial(name, self.searcher.suggest(name), self.generator))
        return self.trials[-1]


class Safe(Search):
    """SafeBOHB's brackets, with its policy: promoted trials first, and one suggestion waits ready."""

    def __init__(self, seed):
        super().__init__(seed)
        self.halving = HyperBandState(
            Settings("SafeBOHB", "training_iteration", "loss", "min", MAX_T, 3, True)
        )
        self.paused, self.queue = [], []

    def _fill_queue(self):
        promoted = [trial for trial in self.paused if self.halving.action(trial.trial_id) is Action.RUN]
        self.paused = [trial for trial in self.paused if self.halving.action(trial.trial_id) is Action.WAIT]
        self.queue += promoted
        if not self.queue:
            self.queue.append(self.suggest())
            self.halving.admit(self.queue[0].trial_id, "", "")

    def start(self):
        self._fill_queue()
        trial = self.queue.pop(0)
        self._fill_queue()
        return trial

    def hear(self, trial, result):
        if self.halving.report(trial.trial_id, trial.steps, trial.steps, trial.loss):
            self.searcher.on_trial_result(
                trial.trial_id, {**result, "hyperband_info": {"budget": trial.steps}}
            )
        self.halving.decide_promotions()
        action = self.halving.next_step(trial.trial_id, trial.steps).action
        if action is Action.WAIT:
            self.paused.append(trial)
        return action is Action.RUN


class Stock(Search):
    """Ray's own scheduler, called as its controller calls it."""

    def __init__(self, seed):
        super().__init__(seed)
        self.scheduler = HyperBandForBOHB(max_t=MAX_T, metric="loss", mode="min")
        self.search_alg, self.queue = SimpleNamespace(searcher=self.searcher), []

    def get_trials(self):
        return self.trials

    def stop_trial(self, trial):
        if trial.status != "TERMINATED":
            self.scheduler.on_trial_remove(self, trial)
            trial.status = "TERMINATED"

    def _fill_queue(self):
        if not self.queue:
            self.queue.append(self.suggest())
            self.scheduler.on_trial_add(self, self.queue[0])
        if (trial := self.scheduler.choose_trial_to_run(self)) and trial not in self.queue:
            trial.status = "PENDING"
            self.queue.append(trial)

    def start(self):
        self._fill_queue()
        trial = self.queue.pop(0)
        trial.status = "RUNNING"
        self._fill_queue()
        return trial

    def hear(self, trial, result):
        decision = self.scheduler.on_trial_result(self, trial, result)
        if decision == "STOP":
            self.stop_trial(trial)
        else:
            self.searcher.on_trial_result(trial.trial_id, result)
            trial.status = "PAUSED" if decision == "PAUSE" else "RUNNING"
        return decision == "CONTINUE"


class HpBandSter(Search):
    """Its own iterations and model, scheduled as its `Master` schedules them."""

    def __init__(self, seed):
        super().__init__(seed)
        self.model, self.iterations, self.by_id, self.jobs = self.searcher.bohber, [], {}, {}

    def start(self):
        for iteration in self.iterations:
            if run := iteration.get_next_run():
                key, config, budget = run
                if key not in self.by_id:
                    self.by_id[key] = Trial(key, copy.deepcopy(config), self.generator)
                    self.trials.append(self.by_id[key])
                self.jobs[key] = Job(key, config=config, budget=budget)
                return self.by_id[key]
        halvings = 4 - len(self.iterations) % 5
        sizes = [max(5 // (halvings + 1) * 3 ** (halvings - rung), 1) for rung in range(halvings + 1)]
        budgets = [1, 3, 9, 27, 81][-halvings - 1 :]
        self.iterations.append(SuccessiveHalving(len(self.iterations), sizes, budgets, self.model.get_config))
        return self.start()

    def hear(self, trial, result):
        job = self.jobs[trial.trial_id]
        if trial.steps < job.kwargs["budget"]:
            return True
        job.result = {"loss": trial.loss}
        self.iterations[trial.trial_id[0]].register_result(job)
        self.model.new_result(job)
        return False


SEARCHES = {"SafeBOHB": Safe, "Ray's BOHB": Stock, "hpbandster": HpBandSter}


def regrets(name, seed, budget):
    """After each tick, of the trial with the best loss among those that have reached the full budget."""
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    search, running, curve = SEARCHES[name](seed), [], []
    for _ in range(budget * MAX_T // WORKERS):
        while len(running) < WORKERS:
            running.append(search.start())
        running = [trial for trial in running if search.hear(trial, trial.step())]
        started = (trial for trial in search.trials if trial.steps)
        curve.append(min(started, key=lambda trial: (-min(trial.steps, MAX_T), trial.loss)).regret)
    return curve


def plot(curves, path):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(6.4, 3.6), layout="constrained")
    for name, runs in curves.items():
        spent, mean = np.arange(1, runs.shape[1] + 1) * WORKERS / MAX_T, runs.mean(0)
        error = runs.std(0, ddof=1) / len(runs) ** 0.5
        axes.plot(spent, mean, label=name)
        axes.fill_between(spent, mean - error, mean + error, alpha=0.2)
    axes.set(xlabel="budget spent, in trainings of 729 samples", ylabel="regret", yscale="log")
    axes.set_title(f"Counting ones: mean and standard error of {len(runs)} seeds")
    axes.legend()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--budget", type=int, default=40, help="in full trainings")
    parser.add_argument("--plot", default="docs/regret.png")
    arguments = parser.parse_args()
    with ProcessPoolExecutor() as pool:
        runs = {
            n: [pool.submit(regrets, n, s, arguments.budget) for s in range(arguments.seeds)]
            for n in SEARCHES
        }
        curves = {name: np.array([run.result() for run in seeds]) for name, seeds in runs.items()}
    for name, runs in curves.items():
        final = runs[:, -1]
        ratio = curves["SafeBOHB"][:, -1].mean() / final.mean()
        versus = f"; SafeBOHB's is {ratio:.2f}x of it (limit 1.0)" * (name != "SafeBOHB")
        print(
            f"{name}: final regret {final.mean():.4f} ± {final.std(ddof=1) / len(final) ** 0.5:.4f}{versus}"
        )
    plot(curves, arguments.plot)


if __name__ == "__main__":
    main()
