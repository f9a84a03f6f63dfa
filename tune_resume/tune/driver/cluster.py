"""How many trials the cluster can run at once."""

import math
import os
import time

import ray
from ray.tune.experiment import Trial

REFRESH_S = 5.0
PENDING_VARIABLE = "TUNE_MAX_PENDING_TRIALS_PG"


def count_workers(trial: Trial) -> int:
    """For trials of this one's size. At least 1, since a cluster may scale up from nothing."""
    total, needed = ray.cluster_resources(), trial.placement_group_factory.required_resources
    fits = [total.get(name, 0) / amount for name, amount in needed.items() if amount]
    return max(1, int(min(fits, default=1) + 1e-6))


class WantedWorkers:
    """How many trials should have or be waiting for a worker. It follows a cluster that grows."""

    def __init__(self) -> None:
        self._count, self._counted_at = 1, -math.inf

    def count(self, trial: Trial | None) -> int:
        if trial and time.monotonic() - self._counted_at > REFRESH_S:
            pending = os.environ.get(PENDING_VARIABLE, "")  # Ray's way to drive its autoscaler
            self._count = count_workers(trial) + (int(pending) if pending.isdigit() else 0)
            self._counted_at = time.monotonic()
        return self._count
