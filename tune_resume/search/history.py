"""Keeps each iteration in a trial's history once, as in a run that nothing disturbed."""

import math

from tune_resume.search.trials import Result
from tune_resume.search.tune_events import LogsRead


class LoggedHistory:
    """Follows the logs, and not the scheduler: after a kill, either of the two may be ahead."""

    def __init__(self) -> None:
        self._logged_up_to: dict[str, float] = {}
        self.should_log = True  # the result that was observed last

    def observe(self, trial_id: str, result: Result) -> None:
        """Of two results for one iteration the first stays in the log, as it does in the ranking."""
        iteration = result["training_iteration"]
        self.should_log = iteration > self._logged_up_to.get(trial_id, -math.inf)
        if self.should_log:
            self._logged_up_to[trial_id] = iteration

    def on_exploit(self, trial_id: str, iteration: int) -> None:
        """What follows another trial's checkpoint is new, even at a lower iteration."""
        self._logged_up_to[trial_id] = iteration

    def remember_logs(self, event: LogsRead) -> None:
        for trial_id, log in event.logs.items():
            if log.rows:
                self._logged_up_to[trial_id] = log.rows[-1]["training_iteration"]
        if saved := event.scheduler:
            for trial_id, exploit in saved.exploits.items():
                progress = saved.progress.get(trial_id)
                if progress and progress.highest == exploit.iteration:  # it has had no result since
                    self.on_exploit(trial_id, exploit.iteration)
