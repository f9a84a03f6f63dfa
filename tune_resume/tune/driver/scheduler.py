"""What the three schedulers share: Ray's interface, in front of one `Run` for each search."""

from __future__ import annotations

from typing import Any

from ray import tune
from ray.tune.experiment import Trial
from ray.tune.result import DEFAULT_METRIC
from ray.tune.schedulers import TrialScheduler

from tune_resume.search.restarts import MODES
from tune_resume.tune.driver.resume import start
from tune_resume.tune.driver.run import Run
from tune_resume.tune.driver.sigterm import Preemption
from tune_resume.tune.private import internals


def require(scheduler: object, name: str, value: object, holds: bool, expected: str) -> None:
    if not holds:
        raise ValueError(f"{type(scheduler).__name__} got {name}={value!r}; it must be {expected}.")


class GuardedScheduler(TrialScheduler):
    _supports_buffered_results = False

    def __init__(self, metric: str | None, mode: str | None, on_restart: str) -> None:
        super().__init__()
        require(self, "mode", mode, mode in (None, "min", "max"), '"min" or "max"')
        require(self, "on_restart", on_restart, on_restart in MODES, '"restore", "quarantine" or "raise"')
        self._metric, self._mode, self._on_restart = metric, mode, on_restart
        self._run: Run | None = None
        Preemption.note_users_handler()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_run": None}

    def _new_run(self, controller: internals.Controller) -> Run:
        raise NotImplementedError

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        if any(own and given and own != given for own, given in ((self._metric, metric), (self._mode, mode))):
            return False
        self._mode = self._mode or mode
        self._metric = self._metric or metric or (self._mode and DEFAULT_METRIC)
        return True

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        raw = internals.unwrap_controller(tune_controller)
        if self._run is None or self._run.ray.raw is not raw:
            self._run = self._new_run(internals.Controller(raw))
            self._run.ray.add_callback(_Events(self._run))
            # While Ray loads its snapshot it swallows exceptions, so a resume starts later, in `setup`.
            if internals.Request.current().constructed:
                start(self._run)
        elif self._run.is_open and trial.trial_id not in self._run.trials:
            self._run.admit(trial)

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        assert self._run
        return self._run.on_result(trial, result)

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        return self._run.choose() if self._run and self._run.is_open else None

    def on_trial_error(self, tune_controller: Any, trial: Trial, *_: object) -> None:
        """Ray skips these three calls for some endings, so the run follows statuses instead."""

    on_trial_complete = on_trial_remove = on_trial_error

    def debug_string(self) -> str:
        counts = f": {len(self._run.ledger.unfinished)} trials unfinished" if self._run else ""
        return f"Using {type(self).__name__}{counts}"


class _Events(tune.Callback):
    """Ray tells callbacks of more than it tells schedulers."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def setup(self, **_: Any) -> None:
        start(self._run)

    def on_trial_start(self, trial: Trial, **_: Any) -> None:
        self._run.on_start(trial)

    def on_trial_result(self, trial: Trial, result: dict[str, Any], **_: Any) -> None:
        self._run.on_logged(trial, result)

    def on_checkpoint(self, trial: Trial, checkpoint: Any, **_: Any) -> None:
        self._run.on_checkpoint(trial, checkpoint)

    def on_trial_save(self, trial: Trial, **_: Any) -> None:
        self._run.on_saved(trial)

    def on_trial_recover(self, trial: Trial, **_: Any) -> None:
        self._run.on_retry(trial)

    def on_step_end(self, **_: Any) -> None:
        self._run.on_step_end()

    def on_experiment_end(self, **_: Any) -> None:
        self._run.close()
