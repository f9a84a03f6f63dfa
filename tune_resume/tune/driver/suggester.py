"""Makes each new trial: under the search's seed, and from the BOHB model if the user gave no searcher."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import cloudpickle
import numpy as np
from ray.tune.experiment import Trial
from ray.tune.search import BasicVariantGenerator
from ray.tune.search.variant_generator import assign_value

from tune_resume.log import logger
from tune_resume.search.bohb_model import BohbModel
from tune_resume.tune.driver import spaces
from tune_resume.tune.driver.draws import Draws
from tune_resume.tune.private import searchers

# Ray saves all attributes of its random sampler and of a trial, so these two are stored with them.
MODEL_ATTRIBUTE = "tune_resume_model"
SAMPLED_ATTRIBUTE = "tune_resume_sampled"


def get_driver_rng_state() -> tuple[Any, Any]:
    """Searchers and PBT draw from these. Seeded afresh by the script, they would repeat configurations."""
    return random.getstate(), np.random.get_state()


def set_driver_rng_state(states: tuple[Any, Any]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])


class Suggester:
    def __init__(self, algorithm: Any, seed: int | None, wants_model: bool) -> None:
        """Ray makes a search's first trial before it calls the scheduler, so that call is redirected."""
        self.algorithm, self._seed, self._wants_model = algorithm, seed, wants_model
        self.own_space = searchers.describe_own_space(algorithm)  # before a resume replaces it
        self._generators = ExitStack()
        self._function_paths: list[spaces.Path] = []  # in the newest trial's config
        self._grid = spaces.Grid({})
        algorithm.next_trial = self._first_trial

    def stop_redirecting(self) -> None:
        vars(self.algorithm).pop("next_trial", None)

    @property
    def model(self) -> BohbModel | None:
        stored = getattr(self.algorithm, MODEL_ATTRIBUTE, None)
        return BohbModel(**stored) if stored else None

    @property
    def sampler(self) -> str:
        """Its name in the journal: "bohb", "random", or the class of the user's searcher."""
        if self.model:
            return "bohb"
        innermost = list(searchers.searchers_in(self.algorithm))[-1]
        return "random" if type(innermost) is BasicVariantGenerator else type(innermost).__name__

    def _first_trial(self) -> Trial | None:
        self.stop_redirecting()
        vars(self.algorithm).pop(MODEL_ATTRIBUTE, None)
        if self._wants_model and searchers.is_default(self.algorithm):
            if why := spaces.why_no_model(searchers.spec_of(self.algorithm)["config"]):
                logger.info("Configurations are sampled at random, without BOHB's model, since %s.", why)
            else:
                setattr(self.algorithm, MODEL_ATTRIBUTE, vars(BohbModel(levels=[])))
        return self.next_trial(0)

    def next_trial(self, number: int) -> Trial | None:
        """Call `on_trial_added` next, if there is a trial."""
        with ExitStack() as generators:
            generators.enter_context(self.own_generators(number))
            trial = self._draw()
            if trial:
                self._function_paths = spaces.function_paths(trial.config)
                self._generators = generators.pop_all()  # Ray calls `sample_from` as it adds the trial
        return trial

    def _draw(self) -> Trial | None:
        model = self.model
        if model is None:
            if isinstance(self.algorithm, BasicVariantGenerator):
                space = searchers.spec_of(self.algorithm).get("config", {})
                if space is not self._grid.config:  # at the start, and when a resume has replaced it
                    self._grid = spaces.Grid(space)
            with searchers.one_grid_point(self.algorithm, self._grid.size, self._grid.point):
                return self.algorithm.next_trial()
        draws = Draws(model.propose() if searchers.has_samples_left(self.algorithm) else None)
        with searchers.drawing_from(self.algorithm, draws):
            trial = self.algorithm.next_trial()
        if trial:
            model.levels[:] = draws.levels
            model.open_points[trial.trial_id] = draws.point
        return trial

    def on_trial_added(self, trial: Trial) -> None:
        self._generators.close()
        if self._function_paths:
            values = {path: spaces.value_at(trial.config, path) for path in self._function_paths}
            setattr(trial, SAMPLED_ATTRIBUTE, cloudpickle.dumps(values).hex())
            trial.invalidate_json_state()
            self._function_paths = []

    @contextmanager
    def own_generators(self, number: int = 0) -> Iterator[None]:
        """With a seed, the global generators depend on it and on the trial's number alone."""
        if self._seed is None:
            yield
            return
        users_state = get_driver_rng_state()
        words = np.random.SeedSequence([self._seed, number]).generate_state(8)
        np.random.seed(words[:4])
        random.seed(words[4:].tobytes())
        try:
            yield
        finally:
            set_driver_rng_state(users_state)


def restore_sampled_values(trial: Trial) -> None:
    """On a resume, Ray calls each `sample_from` again, which would give old trials new configs."""
    if stored := getattr(trial, SAMPLED_ATTRIBUTE, None):
        for path, value in cloudpickle.loads(bytes.fromhex(stored)).items():
            assign_value(trial.config, path, value)
        trial.invalidate_json_state()
