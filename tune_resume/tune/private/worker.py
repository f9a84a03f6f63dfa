"""The private parts of Ray that a trial's process needs: its folder, counters, session and actors."""

from __future__ import annotations

import copy
import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ray import tune
from ray._private.state import actors
from ray.train._internal.session import get_session

from tune_resume.storage.layout import POOL
from tune_resume.storage.path import StoragePath
from tune_resume.trial.progress import Progress
from tune_resume.tune.private import names
from tune_resume.tune.private.checkpoints import is_training_result, path_of, training_result
from tune_resume.tune.private.frames import ray_frames

# Each total's key in a result, and the attribute of a Trainable that holds it.
COUNTERS = {
    "time_total_s": "_time_total",
    "timesteps_total": "_timesteps_total",
    "episodes_total": "_episodes_total",
}
SINCE_RESTORE_COUNTERS = ("_time_since_restore", "_timesteps_since_restore", "_iterations_since_restore")
ACTOR_ATTRIBUTE_PREFIX = "__ray"  # of the attributes that Ray adds to an actor's instance
ACTOR_CALL_METHOD = "__ray_call__"  # every actor has it; it runs a given function
WORKERS_KEY = "ray_train_workers"  # in the results of a trial that has workers of its own to free


@functools.cache
def constructor_attributes() -> frozenset[str]:
    """The attributes that `Trainable.__init__` assigns, some of them after it has called `setup`.

    They are read from its code. Comparing an instance before and after would also catch what the
    constructor of a user's mixin assigns, which must be saved.
    """
    instructions = dis.get_instructions(inspect.unwrap(tune.Trainable.__init__))
    return frozenset(instruction.argval for instruction in instructions if instruction.opname == "STORE_ATTR")


def trial_folder_and_pool(trainable: Any) -> tuple[StoragePath | None, StoragePath | None]:
    """Both are None for a trainable that is run by hand, outside Tune."""
    storage = trainable._storage
    if not storage:
        return None, None
    folder = StoragePath(storage.storage_filesystem, storage.trial_fs_path)
    return folder, folder.parent / POOL


def storage_of(trainable: Any) -> Any:
    """The `storage` argument for another trainable that works in this trial's directory."""
    return trainable._storage


def highest_checkpoint_number(trainable: Any) -> int:
    """The highest one in Ray's records."""
    return int(trainable._storage.current_checkpoint_index)


def persist_artifacts(trainable: Any) -> None:
    """Upload the trial's working directory if the user asked for that, as Ray does after a save."""
    storage = trainable._storage
    storage.persist_artifacts(force=storage.sync_config.sync_artifacts_on_checkpoint)


def progress_of(trainable: Any) -> Progress:
    counters = {key: getattr(trainable, attribute) for key, attribute in COUNTERS.items()}
    return Progress(trainable._iteration, counters, trainable._last_result)


def recorded_progress(restore_argument: Any) -> Progress:
    """What Ray's records say of the checkpoint that `restore` was given. A bare path has no record."""
    metrics = restore_argument.metrics if is_training_result(restore_argument) else {}
    counters = {key: metrics.get(key) for key in COUNTERS}
    return Progress(metrics.get("training_iteration", 0), counters, metrics)


def set_progress(trainable: Any, progress: Progress) -> None:
    """Set Ray's counters as its own `restore` would."""
    trainable._iteration = progress.iteration
    trainable._last_result = progress.result
    for key, attribute in COUNTERS.items():
        setattr(trainable, attribute, progress.counters.get(key))
    if not trainable._time_total:
        trainable._time_total = 0.0  # Ray adds to it without a check for None
    for attribute in SINCE_RESTORE_COUNTERS:
        # If Ray has no such attribute, one that we added would be saved as the user's state.
        if names.has(names.TRAINABLE, attribute):
            setattr(trainable, attribute, 0)


def set_last_result(trainable: Any, result: dict[str, Any]) -> dict[str, Any]:
    """Make a checkpoint's result the trainable's last one. Returns it with the config put back."""
    trainable._last_result = {**result, "config": trainable.config}
    return trainable._last_result


def is_own_actor(actor: Any) -> bool:
    """Whether this process created the actor, and did not detach it."""
    if not actor._ray_original_handle:
        return False
    details = actors(actor._actor_id.hex())
    return not details.get("IsDetached")


def call_in_actor(actor: Any, function: Any, *arguments: Any) -> Any:
    """Start `function(instance, *arguments)` in the actor's process. Returns an object reference."""
    return getattr(actor, ACTOR_CALL_METHOD).remote(function, *arguments)


def free_workers(trainable: Any) -> None:
    """The driver calls it in the actor of a trial that has stopped, which Ray may keep idle for reuse."""
    if free := vars(trainable).get("free_workers"):
        free()


class FunctionTrial:
    """The trial that the calling function trainable runs in. It is the `TuneTrial` of a `Loop`."""

    def __init__(self, trainable: Any) -> None:
        self._trainable = trainable
        self._session = get_session()
        self.trial_id = trainable.trial_id
        self.config = copy.deepcopy(trainable.config)
        self.folder, self.pool = trial_folder_and_pool(trainable)
        checkpoint = tune.get_checkpoint()
        self.checkpoint = path_of(checkpoint) if checkpoint else None
        self.highest_checkpoint_number = highest_checkpoint_number(trainable)

    @classmethod
    def current(cls) -> FunctionTrial | None:
        """None unless Tune called the function that is running in this thread."""
        frame = next(ray_frames("_trainable_func"), None)
        if frame is None:
            return None
        return cls(frame.f_locals["self"])

    def report(self, result: dict[str, Any], checkpoint: StoragePath | None) -> None:
        """Like `tune.report`, but the checkpoint is in storage already, so Ray does not copy it."""
        vars(self._session).pop("report", None)  # undo `report_later`
        metrics = {**result, "checkpoint_dir_name": None}
        if checkpoint:
            persist_artifacts(self._trainable)
            metrics["checkpoint_dir_name"] = checkpoint.name
        self._session._report_training_result(training_result(checkpoint, metrics))

    @contextmanager
    def holding_workers(self, free: Callable[[], None]) -> Iterator[None]:
        """Call `free` at the end, or earlier if the trial is stopped. Ray would not wait for the function."""
        trainable = self._trainable

        def after_freeing(method: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                free()
                return method(*args, **kwargs)

            return call

        hooks = {name: after_freeing(getattr(trainable, name)) for name in ("cleanup", "reset_config")}
        vars(trainable).update(hooks, free_workers=free)
        try:
            yield
        finally:
            free()
            for name in (*hooks, "free_workers"):
                del vars(trainable)[name]

    def report_later(self, result: dict[str, Any]) -> None:
        """Send `result` just before the function's next report, which Ray makes itself when it returns.

        The caller cannot tell a `break` from an exception. If the result were sent now, Ray might stop
        the trial while an exception is still propagating, and that error would be lost.
        """

        def report_both(*args: Any, **kwargs: Any) -> None:
            self.report(result, None)  # this also puts the session's own method back
            self._session.report(*args, **kwargs)

        self._session.report = report_both
