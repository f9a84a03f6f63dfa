"""Suggests `reuse_actors`, once, when workers spend more time starting than training."""

import time

from tune_resume.log import logger


class StartupHint:
    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._since = time.monotonic()
        self._starts = self._workers = 0
        self._training_s = 0.0

    def on_result(self, step_s: float) -> None:
        self._training_s += step_s

    def on_trial_start(self, running: int) -> None:
        self._starts += 1
        self._workers = max(self._workers, running)
        worker_s = self._workers * (time.monotonic() - self._since)
        has_seen_enough = self._starts >= 3 * self._workers + 3
        if self._enabled and has_seen_enough and self._training_s < worker_s / 2:
            self._enabled = False
            logger.info(
                "Workers have trained for %.0f%% of the time, and every pause starts a new process. "
                "Pass reuse_actors=True; a ResumableTrainable or a function needs no other change.",
                100 * self._training_s / worker_s,
            )
