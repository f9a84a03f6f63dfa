"""Every private name of Ray's that the package uses. A missing one is an error before any trial starts."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any, Protocol

import ray
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import AsyncHyperBandScheduler
from ray.tune.search import BasicVariantGenerator, ConcurrencyLimiter, SearchGenerator
from ray.tune.utils import flatten_dict

from tune_resume.errors import UnsupportedVersion
from tune_resume.log import logger
from tune_resume.storage.layout import POOL
from tune_resume.storage.path import StoragePath
from tune_resume.storage.records import to_json
from tune_resume.trial.progress import Progress

TESTED = ((2, 44), (2, 61))


def _unsupported(missing: object) -> UnsupportedVersion:
    oldest, newest = (".".join(map(str, version)) for version in TESTED)
    return UnsupportedVersion(
        f"Ray {ray.__version__} lacks what tune_resume needs: {missing}. Nothing was started. "
        f"Install a Ray from {oldest} to {newest}, or a newer tune_resume."
    )


try:
    from ray._private.state import actors
    from ray.train._internal.session import _FutureTrainingResult, _TrainingResult, get_session
    from ray.tune.schedulers.util import _set_search_properties_backwards_compatible
except ImportError as error:
    raise _unsupported(error) from error


@functools.cache
def _warn_if_untested() -> None:
    if tuple(map(int, ray.__version__.split(".")[:2])) > TESTED[1]:
        logger.warning("Ray %s is newer than the newest tested one, %d.%d.", ray.__version__, *TESTED[1])


def _require(owner: object, names: str) -> None:
    if missing := [name for name in names.split() if not hasattr(owner, name)]:
        raise _unsupported(", ".join(f"{type(owner).__name__}.{name}" for name in missing))


def _callers(name: str) -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_name == name and frame.f_globals.get("__name__", "").startswith("ray.tune."):
            yield frame
        frame = frame.f_back


# Checkpoints


def is_training_result(value: object) -> bool:
    return isinstance(value, _TrainingResult)


def training_result(checkpoint: StoragePath | None, metrics: dict[str, Any]) -> Any:
    return _TrainingResult(checkpoint and tune.Checkpoint(checkpoint.path, checkpoint.fs), metrics)


def path_of(checkpoint: Any) -> StoragePath:
    """From a path, a URI, a `Checkpoint`, or what `save` returned."""
    checkpoint = checkpoint.checkpoint if is_training_result(checkpoint) else checkpoint
    if not hasattr(checkpoint, "filesystem"):
        return StoragePath.at(checkpoint)
    place = StoragePath(checkpoint.filesystem, checkpoint.path)
    return StoragePath.at(place.path) if place.is_local else place


def is_pending_save(value: object) -> bool:
    return isinstance(value, _FutureTrainingResult)


def finished_save(pending: Any) -> Any:
    """The `Checkpoint` of a save that PBT asked for, or None while it is under way or if it failed."""
    try:
        return ray.get(pending.future, timeout=0).checkpoint
    except ray.exceptions.RayError:
        return None


# In the worker

COUNTERS = {"time_total_s": "_time_total", "timesteps_total": "_timesteps_total"}
COUNTERS |= {"episodes_total": "_episodes_total"}
LATE_TRAINABLE_ATTRIBUTES = {"_monitor"}  # Ray sets these after `setup`


def check_trainable(trainable: Any) -> None:
    _require(trainable, " ".join(["_storage _iteration _last_result _restored", *COUNTERS.values()]))


def trial_places(trainable: Any) -> tuple[StoragePath | None, StoragePath | None]:
    """The trial's folder and the experiment's pool. Neither exists for a trainable run by hand."""
    if not (storage := trainable._storage):
        return None, None
    folder = StoragePath(storage.storage_filesystem, storage.trial_fs_path)
    return folder, folder.parent / POOL


def highest_number(trainable: Any) -> int:
    return int(trainable._storage.current_checkpoint_index)


def persist_artifacts(trainable: Any) -> None:
    storage = trainable._storage
    storage.persist_artifacts(force=storage.sync_config.sync_artifacts_on_checkpoint)


def progress_of(trainable: Any) -> Progress:
    counters = {key: getattr(trainable, name) for key, name in COUNTERS.items()}
    return Progress(trainable._iteration, counters, trainable._last_result)


def progress_in(pointer: Any) -> Progress:
    """What Ray's records say of a checkpoint."""
    metrics = pointer.metrics if is_training_result(pointer) else {}
    return Progress(
        metrics.get("training_iteration", 0), {key: metrics.get(key) for key in COUNTERS}, metrics
    )


def set_progress(trainable: Any, progress: Progress) -> None:
    for key, name in COUNTERS.items():
        setattr(trainable, name, progress.counters.get(key))
    trainable._time_total = trainable._time_total or 0.0
    trainable._iteration, trainable._last_result = progress.iteration, progress.result
    trainable._time_since_restore = trainable._timesteps_since_restore = 0
    trainable._iterations_since_restore, trainable._restored = 0, True


def reissue(trainable: Any, result: dict[str, Any]) -> dict[str, Any]:
    trainable._last_result = {**result, "config": trainable.config}
    return trainable._last_result


def made_here(actor: Any) -> bool:
    """Whether this process made the actor, and did not detach it."""
    _require(actor, "_ray_original_handle _actor_id __ray_call__")
    return bool(actor._ray_original_handle) and not actors(actor._actor_id.hex()).get("IsDetached")


def call_in(actor: Any, function: Any, *arguments: Any) -> Any:
    """Runs `function(instance, *arguments)` in the actor's process."""
    return actor.__ray_call__.remote(function, *arguments)


class FunctionTrial:
    """The trial that the calling function trainable belongs to."""

    def __init__(self, trainable: Any) -> None:
        self._trainable, self._session = trainable, get_session()
        _require(self._session, "loaded_checkpoint _report_training_result")
        self.trial_id, self.config = trainable.trial_id, copy.deepcopy(trainable.config)
        self.folder, self.pool = trial_places(trainable)
        self.pointer = self._session.loaded_checkpoint and path_of(self._session.loaded_checkpoint)
        self.highest_number = highest_number(trainable)

    @classmethod
    def current(cls) -> FunctionTrial | None:
        frame = next(_callers("_trainable_func"), None)
        return cls(frame.f_locals["self"]) if frame else None

    def report(self, result: dict[str, Any], checkpoint: StoragePath | None) -> None:
        """As `tune.report`, for a checkpoint that is in storage already."""
        vars(self._session).pop("report", None)  # see `report_later`
        if checkpoint:
            persist_artifacts(self._trainable)
        metrics = {**result, "checkpoint_dir_name": checkpoint and checkpoint.name}
        self._session._report_training_result(training_result(checkpoint, metrics))

    def report_later(self, result: dict[str, Any]) -> None:
        """Just before the function's next report, which Ray makes for it when it returns. Told now, Ray
        might stop the trial while an exception is still on its way out, and the error would be lost."""

        def report_both(*args: Any, **kwargs: Any) -> None:
            self.report(result, None)
            self._session.report(*args, **kwargs)

        self._session.report = report_both


# In the driver


@dataclass(frozen=True)
class Request:
    """What `tune.run` was asked for. Ray tells a scheduler none of it."""

    constructed: bool  # false while Ray is still loading its snapshot
    resume: bool
    or_start: bool  # resume="AUTO"
    retries_errored: bool
    skips_unfinished: bool
    num_samples: int
    experiments: int

    @classmethod
    def current(cls) -> Request:
        names = next((frame.f_locals for frame in _callers("run") if "resume_config" in frame.f_locals), None)
        if names is None:
            raise _unsupported("resume_config in tune.run")
        config, experiments = names["resume_config"], names["experiments"]
        return cls(
            constructed="runner" in names,
            resume=config is not None,
            or_start=str(names["resume"]).startswith("AUTO"),
            retries_errored=config is not None and config.errored != config.ResumeType.SKIP,
            skips_unfinished=config is not None and config.unfinished == config.ResumeType.SKIP,
            num_samples=experiments[0].spec.get("num_samples", 1),
            experiments=len(experiments),
        )


class Listener(Protocol):
    def status_changed(self, trial: Trial) -> None: ...
    def task_failed(self, trial: Trial, error: Exception) -> bool: ...
    def wants_metric_check(self) -> bool: ...


def unwrap_controller(given: Any) -> Any:
    return vars(given).get("_tune_controller", given)


class Controller:
    """Ray's `TuneController`, as far as a scheduler needs more of it than Ray offers."""

    def __init__(self, raw: Any) -> None:
        _warn_if_untested()
        _require(
            raw,
            "_storage _callbacks _search_alg _checkpoint_manager _session_str _actor_cache _reuse_actors "
            "_pending_trials _running_trials _resetting_trials _live_trials _fail_fast _has_errored "
            "_queued_trial_decisions _cached_trial_decisions _set_trial_status _trial_task_failure "
            "_unstage_trial_with_resources _validate_result_metrics _schedule_trial_save _wrapped "
            "_mark_trial_to_checkpoint _trial_to_actor _actor_manager _started_actors _max_pending_trials "
            "_maybe_reuse_cached_actor _maybe_update_trial_queue _schedule_trial_pause",
        )
        _require(raw._callbacks, "_callbacks")
        _require(raw._checkpoint_manager, "_storage _sync_every_n_trial_checkpoints")
        _require(raw._actor_cache, "increase_max")
        self.raw = raw
        self.experiment = StoragePath(raw._storage.storage_filesystem, raw._storage.experiment_fs_path)
        self._reserved: tuple[Any, int] = (None, 0)

    @property
    def staging(self) -> Path:
        return Path(self.raw._storage.experiment_driver_staging_path)

    @property
    def session(self) -> str:
        """The time stamp in the names of this driver's snapshot files."""
        return str(self.raw._session_str)

    @property
    def running(self) -> int:
        return len(self.raw._running_trials)

    @property
    def active(self) -> int:
        return self.running + len(self.raw._pending_trials)

    @property
    def reuses_actors(self) -> bool:
        return bool(self.raw._reuse_actors)

    @property
    def fails_fast(self) -> bool:
        return bool(self.raw._fail_fast)

    @property
    def failed_fast(self) -> bool:
        return self.fails_fast and self.raw._has_errored

    def for_scheduler(self) -> Any:
        return self.raw._wrapped()

    def add_callback(self, callback: tune.Callback) -> None:
        """Last, so that the loggers have written a result by the time that it is called."""
        self.raw._callbacks._callbacks = [*self.raw._callbacks._callbacks, callback]

    def replace_search(self, search: Any) -> None:
        self.raw._search_alg = search

    def replace_syncer(self, syncer: Any) -> None:
        manager = self.raw._checkpoint_manager
        manager._storage = copy.copy(manager._storage)  # the original goes to the workers
        manager._storage.syncer = syncer
        # Ray forces a snapshot before `num_to_keep` can outdate the last. The journal knows every save.
        manager._sync_every_n_trial_checkpoints = None

    def listen(self, listener: Listener) -> None:
        """By a subclass: whatever is set on the controller itself would go into the snapshot."""

        class Listened(type(self.raw)):  # type: ignore[misc]
            def _set_trial_status(self, trial: Trial, status: str) -> None:
                super()._set_trial_status(trial, status)
                listener.status_changed(trial)

            def _trial_task_failure(self, trial: Trial, exception: Exception) -> None:
                # A worker that dies during a reset is reported twice, and Ray retries neither that nor
                # an exception in a reset.
                if getattr(trial.temporary_state, "last_failure", None) is exception:
                    return
                trial.temporary_state.last_failure = exception
                if trial in self._resetting_trials:
                    self._resetting_trials.remove(trial)
                    if trial.status == Trial.PENDING:
                        self._set_trial_status(trial, Trial.RUNNING)
                        self._unstage_trial_with_resources(trial)
                if not listener.task_failed(trial, exception):
                    trial.run_metadata.num_failures -= 1
                self._queued_trial_decisions.pop(trial.trial_id, None)
                super()._trial_task_failure(trial, exception)

            def _schedule_trial_pause(self, trial: Trial, should_checkpoint: bool = True) -> None:
                # Synchronous PBT pauses a trial that may be saving. Ray would then stop it for good after
                # its next save, and the abandoned save could land on top of the exploit.
                if trial.is_saving and not should_checkpoint:
                    ray.wait([trial.temporary_state.saving_to.future])
                    trial.temporary_state.saving_to = None
                    self._cached_trial_decisions.pop(trial.trial_id, None)
                super()._schedule_trial_pause(trial, should_checkpoint)

            # Ray allows a searcher one pending trial, and discards that trial's starting process whenever
            # another worker comes free. With steps shorter than a start-up, no second worker ever starts.
            def _is_starting(self, trial: Trial) -> bool:
                actor = self._trial_to_actor.get(trial)
                return self._actor_manager.is_actor_started(actor) and actor not in self._started_actors

            def _maybe_reuse_cached_actor(self, trial: Trial) -> bool:
                return not self._is_starting(trial) and super()._maybe_reuse_cached_actor(trial)

            def _maybe_update_trial_queue(self) -> None:
                starting = sum(map(self._is_starting, self._pending_trials))
                self._max_pending_trials += starting
                try:
                    super()._maybe_update_trial_queue()
                finally:
                    self._max_pending_trials -= starting

            def _validate_result_metrics(self, result: dict[str, Any]) -> None:
                if listener.wants_metric_check():
                    super()._validate_result_metrics(result)

        self.raw.__class__ = Listened

    def forget_last_driver(self) -> None:
        """Its queued PAUSE would fire mid-rung, and its error would trip `fail_fast` again."""
        self.raw._queued_trial_decisions.clear()
        self.raw._cached_trial_decisions.clear()
        self.raw._has_errored = False

    def set_status(self, trial: Trial, status: str) -> None:
        """For a trial that has no worker."""
        self.raw._set_trial_status(trial, status)
        (self.raw._live_trials.discard if trial.is_finished() else self.raw._live_trials.add)(trial)
        self.raw._mark_trial_to_checkpoint(trial)

    def save(self, trial: Trial) -> None:
        """Ray holds back its decision on the current result until the save is done."""
        self.raw._schedule_trial_save(trial)

    def reserve_actors(self, resources: Any, count: int) -> None:
        """Keep idle workers for later rungs. Ray keeps only as many as there are trials ready to start."""
        if self.reuses_actors and self._reserved != (resources, count):
            if self._reserved[1]:
                self.raw._actor_cache.increase_max(self._reserved[0], -self._reserved[1])
            self.raw._actor_cache.increase_max(resources, count)
            self._reserved = (resources, count)

    def trial_from(self, state: tuple[str, str]) -> Trial:
        """A trial that the snapshot lacks, from `Trial.get_json_state`."""
        trial = Trial.from_json_state(state[0])
        trial.restore_run_metadata(state[1])
        self.house(trial)
        return trial

    def house(self, trial: Trial) -> None:
        """Put a trial in today's folder. A restored searcher makes its trials where the search began."""
        storage = copy.copy(self.raw._storage)
        storage.trial_dir_name = trial.storage.trial_dir_name
        trial.storage = storage  # it has no checkpoints to move yet
        trial.init_local_path()  # fixes its folder's name, which holds the clock


def last_result(trial: Trial) -> dict[str, Any]:
    """`Trial.last_result` would wait for the worker if there is none yet."""
    return dict(trial.run_metadata.last_result)


def known_checkpoints(trial: Trial) -> list[Any]:
    return list(trial.run_metadata.checkpoint_manager._checkpoint_results)


def point_at(trial: Trial, checkpoint: Any) -> None:
    """Make a training result, or None, the one that the trial is restored from."""
    trial.run_metadata.checkpoint_manager._latest_checkpoint_result = checkpoint
    trial.run_metadata.invalidate_cache()


def forget_checkpoints(trial: Trial, gone: Iterable[Any]) -> None:
    manager, gone = trial.run_metadata.checkpoint_manager, list(gone)
    manager._checkpoint_results = left = [known for known in known_checkpoints(trial) if known not in gone]
    latest = manager.latest_checkpoint_result
    point_at(trial, max(left, key=lambda k: k.checkpoint.path, default=None) if latest in gone else latest)


# Schedulers and searchers


def set_search_properties(scheduler: Any, metric: str | None, mode: str | None, spec: dict[str, Any]) -> bool:
    setter = scheduler.set_search_properties
    return bool(_set_search_properties_backwards_compatible(setter, metric, mode, **spec))


def arguments_of(scheduler: Any) -> dict[str, Any]:
    """Its plain attributes. In a scheduler that has not run yet, those are its arguments."""
    found = {n.lstrip("_"): v for n, v in vars(scheduler).items() if type(v) in (bool, int, float, str)}
    if isinstance(scheduler, AsyncHyperBandScheduler):
        found["rungs"] = str([[float(at) for at, _ in bracket._rungs] for bracket in scheduler._brackets])
    if mutations := getattr(scheduler, "_hyperparam_mutations", None):
        ranges = {name: getattr(how, "domain_str", how) for name, how in flatten_dict(mutations).items()}
        found["hyperparam_mutations"] = str(to_json(ranges))
    return found


def searchers_in(search: Any) -> Iterator[Any]:
    """The search algorithm and each searcher that it wraps, outermost first."""
    while search is not None:
        yield search
        search = getattr(search, "searcher", None)


def _limits(search: Any) -> Iterator[tuple[Any, str]]:
    for searcher in searchers_in(search):
        if isinstance(searcher, (BasicVariantGenerator, ConcurrencyLimiter)):
            yield searcher, "max_concurrent"
        elif hasattr(searcher, "bohber"):
            yield searcher, "_max_concurrent"


def concurrency_cap(search: Any) -> int:
    return min((getattr(*limit) or sys.maxsize for limit in _limits(search)), default=sys.maxsize)


@contextmanager
def uncapped(search: Any) -> Iterator[None]:
    """Ray's caps count paused trials too, so a rung would never fill."""
    caps = [(owner, name, getattr(owner, name)) for owner, name in _limits(search)]
    for owner, name, _ in caps:
        setattr(owner, name, sys.maxsize)
    try:
        yield
    finally:
        for cap in caps:
            setattr(*cap)


def reopen_in_searcher(search: Any, trial: Trial) -> bool:
    """Let a searcher learn from a trial that it was told had failed. Only `TuneBOHB` can."""
    *_, innermost = searchers_in(search)
    if hasattr(innermost, "bohber"):
        innermost.trial_to_params[trial.trial_id] = dict(trial.evaluated_params)
    return hasattr(innermost, "bohber")


def extend_search(search: Any, num_samples: int) -> None:
    """Ray ignores `num_samples` on a resume."""
    if isinstance(search, SearchGenerator):
        search._total_samples = max(search._total_samples, num_samples)
    elif isinstance(search, BasicVariantGenerator) and len(search._iterators) == 1:
        [samples] = search._iterators
        if (extra := num_samples - samples.num_samples) > 0:
            search._total_samples += extra * (search._total_samples // samples.num_samples)
            samples.num_samples += extra
            samples.num_samples_left += extra
            search.set_state({"_finished": False})
