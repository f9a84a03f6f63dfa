"""The user's search algorithm: the calls that reach it, its saved state, and what Ray sees in its place."""

import sys
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from textwrap import shorten
from typing import Any

import cloudpickle
from ray.tune.experiment import Trial
from ray.tune.search import SearchGenerator

from tune_resume.errors import CannotResume
from tune_resume.experiment.state_files import read_state_file, write_state_file
from tune_resume.log import logger
from tune_resume.search.commands import AskSearcher, SaveSearcher
from tune_resume.search.saved_state import OpenTrial
from tune_resume.search.trials import Result
from tune_resume.storage.layout import SEARCHER_STATE
from tune_resume.storage.path import StoragePath
from tune_resume.tune.driver import spaces
from tune_resume.tune.driver.new_trials import TrialPacker, unpack_trials
from tune_resume.tune.driver.suggester import Suggester, get_driver_rng_state, set_driver_rng_state
from tune_resume.tune.private import searchers
from tune_resume.tune.private.run_arguments import RunArguments

MAX_CHANGE = 300  # characters


class Searcher:
    def __init__(
        self, suggester: Suggester, experiment: StoragePath, settings: dict[str, Any], arguments: RunArguments
    ) -> None:
        self._arguments = arguments
        self.suggester, self.algorithm = suggester, suggester.algorithm
        self._experiment, self._state_file = experiment, experiment / SEARCHER_STATE
        self._metric, self._sign = settings["metric"], -1 if settings.get("mode") == "max" else 1
        self._objects = {key: spaces.describe_object(*found) for key, found in arguments.objects.items()}
        self._packer = TrialPacker()

    @property
    def num_samples(self) -> int | None:
        """How many trials it will have made in the end."""
        total = self.algorithm.total_samples
        return int(total) if 0 < total < sys.maxsize else None

    def next_trial(self, command: AskSearcher) -> Trial | None:
        with searchers.uncapped(self.algorithm) if command.ignore_its_cap else nullcontext():
            return self.suggester.next_trial(command.number)

    def tell(self, searcher_id: str, result: Result) -> None:
        if model := self.suggester.model:
            if budget := result["hyperband_info"].get("budget"):
                model.add_result(searcher_id, budget, self._sign * result[self._metric])
            return
        with self.suggester.own_generators():
            self.algorithm.on_trial_result(searcher_id, result)

    def complete(self, searcher_id: str, result: Result | None) -> None:
        if model := self.suggester.model:
            model.open_points.pop(searcher_id, None)
        with self.suggester.own_generators():
            self.algorithm.on_trial_complete(searcher_id, result=result, error=result is None)

    def follow_arguments(self) -> None:
        """Ray ignores today's `num_samples` and space on a resume."""
        arguments = self._arguments
        searchers.raise_num_samples(self.algorithm, arguments.num_samples)
        spec = searchers.spec_of(self.algorithm)
        if not (spec and arguments.space):  # a resume need not repeat the space
            return
        if not (changes := spaces.differences(spec["config"], arguments.space)):
            return
        described = "; ".join(shorten(change, MAX_CHANGE) for change in changes.values())
        domains, grids = spaces.varied_paths(spec["config"], arguments.space)
        # A grid's position, and the space that a searcher has converted, cannot be carried over.
        if grids & changes.keys() or (
            domains & changes.keys() and isinstance(self.algorithm, SearchGenerator)
        ):
            raise self._cannot_follow(described)
        if model := self.suggester.model:
            if spaces.why_no_model(arguments.space):
                raise self._cannot_follow(described)
            if domains & changes.keys() or spaces.order(spec["config"]) != spaces.order(arguments.space):
                model.forget_everything()
        spec["config"] = arguments.space
        logger.warning("The search space has changed: %s. That applies to new trials only.", described)

    def _check_objects(self, stored: dict[str, tuple[str, str]]) -> None:
        """Ray stores only an object's position, and gives old trials whatever is there today."""
        if not self._arguments.space:
            self._objects = stored
        today = {key: described for key, (_, described) in self._objects.items()}
        if changes := [
            f"{name} had {before} where it now has {today.get(key, 'no such object')}"
            for key, (name, before) in stored.items()
            if today.get(key) != before
        ]:
            listed = shorten("; ".join(changes), MAX_CHANGE)
            raise self._cannot_follow(f"{listed}, which would change the trials that exist")

    def _cannot_follow(self, described: str) -> CannotResume:
        return CannotResume(
            f"{self._experiment} was started with another search space, which its searcher cannot leave: "
            f"{described}. Nothing was changed. Resume with the same one, or start a new search under "
            "another name."
        )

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
            **self._packer.pack(command.new_trials),
            "open": {name: (t.searcher_id, t.last_reported) for name, t in command.open_trials.items()},
            "settings": command.settings,
            "objects": self._objects,
            "generators": get_driver_rng_state(),
        }
        write_state_file(self._state_file, cloudpickle.dumps(stored))

    def load(self) -> SaveSearcher | None:
        """Returns what was saved with it. None if it was never saved."""
        if (pickled := read_state_file(self._state_file)) is None:
            return None
        stored = cloudpickle.loads(pickled)
        self._check_objects(stored.get("objects", {}))
        with tempfile.TemporaryDirectory(prefix="tune_resume-") as folder:
            for name, data in stored["files"].items():
                Path(folder, name).write_bytes(data)
            if self.algorithm.has_checkpoint(folder):
                self.algorithm.restore_from_dir(folder)
            elif stored["files"]:
                raise CannotResume(
                    f"{self._experiment} was started with another search_alg, so today's would suggest no "
                    "more trials. Nothing was changed. Resume with the one that it began with, or with none "
                    "if it had none."
                )
        set_driver_rng_state(stored["generators"])
        open_trials = {name: OpenTrial(*pair) for name, pair in stored["open"].items()}
        return SaveSearcher(open_trials, unpack_trials(stored), stored.get("settings", {}))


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
