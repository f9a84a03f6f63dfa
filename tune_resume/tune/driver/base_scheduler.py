"""What the three schedulers share: Ray's scheduler and callback interfaces, in front of a `DriverSession`."""

from collections.abc import Callable
from numbers import Real
from typing import Any

from ray import tune
from ray.tune.experiment import Trial
from ray.tune.result import DEFAULT_METRIC
from ray.tune.schedulers import TrialScheduler

from tune_resume.search.context import DriverOptions
from tune_resume.search.restarts import ON_RESTART_MODES
from tune_resume.tune.driver.callbacks import FilteredCallbacks, with_json_logger
from tune_resume.tune.driver.check_runner import LIMIT_VARIABLE
from tune_resume.tune.driver.environment import seconds_from_environment
from tune_resume.tune.driver.session import DriverSession
from tune_resume.tune.driver.sigterm import GRACE_VARIABLE, SigtermHandler
from tune_resume.tune.driver.suggester import Suggester
from tune_resume.tune.private import time_budget
from tune_resume.tune.private.controller import Controller, unwrap
from tune_resume.tune.private.globs import escape_folder_names
from tune_resume.tune.private.run_arguments import (
    is_loading_snapshot,
    search_algorithm_of_run,
    was_given_a_searcher,
)
from tune_resume.tune.private.searchers import concurrency_cap


class BaseScheduler(TrialScheduler):
    """`tuner.pkl` stores the attributes, and a restore does not run `__init__`.

    So the attributes keep their names, and a new one needs a default on the class.
    """

    _verify_resume = True
    _step_timeout_s: float | None = None
    _seed: int | None = None
    _sampler = "random"
    _suggester: Suggester | None = None

    def __init__(
        self,
        metric: str | None,
        mode: str | None,
        on_restart: str,
        verify_resume: bool,
        step_timeout_s: float | None,
    ) -> None:
        super().__init__()
        if mode not in (None, "min", "max"):
            raise self._bad_argument("mode", mode, '"min" or "max"')
        if on_restart not in ON_RESTART_MODES:
            raise self._bad_argument("on_restart", on_restart, '"restore", "quarantine" or "raise"')
        if verify_resume not in (True, False):
            raise self._bad_argument("verify_resume", verify_resume, "True or False")
        if step_timeout_s is not None:
            is_number = isinstance(step_timeout_s, Real) and not isinstance(step_timeout_s, bool)
            if not (is_number and step_timeout_s > 0):
                raise self._bad_argument("step_timeout_s", step_timeout_s, "seconds above 0, or None")
            self._step_timeout_s = float(step_timeout_s)
        self._metric, self._mode, self._on_restart = metric, mode, on_restart
        self._verify_resume = bool(verify_resume)
        self._run: _SessionCallback | None = None
        SigtermHandler.note_users_handler()

    def _bad_argument(self, name: str, value: object, expected: str) -> ValueError:
        return ValueError(f"{type(self).__name__} got {name}={value!r}; it must be {expected}.")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_run": None, "_suggester": None}

    def _open_session(
        self, controller: Controller, options: DriverOptions, suggester: Suggester
    ) -> DriverSession:
        raise NotImplementedError

    @property
    def _driver_session(self) -> DriverSession | None:
        return self._run.session if self._run else None

    @property
    def metric(self) -> str | None:
        return self._metric

    @property
    def supports_buffered_results(self) -> bool:
        return False

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        self._prepare_run()
        for own, given in ((self._metric, metric), (self._mode, mode)):
            if own and given and own != given:
                return False
        self._mode = self._mode or mode
        self._metric = self._metric or metric
        if self._mode and not self._metric:
            self._metric = DEFAULT_METRIC
        return True

    def _prepare_run(self) -> None:
        """Ray calls `set_search_properties` before it makes a trial or loads a snapshot."""
        escape_folder_names()
        self._prepare_suggester(search_algorithm_of_run())

    def _prepare_suggester(self, algorithm: Any) -> None:
        if algorithm is not None:
            wants_model = self._sampler == "bohb" and not was_given_a_searcher()
            self._suggester = Suggester(algorithm, self._seed, wants_model)

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        if self._run is None or self._run.controller.tune_controller is not unwrap(tune_controller):
            self._attach_to(Controller(tune_controller))
        elif (session := self._driver_session) and session.is_open and trial.trial_id not in session.trials:
            session.on_trial_added(trial)

    def _attach_to(self, controller: Controller) -> None:
        def open_session() -> DriverSession:
            experiment = controller.experiment
            options = DriverOptions(
                str(experiment),
                self._on_restart,
                storage_can_append=experiment.backend.can_append,
                verify_resume=self._verify_resume,
                check_limit_s=seconds_from_environment(LIMIT_VARIABLE, DriverOptions.check_limit_s),
                max_concurrent=concurrency_cap(controller.tune_controller.search_alg),
                step_timeout_s=self._step_timeout_s,
                time_budget_s=time_budget.take_over(controller.tune_controller),
                grace_s=seconds_from_environment(GRACE_VARIABLE, DriverOptions.grace_s),
            )
            algorithm = controller.tune_controller.search_alg
            if self._suggester is None or self._suggester.algorithm is not algorithm:
                self._prepare_suggester(algorithm)  # a subclass has overridden `set_search_properties`
            assert self._suggester
            self._suggester.stop_redirecting()
            return self._open_session(controller, options, self._suggester)

        self._run = _SessionCallback(controller, open_session)
        # Last, so that the loggers have written a result by the time that it is called.
        callbacks = [*with_json_logger(controller.callbacks), self._run]
        controller.replace_callbacks(FilteredCallbacks(callbacks, self._run.should_log))
        # While Ray loads its snapshot it swallows exceptions, so a resume opens when Ray calls `setup`.
        if not is_loading_snapshot():
            self._run.setup()

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        assert self._driver_session
        return self._driver_session.on_result(trial, result)

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        session = self._driver_session
        return session.choose_trial() if session and session.is_open else None

    def on_trial_error(self, tune_controller: Any, trial: Trial, *_: object) -> None:
        """Ray skips these three calls for some endings, so the session follows statuses instead."""

    on_trial_complete = on_trial_remove = on_trial_error

    def debug_string(self) -> str:
        if session := self._driver_session:
            return f"Using {type(self).__name__}: {len(session.coordinator.state.unfinished)} unfinished"
        return f"Using {type(self).__name__}"


class _SessionCallback(tune.Callback):
    """Ray tells callbacks of more than it tells schedulers."""

    def __init__(self, controller: Controller, open_session: Callable[[], DriverSession]) -> None:
        self.controller, self._open_session = controller, open_session
        self.session: DriverSession | None = None

    @property
    def _opened(self) -> DriverSession:
        assert self.session
        return self.session

    def setup(self, **_: Any) -> None:
        self.session = self._open_session()

    def on_trial_start(self, trial: Trial, **_: Any) -> None:
        self._opened.on_trial_started(trial)

    def should_log(self, trial: Trial, result: dict[str, Any]) -> bool:
        return self._opened.should_log(trial, result)

    def on_trial_result(self, trial: Trial, result: dict[str, Any], **_: Any) -> None:
        self._opened.on_result_logged(trial, result)

    def on_checkpoint(self, trial: Trial, checkpoint: Any, **_: Any) -> None:
        self._opened.on_checkpoint(trial, checkpoint)

    def on_trial_save(self, trial: Trial, **_: Any) -> None:
        self._opened.on_save_ended(trial)

    def on_trial_recover(self, trial: Trial, **_: Any) -> None:
        self._opened.on_trial_retried(trial)

    def on_step_end(self, **_: Any) -> None:
        self._opened.on_step_end()

    def on_experiment_end(self, **_: Any) -> None:
        if self.session:
            self.session.close()
