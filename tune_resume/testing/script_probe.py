"""One run of `tune-resume check`: `python -m` this, with SCRATCH RUN_NUMBER STEPS SCRIPT [ARGS...].

It runs the script with a `Loop` that saves in the scratch folder, and that ends the process after the steps
to compare. Run 0 is the straight one.
"""

import json
import os
import runpy
import shutil
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tune_resume
import tune_resume.loop
from tune_resume.check.contents import attribute_values, file_values
from tune_resume.check.values import Observation, result_values
from tune_resume.checkpoint.history import checkpoints
from tune_resume.loop import Loop
from tune_resume.storage.json_data import to_json
from tune_resume.storage.path import TEMPORARY_PREFIX, StoragePath
from tune_resume.testing.check_script import OBSERVATIONS, SAVED


class Recorder:
    """Follows the script's first `Loop`."""

    def __init__(self, scratch: Path, run_number: int, steps: int) -> None:
        self.folder = scratch / f"run_{run_number}"
        self._scratch, self._saved_at = scratch, steps
        self._steps: list[tuple[Any, float, Path]] = []  # the result, the seconds, a copy of the checkpoint
        self._result: dict[str, Any] = {}
        self._step_started = time.perf_counter()
        self._is_straight = run_number == 0
        if not self._is_straight:
            shutil.copytree(scratch / SAVED, self.folder)

    def on_report(self, metrics: Mapping[str, Any]) -> None:
        self._result.update(to_json(metrics))

    def on_step_started(self) -> None:
        self._step_started = time.perf_counter()

    def on_step_saved(self, iteration: int) -> None:
        result, self._result = self._result, {}
        if self._is_straight and iteration == self._saved_at:
            heartbeats = shutil.ignore_patterns(f"{TEMPORARY_PREFIX}*")  # the lease's; they come and go
            shutil.copytree(self.folder, self._scratch / SAVED, ignore=heartbeats)
        if iteration >= self._saved_at:
            seconds = time.perf_counter() - self._step_started
            newest = checkpoints(StoragePath.at(self.folder))[0]
            # The loop deletes old checkpoints, and to read this one now could disturb the next step.
            copy = shutil.copytree(newest.path, self._scratch / f"{self.folder.name}_step_{iteration}")
            self._steps.append((result, seconds, copy))
        if iteration >= 2 * self._saved_at:
            sys.exit(0)
        self.on_step_started()

    def write(self) -> None:
        observations = []
        for result, seconds, checkpoint in self._steps:
            values = result_values(result) | attribute_values(StoragePath.at(checkpoint))
            observations.append(Observation(values | file_values(checkpoint), seconds).to_json())
        (self._scratch / OBSERVATIONS).write_text(json.dumps(observations))


def recorded_loop_class(recorder: Recorder) -> type[Loop]:
    class RecordedLoop(Loop):
        was_made = False

        def __init__(self, folder: object = None, **options: Any) -> None:
            if RecordedLoop.was_made:
                sys.exit(0)  # only the first loop is checked, and a second must not reach its real folder
            RecordedLoop.was_made = True
            options["save_every_s"] = None  # so that every step is saved
            super().__init__(recorder.folder, **options)

        def steps(self, count: int | None = None) -> Iterator[int]:
            steps = super().steps(count)
            self.restore()
            while True:
                before = self.iteration
                step = next(steps, None)  # this saves the step before
                if self.iteration > before:
                    recorder.on_step_saved(self.iteration)
                if step is None:
                    return
                recorder.on_step_started()
                yield step

        def report(self, metrics: Mapping[str, Any], folder: str | os.PathLike[str] | None = None) -> None:
            before = self.iteration
            recorder.on_report(metrics)
            super().report(metrics, folder)
            if self.iteration > before:
                recorder.on_step_saved(self.iteration)

    return RecordedLoop


def main() -> None:
    scratch, run_number, steps, script = sys.argv[1:5]
    recorder = Recorder(Path(scratch), int(run_number), int(steps))
    vars(tune_resume)["Loop"] = vars(tune_resume.loop)["Loop"] = recorded_loop_class(recorder)
    sys.argv, sys.path[0] = sys.argv[4:], os.path.dirname(script)
    try:
        runpy.run_path(script, run_name="__main__")
    finally:
        recorder.write()


if __name__ == "__main__":
    main()
