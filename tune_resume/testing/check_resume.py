"""`check_resume`: a straight run beside one that is resumed in a fresh process."""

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
import numpy as np
import ray
from ray.tune.result import AUTO_RESULT_KEYS, DEBUG_METRICS

from tune_resume.errors import ResumeDiffers
from tune_resume.state.format.listing import list_contents, read_values
from tune_resume.state.request import as_names, is_under
from tune_resume.state.rng import get_rng_state, set_rng_state
from tune_resume.storage.path import StoragePath
from tune_resume.storage.records import to_json
from tune_resume.tune.worker.trainable import ResumableTrainable

_CLOCKS_AND_IDS = {*AUTO_RESULT_KEYS, *DEBUG_METRICS} - {"training_iteration", "timesteps_total"}
_RUNS = ("straight", "resumed")
_SHOWN = 8


def check_resume(
    cls: type[ResumableTrainable],
    config: Mapping[str, Any] | None = None,
    *,
    steps: int = 3,
    tolerance: float = 0.0,
    ignore: Iterable[str] = (),
) -> None:
    """Train `steps`, save, and train `steps` more, both here and after a restore in a fresh process.

    Raises `ResumeDiffers` with the first step at which a result or an attribute differs. `tolerance`,
    both relative and absolute, is for GPU noise. `ignore` names results and attributes such as timings.
    """
    if not (isinstance(cls, type) and issubclass(cls, ResumableTrainable)):
        raise TypeError(f"check_resume got {cls!r}. Pass a subclass of ResumableTrainable.")
    if steps < 1 or not tolerance >= 0:
        raise ValueError(f"check_resume got {steps=} and {tolerance=}. It needs 1 or more, and 0 or more.")
    ignored = as_names(ignore)
    with tempfile.TemporaryDirectory(prefix="check_resume-") as name:
        folder, config = Path(name), dict(config or {})
        job = _pickled(cls, (cls, config, steps, folder))  # before training can change the module
        generators = get_rng_state()
        try:
            straight = _run(cls, config, steps, folder, resuming=False)
        finally:
            set_rng_state(generators)
        resumed = _run_in_fresh_process(job, folder)
        for step in range(steps, 2 * steps + 1):
            lines = _results_differ(straight.get(step, {}), resumed.get(step, {}), tolerance)
            one, other = (StoragePath.at(folder / f"{run}-{step}") for run in _RUNS)
            lines |= _states_differ(one, other, tolerance)
            found = [f"  {key}: {text}" for key, text in lines.items() if not is_under(key, ignored)]
            if found:
                raise ResumeDiffers(_report(cls, step, steps, found))


def _run(cls: Any, config: dict[str, Any], steps: int, folder: Path, resuming: bool) -> dict[int, Any]:
    """The results after the first save, by step. From then on every step is saved."""
    trainable, results = cls(copy.deepcopy(config)), {}
    try:
        if resuming:
            trainable.restore(str(folder / f"straight-{steps}"))
        for _ in range(0 if resuming else steps):
            trainable.train()
        trainable.save(str(folder / f"{_RUNS[resuming]}-{steps}"))
        for step in range(steps + 1, 2 * steps + 1):
            results[step] = to_json({k: v for k, v in trainable.train().items() if k not in _CLOCKS_AND_IDS})
            trainable.save(str(folder / f"{_RUNS[resuming]}-{step}"))
    finally:
        trainable.stop()
    return results


def _pickled(cls: type, job: Any) -> bytes:
    module = sys.modules[cls.__module__]
    if module.__name__ == "__main__" or PathFinder.find_spec(module.__name__.partition(".")[0]):
        return bytes(cloudpickle.dumps(job))
    cloudpickle.register_pickle_by_value(module)  # a test module that only pytest can import
    try:
        return bytes(cloudpickle.dumps(job))
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def _run_in_fresh_process(job: bytes, folder: Path) -> Any:
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    if ray.is_initialized():
        environment["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
    done = subprocess.run([sys.executable, "-m", __name__], input=job, env=environment, capture_output=True)
    if done.returncode:
        told = "\n".join(done.stderr.decode(errors="replace").splitlines()[-30:])
        raise ResumeDiffers(f"The straight run passed, but the resumed one failed:\n{told}")
    return pickle.loads((folder / "results").read_bytes())


def _close(a: Any, b: Any, tolerance: float) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_close(a[key], b[key], tolerance) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(_close(x, y, tolerance) for x, y in zip(a, b, strict=True))
    if np.shape(a) == np.shape(b) and np.asarray(a).dtype.kind == np.asarray(b).dtype.kind == "f":
        return bool(np.allclose(a, b, tolerance, tolerance, equal_nan=True))
    return bool(np.array_equal(a, b))


def _results_differ(straight: dict[str, Any], resumed: dict[str, Any], tolerance: float) -> dict[str, str]:
    return {
        key: f"the result is {straight.get(key)!r:.80} straight, {resumed.get(key)!r:.80} resumed"
        for key in {**straight, **resumed}
        if not _close(straight.get(key), resumed.get(key), tolerance)
    }


def _states_differ(straight: StoragePath, resumed: StoragePath, tolerance: float) -> dict[str, str]:
    a, b = list_contents(straight), list_contents(resumed)
    paths = [p for p in {**a, **b} if p not in a or p not in b or a[p].digest != b[p].digest]
    if tolerance:
        x, y = read_values(straight, set(paths)), read_values(resumed, set(paths))
        paths = [p for p in paths if not (x.get(p) and y.get(p) and _close(x[p], y[p], tolerance))]
    lines = {}
    for path in paths:
        one, other = (side[path].description if path in side else "absent" for side in (a, b))
        lines[path] = f"{one}, with other values" if one == other else f"{one} straight, {other} resumed"
    return lines


def _report(cls: type, step: int, saved_at: int, found: list[str]) -> str:
    when = f"step {step}" + (", right after the restore" if step == saved_at else "")
    more = [f"  and {len(found) - _SHOWN} more"] if len(found) > _SHOWN else []
    advice = (
        "Look for state that is not on self (globals, closures, not_saved) and for unseeded randomness. "
        "Pass tolerance= for GPU noise, or ignore= for timings."
    )
    head = (
        f"{cls.__name__}, saved at step {saved_at} and resumed, first differs from a straight run at {when}:"
    )
    return "\n".join([head, *found[:_SHOWN], *more, advice])


if __name__ == "__main__":
    _cls, _config, _steps, _folder = pickle.load(sys.stdin.buffer)
    (_folder / "results").write_bytes(pickle.dumps(_run(_cls, _config, _steps, _folder, resuming=True)))
