"""One run of a study's driver, in a process of its own, as its stage's plan.json describes it."""

import json
import os
import signal
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path

import ray
from ray import tune
from ray.train._internal import checkpoint_manager
from ray.tune.schedulers import ASHAScheduler, HyperBandForBOHB, MedianStoppingRule, PopulationBasedTraining
from ray.tune.search import ConcurrencyLimiter, Searcher
from ray.tune.search.bohb import TuneBOHB
from ray.tune.stopper import MaximumIterationStopper

import tune_resume
from tests.cluster import trainables
from tests.compat.missing_names import hide
from tests.storage import stores
from tune_resume.search.journal import Journal
from tune_resume.tune.private import names


class Listed(Searcher):
    """Suggests the plan's trials in order, and keeps all that it is told in its state."""

    def __init__(self, qs, report):
        super().__init__()
        self.left, self.q_of, self.heard, self.report = list(qs), {}, [], report

    def set_search_properties(self, metric, mode, config, **spec):
        return True

    def suggest(self, trial_id):
        if not self.left:  # as some searchers do, it says that it has finished only once its trials have
            ended = [what for what in self.heard if what[1] in ("complete", "error")]
            return Searcher.FINISHED if len(ended) == len(self.q_of) else None
        self.q_of[trial_id] = self.left.pop(0)
        return {"q": self.q_of[trial_id]}

    def on_trial_result(self, trial_id, result):
        budget = result.get("hyperband_info", {}).get("budget")
        self._hear(self.q_of[trial_id], result["training_iteration"], budget)

    def on_trial_complete(self, trial_id, result=None, error=False):
        self._hear(
            self.q_of[trial_id], "error" if error else "complete", result and result["training_iteration"]
        )

    def _hear(self, *what):
        self.heard.append(what)
        Path(self.report).write_text(json.dumps(self.heard))

    def save(self, checkpoint_path):
        Path(checkpoint_path).write_text(json.dumps([self.left, self.q_of, self.heard]))

    def restore(self, checkpoint_path):
        self.left, self.q_of, self.heard = json.loads(Path(checkpoint_path).read_text())


class CountedBOHB(TuneBOHB):
    """hpbandster drops results at small budgets once it has a model of a larger one, so count before."""

    budgets = ()

    def to_wrapper(self, trial_id, result):
        self.budgets = [*self.budgets, result["hyperband_info"]["budget"]]
        return super().to_wrapper(trial_id, result)


class HitsDonor(tune.Callback):
    def __init__(self, kinds):
        self.kinds = list(kinds)

    def on_step_end(self, iteration, trials, **info):
        for trial in trials:
            donor = trial.checkpoint and Path(trial.checkpoint.path)
            is_due = donor and self.kinds and trial.status == "PAUSED" and str(donor.parent) != trial.path
            if is_due and donor.exists():
                trainables.damage(donor, self.kinds.pop(0))


def scheduler_for(plan):
    arguments = dict(plan.get("scheduler_arguments", {}))
    inner = {
        "asha": lambda: ASHAScheduler(**{"max_t": 9, "reduction_factor": 3, **arguments}),
        "median": lambda: MedianStoppingRule("training_iteration", grace_period=2, min_samples_required=2),
        "pbt": lambda: PopulationBasedTraining(
            "training_iteration",
            perturbation_interval=3,
            hyperparam_mutations={"rate": tune.uniform(0.1, 9)},
            resample_probability=0,
            **arguments,
        ),
    }
    name = plan.get("scheduler", "SafeBOHB")
    if name == "stock":
        return HyperBandForBOHB(max_t=9)
    checks = {"verify_resume": plan.get("verify_resume", False), "step_timeout_s": plan.get("step_timeout_s")}
    if name in inner:
        return tune_resume.SafeScheduler(inner[name](), **checks)
    return getattr(tune_resume, name)(**{"max_t": 9, **checks, **arguments}) if name else None


def search_for(plan, stage):
    space, qs = {"stage": str(stage)}, plan["qs"]
    if plan.get("scheduler") == "pbt":
        space["rate"] = tune.sample_from(lambda config: 1.0 + config["q"])
    if plan.get("searcher") == "bohb":
        points = [{"q": q, "x": q / 20} for q in qs]
        space |= {"q": tune.randint(0, 100), "x": tune.uniform(0, 1)}
        searcher = CountedBOHB(points_to_evaluate=points, seed=0, bohb_config={"random_fraction": 0})
    elif plan.get("searcher") == "listed":
        searcher = Listed(qs, str(stage / "heard.json"))
    else:
        return {**space, "q": tune.grid_search(qs)}, None, plan.get("num_samples", 1)
    if "limiter" in plan:
        searcher = ConcurrencyLimiter(searcher, plan["limiter"])
    return space, searcher, plan.get("num_samples", len(qs))


def search(plan, stage):
    trainable = getattr(trainables, plan.get("trainable", "Toy"))
    space, searcher, num_samples = search_for(plan, stage)
    storage, _, name = plan["experiment"].rpartition("/")
    storage += plan.get("storage_query", "")
    saves = tune.CheckpointConfig(
        num_to_keep=plan.get("num_to_keep"), checkpoint_frequency=plan.get("every", 0)
    )
    failures = {"max_failures": 0, "fail_fast": True} if plan.get("fail_fast") else {}
    failures = failures or {"max_failures": plan.get("max_failures", 5)}
    running = {"name": name, "storage_path": storage, "stop": plan.get("stop"), "checkpoint_config": saves}
    if plan.get("stop_at"):
        running["stop"] = MaximumIterationStopper(plan["stop_at"])
    if "store" in plan:
        running["storage_filesystem"], _ = stores.connect(*plan["store"])
    running["callbacks"] = [HitsDonor(plan["hits_donor"])] if "hits_donor" in plan else []
    running["callbacks"] += [getattr(tune.logger, name)() for name in plan.get("loggers", [])]
    tuning = {
        "metric": plan.get("metric", "loss"),
        "mode": "min",
        "scheduler": scheduler_for(plan),
        "search_alg": searcher,
        "num_samples": num_samples,
        "max_concurrent_trials": plan.get("max_concurrent_trials"),
        "reuse_actors": plan.get("reuse_actors", True),
        "time_budget_s": plan.get("time_budget_s"),
    }
    if not plan.get("tuner"):
        resume = plan.get("resume")
        arguments = {**running, **tuning, **failures, "verbose": 0}
        arguments["raise_on_failed_trial"] = plan.get("raise_on_failed_trial", False)
        return tune.run(trainable, config=space, resume=resume, **arguments), searcher
    if plan.get("resume"):
        tuner = tune.Tuner.restore(
            plan["experiment"], trainable, param_space=space, **plan.get("restore", {})
        )
    else:
        running = tune.RunConfig(**running, failure_config=tune.FailureConfig(**failures), verbose=0)
        tuner = tune.Tuner(
            trainable, param_space=space, tune_config=tune.TuneConfig(**tuning), run_config=running
        )
    return tuner.fit()._experiment_analysis, searcher


def die_deleting(name, delete, fs, fs_path):
    """Halfway through Ray's deletion of a checkpoint that `num_to_keep` no longer wants."""
    if not fs_path.endswith(name):
        return delete(fs=fs, fs_path=fs_path)
    max(Path(fs_path).rglob("*"), key=lambda path: path.is_file() and path.stat().st_size).unlink()
    return os.kill(os.getpid(), signal.SIGKILL)


def fail_to_journal(kind):
    append = Journal.append

    def failing_append(journal, events):
        if any(event.kind == kind for event in events):
            raise OSError("a planted full disk")
        append(journal, events)

    Journal.append = failing_append


def main(stage, address, environment, log):
    stage = Path(stage)
    with open(log, "a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    os.environ.update(environment)
    time.tzset()
    plan = json.loads((stage / "plan.json").read_text())
    if not plan.get("intruder"):
        (stage / "driver").write_text(str(os.getpid()))
    signal.signal(signal.SIGTERM, lambda *_: (stage / "users_handler_ran").touch())
    tune_resume.SafeBOHB()  # as in a script that makes its scheduler before Ray starts
    if plan.get("dies_deleting"):
        checkpoint_manager._delete_fs_path = partial(
            die_deleting, plan["dies_deleting"], checkpoint_manager._delete_fs_path
        )
    if plan.get("lacks_optional_names"):
        names.names_of = hide([entry for entry in names.DRIVER_NAMES if not entry.required])
    if plan.get("fails_to_journal"):
        fail_to_journal(plan["fails_to_journal"])
    ray.init(address=address)
    try:
        analysis, searcher = search(plan, stage)
        ending = {
            "trials": [
                {
                    "q": trial.config["q"],
                    "id": trial.trial_id,
                    "status": trial.status,
                    "iteration": trial.last_result.get("training_iteration", 0),
                    "loss": trial.last_result.get("loss"),
                    "folder": trial.relative_logdir,
                    "checkpoint": trial.checkpoint and trial.checkpoint.path,
                }
                for trial in analysis.trials
            ]
        }
        if isinstance(searcher, CountedBOHB):
            ending["observations"] = Counter(searcher.budgets)
            ending["model_pick"] = searcher.bohber.get_config(None)[1]["model_based_pick"]
        (stage / "ending.json").write_text(json.dumps(ending))
    finally:
        sys.stdout.flush()
        ray.shutdown()
