"""Stands between Ray and the searcher, so that it learns each result once, across driver restarts."""

import random
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
from ray.tune.experiment import Trial

from tune_resume.experiment.state_files import read_state_file, write_state_file
from tune_resume.storage.layout import SEARCHER_STATE
from tune_resume.storage.path import StoragePath
from tune_resume.tune.private import internals


def read_generators() -> tuple[Any, Any]:
    """Searchers and PBT draw from these. Seeded afresh by the script, they would repeat configurations."""
    return random.getstate(), np.random.get_state()


def write_generators(states: tuple[Any, Any]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])


@dataclass
class Pupil:
    known_as: str  # the id that the searcher gave it; a restarted trial has another
    taught: int = -1  # the highest iteration that the searcher has seen


class Teacher:
    def __init__(self, search: Any, experiment: StoragePath) -> None:
        self.search, self._memory = search, experiment / SEARCHER_STATE
        self.open: dict[str, Pupil] = {}
        self.unsnapshotted: dict[str, tuple[str, str]] = {}  # each as it was before it ran

    def admit(self, trial: Trial) -> None:
        self.open[trial.trial_id] = Pupil(trial.trial_id)
        self.unsnapshotted[trial.trial_id] = trial.get_json_state()

    def reopen(self, trial: Trial, old_id: str, taught: int) -> None:
        """A failed trial runs again, perhaps under a new id."""
        if old_id in self.open:
            self.open[trial.trial_id] = self.open.pop(old_id)
        elif trial.trial_id not in self.open and internals.reopen_in_searcher(self.search, trial):
            self.open[trial.trial_id] = Pupil(trial.trial_id, taught)

    def teach(self, trial_id: str, iteration: int, lessons: list[dict[str, Any]]) -> None:
        """One result, in as many forms as there are rungs that it reached."""
        pupil = self.open.get(trial_id)
        if pupil and iteration > pupil.taught:
            pupil.taught = iteration
            for lesson in lessons:
                self.search.on_trial_result(pupil.known_as, lesson)

    def close(self, trial_id: str, result: dict[str, Any] | None) -> None:
        """`result` is None for a trial that failed."""
        if pupil := self.open.pop(trial_id, None):
            self.search.on_trial_complete(pupil.known_as, result=result, error=result is None)

    def remember(self) -> None:
        """One file holds the searcher and the trials that it has made since Ray's snapshot, so that they
        cannot be out of step. What it learns afterwards is taught again from the logs."""
        with tempfile.TemporaryDirectory(prefix="tune_resume-") as folder:
            self.search.save_to_dir(folder, session_str="memory")
            files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        memory = {
            "files": files,
            "trials": self.unsnapshotted,
            "open": {trial: (pupil.known_as, pupil.taught) for trial, pupil in self.open.items()},
            "generators": read_generators(),
        }
        write_state_file(self._memory, cloudpickle.dumps(memory))

    def recall(self) -> dict[str, tuple[str, str]] | None:
        """Returns the states of the trials that the snapshot may lack, or None if there is no memory."""
        if (pickled := read_state_file(self._memory)) is None:
            return None
        memory = cloudpickle.loads(pickled)
        with tempfile.TemporaryDirectory(prefix="tune_resume-") as folder:
            for name, data in memory["files"].items():
                Path(folder, name).write_bytes(data)
            if self.search.has_checkpoint(folder):
                self.search.restore_from_dir(folder)
        self.open = {trial: Pupil(*pupil) for trial, pupil in memory["open"].items()}
        write_generators(memory["generators"])
        return dict(memory["trials"])


class SearchProxy:
    """What Ray sees in the search algorithm's place."""

    def __init__(self, search: Any, suggest: Callable[[], Trial | None], busy: Callable[[], bool]) -> None:
        self._search, self.next_trial, self._busy = search, suggest, busy
        self.halted = False  # by `fail_fast`, a time budget or a stopper

    def __getattr__(self, name: str) -> Any:
        return getattr(self._search, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._search)  # PBT refuses some kinds

    def is_finished(self) -> bool:
        # Ray stops reusing actors once the search is finished, which is long before the last rung.
        return self.halted or (self._search.is_finished() and not self._busy())

    def set_finished(self) -> None:
        self.halted = True

    def on_trial_result(self, *_: object, **__: object) -> None:
        """The teacher does this."""

    on_trial_complete = on_trial_result
