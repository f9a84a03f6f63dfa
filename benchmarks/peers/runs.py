"""One contender's search for a fixed wall time, killed and started again as a preempted job is."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.peers.digits import STEP_LOG
from benchmarks.processes import running

CONTENDERS = {
    "SafeBOHB": ["benchmarks.peers.with_tune_resume"],
    "Ray's BOHB": ["benchmarks.peers.with_ray", "bohb"],
    "Ray's ASHA": ["benchmarks.peers.with_ray", "asha"],
    "Optuna": ["benchmarks.peers.with_optuna"],
}
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


@dataclass
class Run:
    """All times are in seconds since the first process was launched."""

    steps: list[dict]
    kills: list[float]
    exits: int  # how often the script ended by itself, which none has reason to do
    output: str

    def best_loss_at(self, times):
        """NaN before the first step."""
        best = np.fmin.accumulate([np.nan, *(step["loss"] for step in self.steps)])
        return best[np.searchsorted([step["time"] for step in self.steps], times, side="right")]

    @property
    def new_steps(self):
        return len({(step["config"], step["step"]) for step in self.steps})

    def wait_for_step_after(self, moment):
        return min((step["time"] - moment for step in self.steps if step["time"] > moment), default=np.inf)


def run_search(contender, seed, seconds, kills):
    with tempfile.TemporaryDirectory() as folder:
        (log := Path(folder, "steps.jsonl")).touch()
        environment = {**os.environ, **ONE_THREAD, STEP_LOG: str(log)}
        launches, exits, all_dead_at, started = 0, 0, [], time.time()
        with Path(folder, "output").open("w") as output:
            for end in [*kills, seconds]:
                while (left := started + end - time.time()) > 0:
                    # With its first seed again, a resumed sampler could repeat its configurations.
                    command = [sys.executable, "-m", *CONTENDERS[contender], folder, f"{seed}{launches:03d}"]
                    launches += 1
                    with (
                        running(command, env=environment, stdout=output, stderr=output) as process,
                        suppress(subprocess.TimeoutExpired),
                    ):
                        process.wait(left)
                        exits += 1
                all_dead_at.append(time.time() - started)
        steps = [json.loads(line) for line in log.read_text().splitlines()]
        steps = sorted(({**step, "time": step["time"] - started} for step in steps), key=lambda s: s["time"])
        return Run(steps, all_dead_at[:-1], exits, Path(folder, "output").read_text(errors="replace"))
