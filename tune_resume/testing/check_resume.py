"""`check_resume`: compares a straight (uninterrupted) run with one that is resumed in a new process."""

import inspect
import itertools
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import ray
from ray import cloudpickle, tune
from ray.tune.trainable import wrap_function

from tune_resume.check.judge import Rules, judge
from tune_resume.check.values import Run
from tune_resume.check.verdict import ENVIRONMENT_VARIABLE, CannotVerify
from tune_resume.errors import ResumeDiffers
from tune_resume.state.paths import as_names, is_under
from tune_resume.state.rng import get_rng_state, set_rng_state
from tune_resume.tune.probe import CHDIR_VARIABLE, Probe, ProbeTrial, as_tune_sends_it, run_probe

_MAX_ERROR_LINES_SHOWN = 30
_RESULTS_FILE = "results"
_TRIAL_ID = "check"


def check_resume(
    cls: type[tune.Trainable] | Callable[[dict[str, Any]], Any],
    config: Mapping[str, Any] | None = None,
    *,
    steps: int = 3,
    tolerance: float = 0.0,
    ignore: Iterable[str] = (),
) -> None:
    """Check that a trainable resumes exactly. Call it from your own tests; it starts no cluster.

    It trains `steps` steps and saves. Then it trains `steps` more, both in this process and after a
    restore in a new one, and compares the results and the saved state at every step. Clocks and process
    ids do not count. Unlike the check that a search runs, it passes no noise beyond `tolerance`.

    Args:
        cls: What you would give to Tune: a subclass of `ResumableTrainable` or `tune.Trainable`, or a
            function of the config. A function's step is one `report`.
        config: The config to train it with.
        steps: How many steps to train before the save, and again after it.
        tolerance: The relative and absolute difference to allow between floats, for GPU noise.
        ignore: Result keys and attributes that may differ.

    Raises:
        ResumeDiffers: The resumed run differs or fails. The message names the first step, and what differs.
        TypeError: `cls` is not a trainable.
        ValueError: `steps` is below 1, `tolerance` is negative, or the trainable has no checkpoint at step
            `steps` or no step after it.

    Example:
        >>> import random
        >>> from tune_resume import ResumableTrainable, check_resume
        >>> class Walk(ResumableTrainable):
        ...     def setup(self, config):
        ...         self.position = 0.0
        ...
        ...     def step(self):
        ...         self.position += random.gauss(0, self.config["stride"])
        ...         return {"position": self.position}
        >>> check_resume(Walk, {"stride": 0.1})
    """
    trainable_class = _trainable_class(cls)
    if steps < 1 or not tolerance >= 0:  # written so that NaN is refused too
        raise ValueError(f"check_resume got {steps=} and {tolerance=}. It needs 1 or more, and 0 or more.")
    name, ignored = getattr(cls, "__name__", repr(cls)), as_names(ignore)
    rules = Rules(tolerance=tolerance, is_ignored=lambda key: _is_ignored(key, ignored))
    with tempfile.TemporaryDirectory(prefix="check_resume-") as folder, _checking_environment():
        probe = Probe(
            as_tune_sends_it(trainable_class),
            dict(config or {}),
            ProbeTrial(_TRIAL_ID, name),
            _storage_in(folder),
            steps,
            obeys_done=False,
            in_full=tolerance > 0,
            scratch=folder,
        )
        job = _pickle(probe, cls.__module__)  # now, since training can change the module's globals
        callers_rng_state = get_rng_state()
        try:
            straight, saved = run_probe(probe)
        except CannotVerify as reason:
            raise ValueError(f"check_resume cannot check {name} with {steps=}: {reason}.") from None
        finally:
            set_rng_state(callers_rng_state)
        run_numbers = itertools.count(1)
        verdict = judge(
            straight, lambda: _resume_in_new_process(job, saved, next(run_numbers), folder), steps, rules
        )
    if verdict.outcome == "differs":
        raise ResumeDiffers(f"{name}: {verdict.message}")


def _trainable_class(given: Any) -> Any:
    if inspect.isclass(given) and issubclass(given, tune.Trainable):
        return given
    if callable(given) and not inspect.isclass(given):
        return wrap_function(given)
    raise TypeError(
        f"check_resume got {given!r}. Pass a subclass of ResumableTrainable or tune.Trainable, or a function."
    )


def _is_ignored(key: str, ignored: Any) -> bool:
    """The keys of a nested result are joined with slashes."""
    return is_under(key, ignored) or is_under(key.replace("/", "."), ignored)


@contextmanager
def _checking_environment() -> Iterator[None]:
    """The trainable stays in the caller's working directory, where its relative paths lead somewhere."""
    variables = {ENVIRONMENT_VARIABLE: "1", CHDIR_VARIABLE: "0"}
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for variable in (*variables, "TUNE_ORIG_WORKING_DIR"):  # Ray sets the last one
            os.environ.pop(variable, None)
            if variable in before:
                os.environ[variable] = before[variable]


def _storage_in(folder: str) -> Any:
    """An `Experiment` is Ray's public way to make a storage context. It needs something to run."""

    def never_run(config: dict[str, Any]) -> None:
        pass

    storage = tune.Experiment("check_resume", never_run, storage_path=folder).storage
    storage.trial_dir_name = f"{_TRIAL_ID}_0"  # a trial's number is its default seed
    return storage


def _pickle(probe: Probe, module_name: str) -> bytes:
    top_package = module_name.partition(".")[0]
    if module_name == "__main__" or PathFinder.find_spec(top_package):
        return bytes(cloudpickle.dumps(probe))
    # The new process could not import the module, as with a test file that pytest loaded. Send its code.
    cloudpickle.register_pickle_by_value(sys.modules[module_name])
    try:
        return bytes(cloudpickle.dumps(probe))
    finally:
        cloudpickle.unregister_pickle_by_value(sys.modules[module_name])


def _resume_in_new_process(job: bytes, saved: Any, run_number: int, folder: str) -> Run:
    """Runs this module as a program; see `_main`."""
    environment = dict(os.environ)
    environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    if ray.is_initialized():
        environment["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
    process = subprocess.run(
        [sys.executable, "-m", __name__],
        input=pickle.dumps((job, saved, run_number)),
        env=environment,
        capture_output=True,
    )
    if process.returncode != 0:
        lines = process.stderr.decode(errors="replace").splitlines()
        last_lines = "\n".join(lines[-_MAX_ERROR_LINES_SHOWN:])
        raise ResumeDiffers(f"The straight run passed, but the resumed one failed:\n{last_lines}")
    return pickle.loads(Path(folder, _RESULTS_FILE).read_bytes())


def _main() -> None:
    job, saved, run_number = pickle.load(sys.stdin.buffer)
    probe = pickle.loads(job)
    run, _ = run_probe(probe.resuming(saved, run_number))
    Path(probe.scratch, _RESULTS_FILE).write_bytes(pickle.dumps(run))


if __name__ == "__main__":
    _main()
