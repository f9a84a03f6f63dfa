"""What the scheduler and its journal cost for each result: against an earlier release, and in a long search.

The first is a real search of instant steps on real Ray, with each package in turn. It counts the time inside
the calls that Ray makes to the scheduler, fsyncs included, and leaves out Ray's own loop and snapshots.
The second is `long_search.py`, since Ray itself needs many minutes for 10,000 trials.
"""

import argparse
import functools
import inspect
import os
import statistics
import tempfile
import threading
import time
from collections import Counter

import ray
from ray import tune

from benchmarks import checkouts
from benchmarks.rows import at_most, record
from tune_resume import SafeBOHB

BASELINE = "b7e28d2"
seconds, calls, under_way = Counter(), Counter(), []


class Instant(tune.Trainable):
    def step(self):
        return {"loss": self.config["x"]}

    def save_checkpoint(self, checkpoint_dir):
        return None

    def load_checkpoint(self, checkpoint):
        pass

    def reset_config(self, new_config):
        return True


def time_calls(owner, name, is_entry_point=True):
    """An entry point counts unless another has called it. Anything else counts only if one has."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def timed(*arguments):
        if bool(under_way) == is_entry_point or threading.current_thread() is not threading.main_thread():
            return function(*arguments)
        under_way.append(name)
        started = time.perf_counter()
        try:
            return function(*arguments)
        finally:
            seconds["all" if is_entry_point else name] += time.perf_counter() - started
            calls[under_way.pop()] += 1

    setattr(owner, name, timed)


def time_the_scheduler():
    if "verify_resume" in inspect.signature(SafeBOHB).parameters:
        from tune_resume.tune.driver.session import DriverSession as Session

        names = ["on_trial_added", "on_trial_started", "on_result_logged", "on_save_ended", "choose_trial"]
        names = [*names, "on_status_changed"]
        options = {"verify_resume": False, "sampler": "random"}  # the earlier release has neither
    else:
        from tune_resume.adapters.run import Run as Session

        names, options = ["admit", "on_start", "on_logged", "on_saved", "choose", "status_changed"], {}
    for name in (*names, "on_result", "on_checkpoint", "on_step_end"):
        time_calls(Session, name)
    time_calls(os, "fsync", is_entry_point=False)
    return options


def search_on_ray(trials):
    options = time_the_scheduler()
    os.environ["TUNE_MAX_PENDING_TRIALS_PG"] = "4"
    ray.init(address="local", num_cpus=2, include_dashboard=False, log_to_driver=False)
    with tempfile.TemporaryDirectory() as folder:
        tune.run(
            Instant,
            config={"x": tune.uniform(0, 1)},
            scheduler=SafeBOHB(max_t=2, reduction_factor=2, **options),
            num_samples=trials,
            metric="loss",
            mode="min",
            reuse_actors=True,
            max_failures=1,
            storage_path=folder,
            verbose=0,
        )
    results = calls["on_result"]
    checkouts.answer(
        ms=seconds["all"] / results * 1e3,
        fsync_ms=seconds["fsync"] / results * 1e3,
        fsyncs=calls["fsync"] / results,
    )


def against_another_checkout(other, trials, rounds):
    with checkouts.package_of(other) as folder:
        runs = {checkouts.ROOT: []} | ({folder: []} if folder else {})
        for _ in range(rounds):
            for package, found in runs.items():
                found.append(checkouts.run_in(package, "search_scaling", trials))
    ours, *theirs = (
        {name: statistics.median(run[name] for run in found) for name in found[0]} for found in runs.values()
    )
    what, name = "The scheduler and journal, for each result", os.path.basename(other.rstrip("/"))
    if theirs:
        detail = f"{ours['ms']:.1f} ms against {theirs[0]['ms']:.1f} ms"
        at_most(f"{what}, against {name}", ours["ms"] / theirs[0]["ms"], 0.333, detail)
    else:
        record(what, f"{ours['ms']:.1f} ms; {other} was not found, so there is no ratio")
    for whose, figures in zip(["Of that", f"At {name}"], [ours, *theirs], strict=False):
        record(
            f"{whose}, waiting for fsync", f"{figures['fsync_ms']:.1f} ms in {figures['fsyncs']:.1f} calls"
        )


def growth(few, many):
    from benchmarks.long_search import seconds_per_result  # here, since it needs today's package

    for grid in (False, True):
        early, late = seconds_per_result([few, many], grid)
        what = f"A result at trial {many:,} against one at trial {few:,}, with "
        detail = f"{late * 1e3:.1f} ms against {early * 1e3:.1f} ms"
        at_most(what + ("a grid of that size" if grid else "BOHB's model"), late / early, 1.2, detail)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--other", default=BASELINE, help=checkouts.HELP)
    parser.add_argument("--trials", type=int, default=100, help="of each search on Ray")
    parser.add_argument("--rounds", type=int, default=2, help="the median is shown")
    parser.add_argument("--one", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        search_on_ray(arguments.one)
    else:
        against_another_checkout(arguments.other, arguments.trials, arguments.rounds)
        growth(1000, 10_000)


if __name__ == "__main__":
    main()
