"""The user's search algorithm: the calls that reach it, its saved state, and what Ray sees in its place."""

import random
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
from ray.tune.experiment import Trial

from tune_resume.experiment.state_files import read_state_file, write_state_file
from tune_resume.search.commands import SaveSearcher
from tune_resume.search.saved_state import OpenTrial
from tune_resume.storage.layout import SEARCHER_STATE
from tune_resume.storage.path import StoragePath
from tune_resume.tune.private import searchers


def get_driver_rng_state() -> tuple[Any, Any]:
    """Searchers and PBT draw from these. Seeded afresh by the script, they would repeat configurations."""
    return random.getstate(), np.random.get_state()


def set_driver_rng_state(states: tuple[Any, Any]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])


class Searcher:
    def __init__(self, algorithm: Any, experiment: StoragePath) -> None:
        self.algorithm, self._state_file = algorithm, experiment / SEARCHER_STATE

    def next_trial(self, ignore_its_cap: bool) -> Trial | None:
        with searchers.uncapped(self.algorithm) if ignore_its_cap else nullcontext():
            return self.algorithm.next_trial()

    @property
    def _innermost(self) -> Any:
        return list(searchers.searchers_in(self.algorithm))[-1]

    @property
    def can_reopen(self) -> bool:
        """Whether it can learn from a trial that it was told had failed."""
        return searchers.is_bohb(self._innermost)

    def reopen(self, trial: Trial) -> None:
        self._innermost.trial_to_params[trial.trial_id] = dict(trial.evaluated_params)

    def save(self, command: SaveSearcher) -> None:
        with tempfile.TemporaryDirectory(prefix="tune_resume-") as folder:
            self.algorithm.save_to_dir(folder, session_str="memory")
            files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        stored = {
            "files": files,
            "trials": command.new_trials,
            "open": {name: (t.searcher_id, t.last_reported) for name, t in command.open_trials.items()},
            "generators": get_driver_rng_state(),
        }
        write_state_file(self._state_file, cloudpickle.dumps(stored))

    def load(self) -> tuple[dict[str, OpenTrial], dict[str, tuple[str, str]]] | None:
        """Returns its open trials, and the stored form of its newest ones. None if it was never saved."""
        if (pickled := read_state_file(self._state_file)) is None:
            return None
        stored = cloudpickle.loads(pickled)
        with tempfile.TemporaryDirectory(prefix="tune_resume-") as folder:
            for name, data in stored["files"].items():
                Path(folder, name).write_bytes(data)
            if self.algorithm.has_checkpoint(folder):
                self.algorithm.restore_from_dir(folder)
        set_driver_rng_state(stored["generators"])
        return {name: OpenTrial(*pair) for name, pair in stored["open"].items()}, stored["trials"]


class SearchAlgorithmProxy:
    """Stands in for the search algorithm in Ray's controller, so that only the coordinator calls it."""

    def __init__(
        self, algorithm: Any, next_trial: Callable[[], Trial | None], has_unfinished: Callable[[], bool]
    ) -> None:
        self._algorithm, self.next_trial, self._has_unfinished = algorithm, next_trial, has_unfinished
        self.halted = False  # by `fail_fast`, a time budget or a stopper

    def __getattr__(self, name: str) -> Any:
        return getattr(self._algorithm, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """PBT uses `isinstance` to refuse some search algorithms."""
        return type(self._algorithm)

    def is_finished(self) -> bool:
        # Ray stops reusing actors once the search is finished, which is long before the last rung.
        return self.halted or (self._algorithm.is_finished() and not self._has_unfinished())

    def set_finished(self) -> None:
        self.halted = True

    def on_trial_result(self, *_: object, **__: object) -> None:
        """`SearcherSync` passes results on instead, so that a repeated one is left out."""

    on_trial_complete = on_trial_result
