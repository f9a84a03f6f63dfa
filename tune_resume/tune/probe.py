"""One run of the resume check: a trainable is driven by hand, with the calls that Tune would make."""

import copy
import inspect
import os
import re
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.result import RESULT_DUPLICATE, TRIAL_INFO
from ray.tune.trainable import FunctionTrainable

from tune_resume.check.contents import attribute_values, file_values
from tune_resume.check.inputs import function_variables, input_values
from tune_resume.check.values import Key, Observation, Run, Value, result_values
from tune_resume.check.verdict import CannotVerify
from tune_resume.storage.json_data import to_json
from tune_resume.storage.layout import MANIFEST
from tune_resume.storage.path import StoragePath
from tune_resume.tune.private.checkpoints import path_of, training_result

CHDIR_VARIABLE = "RAY_CHDIR_TO_TRIAL_DIR"


@dataclass(frozen=True)
class ProbeTrial:
    """What a trainable is told about its trial. The names are those that Ray reads."""

    trial_id: str
    trial_name: str
    trial_resources: Any = None


@dataclass(frozen=True)
class Probe:
    trainable_class: Any
    config: dict[str, Any]
    trial: ProbeTrial
    storage: Any  # Ray's StorageContext, with a trial folder that only the check uses
    steps: int = 1  # before the save, and again after it
    obeys_done: bool = True
    in_full: bool = False  # see `array_value`
    scratch: str | None = None  # in place of the folder of Ray's session, where there is none
    saved: Any = None  # what the straight run's `save` returned; None for the straight run itself
    run_number: int = 0

    def resuming(self, saved: Any, run_number: int) -> "Probe":
        return replace(self, saved=saved, run_number=run_number)


@dataclass
class _Step:
    result: dict[str, Any]
    seconds: float
    saved: Any  # None if a function reported no checkpoint with it
    inputs: dict[Key, Value]


def as_tune_sends_it(trainable_class: Any) -> Any:
    """A new subclass, which is pickled with its attributes. One of them carries what `register` was given."""
    return type(trainable_class.__name__, (trainable_class,), {})


def run_probe(probe: Probe) -> tuple[Run, Any]:
    """Returns what the steps gave, and the save to resume from. Raises `CannotVerify` if there is none."""
    storage = _storage_for(probe)
    trainable = _build(probe, storage)
    saved, watched, steps = probe.saved, None, []
    try:
        if saved is None:
            steps.append(_train_up_to_save(trainable, probe))
            saved = steps[0].saved
        elif isinstance(trainable, FunctionTrainable):
            watched = _restore_function(trainable, saved)
        else:
            trainable.restore(saved)
        for _ in range(probe.steps):
            if (step := _train(trainable)) is None:
                break
            steps.append(step)
            if probe.obeys_done and step.result.get("done"):
                break
    finally:
        trainable.stop()
    if probe.saved is None and len(steps) == 1:
        raise _ended_early(probe.steps)
    # Only now, since reading a checkpoint could disturb the next step.
    observations = [_observe(step, probe.in_full) for step in steps]
    _remove_checkpoints_after(path_of(saved))
    return Run(observations, read_checkpoint=watched is None or watched.was_read), saved


class ProbeActor:
    """The check's process on a cluster. It serves one run."""

    def run(self, probe: Probe, saved: Any, run_number: int) -> tuple[Run, Any]:
        return run_probe(probe.resuming(saved, run_number))


def _train_up_to_save(trainable: Any, probe: Probe) -> _Step:
    for done in range(probe.steps):
        step = _train(trainable, save=done == probe.steps - 1)
        if step is None:
            raise _ended_early(done)
        if probe.obeys_done and step.result.get("done"):
            raise _ended_early(done + 1)
    assert step
    if step.saved is None:
        raise CannotVerify(f"it reported no checkpoint with result {probe.steps}")
    return step


def _ended_early(results: int) -> CannotVerify:
    return CannotVerify(f"it ended after {results} result{'' if results == 1 else 's'}, so no step resumes")


def _train(trainable: Any, save: bool = True) -> _Step | None:
    """None if a function has returned. A function waits in `tune.report`, so it is never a step ahead."""
    start = time.perf_counter()
    result = trainable.train()
    seconds = time.perf_counter() - start
    if RESULT_DUPLICATE in result:
        return None
    try:
        saved = trainable.save() if save else None
    except NotImplementedError:
        raise CannotVerify("it has no save_checkpoint, so it reports no checkpoint") from None
    # As plain data: the next step may change a list in it, and another process may lack its classes.
    values = to_json({key: value for key, value in result.items() if key != "config"})
    has_checkpoint = saved is not None and saved.checkpoint is not None
    saved = training_result(path_of(saved), values) if has_checkpoint else None
    is_function = isinstance(trainable, FunctionTrainable)
    variables = function_variables(FunctionTrainable.__module__) if is_function else vars(trainable)
    return _Step(values, seconds, saved, input_values(variables))


def _observe(step: _Step, in_full: bool) -> Observation:
    values = result_values(step.result) | step.inputs
    if step.saved:
        with step.saved.checkpoint.as_directory() as folder:
            values |= file_values(Path(folder), in_full)
        if (path_of(step.saved) / MANIFEST).exists():
            values |= attribute_values(path_of(step.saved), in_full)
    return Observation(values, step.seconds)


def _remove_checkpoints_after(saved: StoragePath) -> None:
    """A resumed trial would take the newest one."""
    for name in saved.parent.names():
        if name.startswith("checkpoint_") and name > saved.name:
            (saved.parent / name).remove()


# Setting a trainable up as Tune does


def _storage_for(probe: Probe) -> Any:
    """Each run gets a working directory of its own, as a trial does that resumes on another machine."""
    root = Path(probe.scratch or probe.storage.trial_working_directory)
    local_folder = (root / f"run_{probe.run_number}").as_posix()

    class ProbeStorage(type(probe.storage)):  # type: ignore[misc]
        trial_working_directory = trial_driver_staging_path = local_folder

    storage = copy.copy(probe.storage)
    storage.__class__ = ProbeStorage
    number = re.search(r"\d+$", path_of(probe.saved).name) if probe.saved else None
    storage.current_checkpoint_index = int(number[0]) if number else -1
    Path(local_folder).mkdir(parents=True, exist_ok=True)
    return storage


def _build(probe: Probe, storage: Any) -> Any:
    arguments = {"config": {**copy.deepcopy(probe.config), TRIAL_INFO: probe.trial}, "storage": storage}
    if "logger_creator" in inspect.signature(tune.Trainable.__init__).parameters:
        # Without it, older releases of Ray write logs to ~/ray_results.
        arguments["logger_creator"] = lambda config: _enter(config, storage.trial_working_directory)
    return probe.trainable_class(**arguments)


def _enter(config: dict[str, Any], folder: str) -> Any:
    from ray.tune.logger import NoopLogger

    if os.environ.get(CHDIR_VARIABLE, "1") != "0":
        os.chdir(folder)
    return NoopLogger(config, folder)


class _WatchedCheckpoint(tune.Checkpoint):
    """Notes whether anything asks where it is, as every way of reading or sending it must."""

    was_read = False

    def __getattribute__(self, name: str) -> Any:
        if name == "path":
            self.was_read = True
        return super().__getattribute__(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return tune.Checkpoint, (self.path, self.filesystem)


def _restore_function(trainable: Any, saved: Any) -> _WatchedCheckpoint:
    saved = copy.copy(saved)
    saved.checkpoint = watched = _WatchedCheckpoint(saved.checkpoint.path, saved.checkpoint.filesystem)
    trainable.restore(saved)
    watched.was_read = False  # that was Ray; the function has not started yet
    return watched
