"""What the scheduler and its journal cost per result, and a resume per trial, at 1,000 and 10,000 trials.

Real searches of instant steps, on real Ray. The figure is the time inside the scheduler's entry points,
which leaves out Ray's own loop and its snapshots.
"""

import argparse
import functools
import os
import tempfile
import time
from collections import Counter

import ray
from ray import tune

from tune_resume import SafeBOHB
from tune_resume.tune.driver.session import DriverSession

ENTRY_POINTS = (
    "on_trial_added",
    "on_trial_started",
    "on_result",
    "on_result_logged",
    "on_checkpoint",
    "on_step_end",
    "choose_trial",
)
seconds, calls = Counter(), Counter()


def timed(function):
    @functools.wraps(function)
    def wrapper(*args):
        started = time.perf_counter()
        try:
            return function(*args)
        finally:
            seconds[function.__name__] += time.perf_counter() - started
            calls[function.__name__] += 1

    return wrapper


class Instant(tune.Trainable):
    def step(self):
        return {"loss": self.config["x"]}

    def save_checkpoint(self, checkpoint_dir):
        return None

    def load_checkpoint(self, checkpoint):
        pass

    def reset_config(self, new_config):
        return True


def measure(trials):
    with tempfile.TemporaryDirectory() as folder:
        search = functools.partial(
            tune.run,
            Instant,
            name="scaling",
            config={"x": tune.uniform(0, 1)},
            num_samples=trials,
            metric="loss",
            mode="min",
            reuse_actors=True,
            max_failures=1,
            storage_path=folder,
            verbose=0,
        )
        seconds.clear(), calls.clear()
        search(scheduler=SafeBOHB(max_t=2, reduction_factor=2, verify_resume=False))
        per_result = sum(seconds[name] for name in ENTRY_POINTS) / calls["on_result"]
        seconds.clear()
        started = time.perf_counter()
        search(scheduler=SafeBOHB(max_t=2, reduction_factor=2, verify_resume=False), resume=True)
        whole, own = (time.perf_counter() - started) / trials, seconds["start"] / trials
    print(
        f"{trials} trials: {per_result * 1e3:.2f} ms a result; a resume takes {whole * 1e3:.2f} ms a trial, "
        f"{own * 1e3:.2f} ms of it here",
        flush=True,
    )
    return per_result, whole


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, nargs=2, default=[1000, 10_000])
    few, many = parser.parse_args().trials
    for name in (*ENTRY_POINTS, "start"):
        setattr(DriverSession, name, timed(getattr(DriverSession, name)))
    os.environ["TUNE_MAX_PENDING_TRIALS_PG"] = "4"
    ray.init(num_cpus=2, include_dashboard=False)
    small, large = measure(few), measure(many)
    print(f"Growth: per result {large[0] / small[0]:.2f}x, resume {large[1] / small[1]:.2f}x (limit 1.5)")


if __name__ == "__main__":
    main()
