"""`check_resume`: compares a straight (uninterrupted) run with one that is resumed in a new process."""

import copy
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import cloudpickle
import ray
from ray.tune.result import AUTO_RESULT_KEYS, DEBUG_METRICS

from tune_resume.errors import ResumeDiffers
from tune_resume.state.paths import as_names, is_under
from tune_resume.state.rng import get_rng_state, set_rng_state
from tune_resume.storage.json_data import to_json
from tune_resume.storage.path import StoragePath
from tune_resume.testing.compare import result_differences, state_differences
from tune_resume.tune.worker.registrations import Registrations
from tune_resume.tune.worker.trainable import ResumableTrainable

# Ray's own result keys that differ between any two runs.
_CLOCKS_AND_IDS = {*AUTO_RESULT_KEYS, *DEBUG_METRICS} - {"training_iteration", "timesteps_total"}
_MAX_DIFFERENCES_SHOWN = 8
_MAX_ERROR_LINES_SHOWN = 30
_RESULTS_FILE = "results"


def check_resume(
    cls: type[ResumableTrainable],
    config: Mapping[str, Any] | None = None,
    *,
    steps: int = 3,
    tolerance: float = 0.0,
    ignore: Iterable[str] = (),
) -> None:
    """Check that a trainable resumes exactly. Call it from your own tests; it starts no cluster.

    It trains `steps` steps and saves. Then it trains `steps` more, both in this process and after a
    restore in a new one, and compares the results and the saved attributes at every step.

    Args:
        cls: A subclass of `ResumableTrainable`.
        config: The config to train it with.
        steps: How many steps to train before the save, and again after it.
        tolerance: The relative and absolute difference to allow between floats, for GPU noise.
        ignore: Result keys and attributes that may differ, such as timings.

    Raises:
        ResumeDiffers: The resumed run differs or fails. The message names the first step, and what differs.
        TypeError: `cls` is not a subclass of `ResumableTrainable`.
        ValueError: `steps` is below 1, or `tolerance` is negative.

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
    if not (isinstance(cls, type) and issubclass(cls, ResumableTrainable)):
        raise TypeError(f"check_resume got {cls!r}. Pass a subclass of ResumableTrainable.")
    if steps < 1 or not tolerance >= 0:  # written so that NaN is refused too
        raise ValueError(f"check_resume got {steps=} and {tolerance=}. It needs 1 or more, and 0 or more.")
    ignored = as_names(ignore)
    config = dict(config or {})
    with tempfile.TemporaryDirectory(prefix="check_resume-") as temporary:
        folder = Path(temporary)
        job = _pickle_job(cls, config, steps, folder)  # now, since training can change the module's globals
        callers_rng_state = get_rng_state()
        try:
            straight = _run(cls, config, steps, folder, "straight")
        finally:
            set_rng_state(callers_rng_state)
        resumed = _resume_in_new_process(job, folder)

        for step in range(steps, 2 * steps + 1):
            differences = result_differences(straight.get(step, {}), resumed.get(step, {}), tolerance)
            differences |= state_differences(
                StoragePath.at(_checkpoint(folder, "straight", step)),
                StoragePath.at(_checkpoint(folder, "resumed", step)),
                tolerance,
            )
            lines = [f"  {key}: {text}" for key, text in differences.items() if not is_under(key, ignored)]
            if lines:
                raise ResumeDiffers(_message(cls, step, steps, lines))


def _checkpoint(folder: Path, run: str, step: int) -> str:
    return str(folder / f"{run}-{step}")


def _run(cls: Any, config: dict[str, Any], steps: int, folder: Path, run: str) -> dict[int, Any]:
    """Reach step `steps`, then train `steps` more and save each. Returns the later results, by step."""
    trainable = cls(copy.deepcopy(config))
    results = {}
    try:
        if run == "resumed":
            trainable.restore(_checkpoint(folder, "straight", steps))
        else:
            for _ in range(steps):
                trainable.train()
        trainable.save(_checkpoint(folder, run, steps))
        for step in range(steps + 1, 2 * steps + 1):
            result = trainable.train()
            results[step] = to_json({key: result[key] for key in result if key not in _CLOCKS_AND_IDS})
            trainable.save(_checkpoint(folder, run, step))
    finally:
        trainable.stop()
    return results


def _pickle_job(cls: type, config: dict[str, Any], steps: int, folder: Path) -> bytes:
    job = (cls, config, steps, folder, Registrations())
    module = sys.modules[cls.__module__]
    top_package = module.__name__.partition(".")[0]
    if module.__name__ == "__main__" or PathFinder.find_spec(top_package):
        return bytes(cloudpickle.dumps(job))
    # The new process could not import the module, as with a test file that pytest loaded. Send its code.
    cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(job))
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def _resume_in_new_process(job: bytes, folder: Path) -> Any:
    """Runs this module as a program; see `_main`."""
    environment = dict(os.environ)
    environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    if ray.is_initialized():
        environment["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
    process = subprocess.run(
        [sys.executable, "-m", __name__], input=job, env=environment, capture_output=True
    )
    if process.returncode != 0:
        lines = process.stderr.decode(errors="replace").splitlines()
        last_lines = "\n".join(lines[-_MAX_ERROR_LINES_SHOWN:])
        raise ResumeDiffers(f"The straight run passed, but the resumed one failed:\n{last_lines}")
    return pickle.loads((folder / _RESULTS_FILE).read_bytes())


def _message(cls: type, step: int, saved_at: int, differences: list[str]) -> str:
    when = f"step {step}"
    if step == saved_at:
        when += ", right after the restore"
    lines = [
        f"{cls.__name__}, saved at step {saved_at} and resumed, first differs from a straight run at {when}:",
        *differences[:_MAX_DIFFERENCES_SHOWN],
    ]
    if len(differences) > _MAX_DIFFERENCES_SHOWN:
        lines.append(f"  and {len(differences) - _MAX_DIFFERENCES_SHOWN} more")
    lines.append(
        "Look for state that is not on self (globals, closures, not_saved) and for unseeded randomness. "
        "Pass tolerance= for GPU noise, or ignore= for timings."
    )
    return "\n".join(lines)


def _main() -> None:
    cls, config, steps, folder, _ = pickle.load(sys.stdin.buffer)
    results = _run(cls, config, steps, folder, "resumed")
    (folder / _RESULTS_FILE).write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    _main()
