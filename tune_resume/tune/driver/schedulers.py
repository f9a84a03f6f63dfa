"""The three public schedulers."""

import inspect
import math
from numbers import Integral, Real
from typing import Any

from ray.tune.schedulers import HyperBandScheduler, TrialScheduler

from tune_resume.log import logger
from tune_resume.search.context import DriverOptions
from tune_resume.search.hyperband.policy import HyperBandPolicy
from tune_resume.search.hyperband.start_message import log_start
from tune_resume.search.hyperband.state import Settings
from tune_resume.search.wrapped_policy import WrappedPolicy
from tune_resume.tune.driver import spaces
from tune_resume.tune.driver.base_scheduler import BaseScheduler
from tune_resume.tune.driver.cluster import count_workers
from tune_resume.tune.driver.session import DriverSession, open_session
from tune_resume.tune.driver.suggester import Suggester
from tune_resume.tune.private.controller import Controller
from tune_resume.tune.private.run_arguments import current_arguments
from tune_resume.tune.private.schedulers import arguments_of


class SafeHyperBand(BaseScheduler):
    """HyperBand that survives dead workers, damaged checkpoints and a killed driver.

    It replaces Ray's `HyperBandScheduler`, and fills the same brackets in the same order.

    Args:
        time_attr: The result key that measures training. `max_t` and the rungs are in its units.
        metric: The result key to rank trials by. It may be given to `tune.run` or `TuneConfig` instead.
        mode: "min" or "max". It may be given there too.
        max_t: How long the best trials train. Raise it on a resume, and the finalists go on.
        reduction_factor: One trial in this many is promoted at each rung.
        stop_last_trials: Whether the best trials stop at `max_t`.
        on_restart: What to do with a trial that goes back to an earlier iteration. "restore" lets it
            catch up, "quarantine" stops it, and "raise" stops the search.
        min_t: No trial is judged before this. With None, the lowest rung is at about 1.
        seed: Makes the search repeatable: the same configurations and promotions, whatever the timing, the
            number of workers and the crashes. A searcher of your own needs its own seed too.
        parallelism: How many trials a search with a `seed` is planned to run at once. It is part of what
            fixes the search. With None, it is `max_concurrent_trials`, or what the cluster can run.
        verify_resume: Whether to check, once for the search, that a resume in a new process gives the same
            numbers. It takes up to four extra steps of the first trial's config, and warns if state is lost.
        step_timeout_s: A worker that takes longer than this over one step, or over a save or a restore, is
            killed, and its trial goes on from its checkpoint. With None, it is only named in a warning.

    Raises:
        ValueError: An argument is out of range, or the search starts with no metric or no mode.
        CannotResume: From `tune.run`, when a resume would not continue the search that was started.
        TrialRestarted: From `tune.run`, under `on_restart="raise"`.
        UnsupportedVersion: From `tune.run`, when the installed Ray lacks something that this needs.

    Example:
        >>> from ray import tune
        >>> from tune_resume import SafeHyperBand
        >>> scheduler = SafeHyperBand(max_t=27)
        >>> tune_config = tune.TuneConfig(scheduler=scheduler, metric="loss", mode="min", num_samples=50)
    """

    _name = "SafeHyperBand"  # in the journal, whatever a subclass is called
    _time_attr: str
    _max_t: int
    _reduction_factor: float
    _stop_last_trials: bool
    _min_t: int | None = None
    _parallelism: int | None = None

    def __init__(
        self,
        time_attr: str = "training_iteration",
        metric: str | None = None,
        mode: str | None = None,
        max_t: int = 81,
        reduction_factor: float = 3,
        stop_last_trials: bool = True,
        on_restart: str = "restore",
        *,
        min_t: int | None = None,
        seed: int | None = None,
        parallelism: int | None = None,
        verify_resume: bool = True,
        step_timeout_s: float | None = None,
    ) -> None:
        super().__init__(metric, mode, on_restart, verify_resume, step_timeout_s)
        if not (isinstance(max_t, Real) and max_t >= 1 and float(max_t).is_integer()):
            raise self._bad_argument("max_t", max_t, "a whole number, 1 or more")
        if not (isinstance(reduction_factor, Real) and 1.1 <= reduction_factor < math.inf):
            raise self._bad_argument("reduction_factor", reduction_factor, "a number, 1.1 or more")
        self._min_t = self._whole_number("min_t", min_t, lowest=1)
        if self._min_t and self._min_t > max_t:
            raise self._bad_argument("min_t", min_t, f"at most max_t, which is {max_t}")
        self._seed = self._whole_number("seed", seed, lowest=0)
        self._parallelism = self._whole_number("parallelism", parallelism, lowest=1)
        self._time_attr, self._max_t = time_attr, int(max_t)
        self._reduction_factor, self._stop_last_trials = float(reduction_factor), bool(stop_last_trials)

    def _whole_number(self, name: str, value: Any, lowest: int) -> int | None:
        if value is None:
            return None
        is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
        if isinstance(value, bool) or not is_whole or value < lowest:
            raise self._bad_argument(name, value, f"a whole number, {lowest} or more, or None")
        return int(value)

    def _open_session(
        self, controller: Controller, options: DriverOptions, suggester: Suggester
    ) -> DriverSession:
        if not (self._metric and self._mode):
            raise ValueError(
                f"{self._name} has metric={self._metric!r} and mode={self._mode!r}; it needs both. "
                "Pass them to the scheduler, to tune.run or to TuneConfig."
            )
        settings = Settings(
            self._name,
            self._time_attr,
            self._metric,
            self._mode,
            self._max_t,
            self._reduction_factor,
            self._stop_last_trials,
            self._min_t,
            self._seed,
            self._parallelism,
            suggester.sampler,
            searcher_space=None if spaces.order(current_arguments().space) else suggester.own_space,
        )
        trials = controller.tune_controller.get_trials()
        workers = count_workers(trials[0]) if trials else 1
        policy = HyperBandPolicy(settings, options, workers)
        session = open_session(controller, policy, suggester)
        if any(trial.restore_path for trial in session.trials.values()):
            logger.warning(
                "With restore=, every trial starts at that checkpoint's iteration and passes the rungs below "
                "it in one step. To start from its weights at iteration 0, use initialize_from."
            )
        log_start(policy.state, min(workers, options.max_concurrent))
        return session


class SafeBOHB(SafeHyperBand):
    """BOHB, made to survive dead workers, damaged checkpoints and a killed driver.

    It replaces Ray's `HyperBandForBOHB`. With no `search_alg` it samples as BOHB does, and it also works
    with `TuneBOHB` or any other searcher. Unlike `SafeHyperBand`, it fills the widest bracket first.

    Args:
        time_attr: The result key that measures training. `max_t` and the rungs are in its units.
        metric: The result key to rank trials by. It may be given to `tune.run` or `TuneConfig` instead.
        mode: "min" or "max". It may be given there too.
        max_t: How long the best trials train. Raise it on a resume, and the finalists go on.
        reduction_factor: One trial in this many is promoted at each rung.
        stop_last_trials: Whether the best trials stop at `max_t`.
        on_restart: "restore", "quarantine" or "raise", as for `SafeHyperBand`.
        min_t: No trial is judged before this, as with BOHB's `min_budget`.
        seed: Makes the search repeatable, as for `SafeHyperBand`.
        parallelism: How many trials a search with a `seed` is planned to run at once.
        verify_resume: Whether to check that a resume gives the same numbers, as for `SafeHyperBand`.
        step_timeout_s: After how long a frozen worker is replaced, as for `SafeHyperBand`.
        sampler: "bohb", or "random" to turn the model off. A searcher that you have set up comes first.

    Raises:
        ValueError: An argument is out of range, or the search starts with no metric or no mode.
        CannotResume: From `tune.run`, when a resume would not continue the search that was started.
        TrialRestarted: From `tune.run`, under `on_restart="raise"`.
        UnsupportedVersion: From `tune.run`, when the installed Ray lacks something that this needs.

    Example:
        >>> from ray import tune
        >>> from tune_resume import SafeBOHB
        >>> scheduler = SafeBOHB(max_t=27)
        >>> tune_config = tune.TuneConfig(scheduler=scheduler, metric="loss", mode="min", num_samples=50)
    """

    _name = "SafeBOHB"

    def __init__(
        self,
        time_attr: str = "training_iteration",
        metric: str | None = None,
        mode: str | None = None,
        max_t: int = 81,
        reduction_factor: float = 3,
        stop_last_trials: bool = True,
        on_restart: str = "restore",
        *,
        min_t: int | None = None,
        seed: int | None = None,
        parallelism: int | None = None,
        verify_resume: bool = True,
        step_timeout_s: float | None = None,
        sampler: str = "bohb",
    ) -> None:
        shape = (max_t, reduction_factor, stop_last_trials)
        super().__init__(
            time_attr,
            metric,
            mode,
            *shape,
            on_restart,
            min_t=min_t,
            seed=seed,
            parallelism=parallelism,
            verify_resume=verify_resume,
            step_timeout_s=step_timeout_s,
        )
        if sampler not in ("bohb", "random"):
            raise self._bad_argument("sampler", sampler, '"bohb" or "random"')
        self._sampler = sampler


class SafeScheduler(BaseScheduler):
    """Lets another Tune scheduler, such as ASHA, median stopping or PBT, survive restarts.

    The scheduler is saved with the search. It is told each result once, and none that is replayed.

    Args:
        inner: The scheduler. For HyperBand and BOHB, use `SafeHyperBand` or `SafeBOHB` alone.
        on_restart: "restore", "quarantine" or "raise", as for `SafeHyperBand`.
        verify_resume: Whether to check that a resume gives the same numbers, as for `SafeHyperBand`.
        step_timeout_s: After how long a frozen worker is replaced, as for `SafeHyperBand`.

    Raises:
        ValueError: `inner` is not a scheduler that can be wrapped, or another argument is out of range.
        CannotResume: From `tune.run`, when a resume would not continue the search that was started.
        TrialRestarted: From `tune.run`, under `on_restart="raise"`.
        UnsupportedVersion: From `tune.run`, when the installed Ray lacks something that this needs.

    Example:
        >>> from ray import tune
        >>> from ray.tune.schedulers import ASHAScheduler
        >>> from tune_resume import SafeScheduler
        >>> scheduler = SafeScheduler(ASHAScheduler(max_t=27))
        >>> tune_config = tune.TuneConfig(scheduler=scheduler, metric="loss", mode="min", num_samples=50)
    """

    def __init__(
        self,
        inner: TrialScheduler,
        on_restart: str = "restore",
        *,
        verify_resume: bool = True,
        step_timeout_s: float | None = None,
    ) -> None:
        if not isinstance(inner, TrialScheduler):
            raise self._bad_argument("inner", inner, "a Tune scheduler, such as ASHAScheduler()")
        if isinstance(inner, (HyperBandScheduler, BaseScheduler)):
            expected = "another kind; use SafeBOHB or SafeHyperBand alone"
            raise self._bad_argument("inner", type(inner).__name__, expected)
        super().__init__(None, None, on_restart, verify_resume, step_timeout_s)
        self._inner, self._arguments = inner, arguments_of(inner)

    @property
    def metric(self) -> str | None:
        return self._inner.metric

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        self._prepare_run()
        setter = self._inner.set_search_properties
        try:
            inspect.signature(setter).bind(metric, mode, **spec)
        except TypeError:  # Ray still accepts the older signature, which has no `spec`
            spec = {}
        return bool(setter(metric, mode, **spec))

    def debug_string(self) -> str:
        return f"{super().debug_string()}. {self._inner.debug_string()}"

    def _open_session(
        self, controller: Controller, options: DriverOptions, suggester: Suggester
    ) -> DriverSession:
        settings = {
            "time_attr": "training_iteration",
            **self._arguments,
            "scheduler": "SafeScheduler",
            "inner": type(self._inner).__name__,
            "metric": self._inner.metric,
            "mode": arguments_of(self._inner).get("mode"),  # Ray may have set it since
        }
        return open_session(controller, WrappedPolicy(settings, options), suggester, self._inner)
