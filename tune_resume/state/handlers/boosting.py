"""The boosters and datasets of XGBoost and LightGBM.

A booster's own `__getstate__` has all of its trees, but not what the C++ library keeps for further
boosting. So these handlers watch how a booster grows from one save to the next.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import xxhash

from tune_resume.log import logger
from tune_resume.state.arrays.base import Array
from tune_resume.state.format.document import Node
from tune_resume.state.handlers.base import (
    CannotSave,
    Handler,
    Parts,
    PrepareContext,
    Registration,
    SaveContext,
)
from tune_resume.state.handlers.getstate import GETSTATE
from tune_resume.state.handlers.objects import StateMethodsHandler
from tune_resume.state.handlers.process import LEFT_OUT

# A booster's (rounds, seed) when it was last saved or restored. `xgboost.train` copies the attributes of its
# `xgb_model`, so this attribute tells a continued booster from one that was trained afresh.
_LAST_SEEN = "_tune_resume_last_seen"
_SEED_EACH_ROUND = 'Add "seed_per_iteration": True to its parameters'

_FRACTIONS = ("subsample", "colsample_bytree", "colsample_bylevel", "colsample_bynode")
_DROPOUT = ("rate_drop", "one_drop")


def _flatten(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if isinstance(value, dict):
            yield from _flatten(value)
        else:
            yield name, value


def _xgboost_settings(booster: Any) -> dict[str, Any]:
    """Empty for a `Booster()` that has seen neither data nor a model."""
    from xgboost.core import XGBoostError

    try:
        return dict(_flatten(json.loads(booster.save_config())))
    except XGBoostError as error:
        if "num_feature != 0" in str(error):
            return {}
        raise


def _random_settings(settings: dict[str, Any]) -> list[str]:
    """The names of those that make boosting draw random numbers."""
    found = [name for name in _FRACTIONS if float(settings.get(name, 1)) < 1]
    found += [name for name in _DROPOUT if float(settings.get(name, 0)) > 0]
    if settings.get("feature_selector") in ("shuffle", "random"):
        found.append("feature_selector")
    return found


class XGBoostHandler(StateMethodsHandler):
    """XGBoost draws from one generator in each thread, which it seeds only when the seed is new."""

    copies_own_containers = False

    def __init__(self, kind: str) -> None:
        super().__init__(kind, "__getstate__", "__setstate__")
        self._seen: WeakSet[Any] = WeakSet()
        self._given_new_seed: WeakSet[Any] = WeakSet()
        self._warned: WeakSet[Any] = WeakSet()

    def parts(self, obj: Any) -> Parts:
        parts = super().parts(obj) if _xgboost_settings(obj) else {}
        parts.pop(f".{_LAST_SEEN}", None)
        return parts

    def describe(self, obj: Any, node: Node, context: SaveContext) -> tuple[Parts, list[Array]]:
        settings = _xgboost_settings(obj)
        if not settings:
            if not context.at_setup and not context.is_from_setup(obj):
                raise CannotSave("is an XGBoost booster without data or a model. Make it in setup")
            return {}, []
        random_settings = ", ".join(_random_settings(settings))
        if random_settings and not context.at_setup:
            self._check_growth(obj, node["path"], settings, random_settings)
            is_seeded = settings["seed_per_iteration"] == "1" or obj in self._given_new_seed
            if not is_seeded and not context.is_from_setup(obj):
                node["unseeded"] = random_settings
        self._note(obj, settings)
        return self.parts(obj), []

    def _check_growth(self, obj: Any, path: str, settings: dict[str, Any], random_settings: str) -> None:
        rounds = obj.num_boosted_rounds()
        earlier_rounds, earlier_seed = vars(obj).get(_LAST_SEEN, (rounds, None))
        if rounds <= earlier_rounds:
            return
        if settings["seed"] != earlier_seed:
            self._given_new_seed.add(obj)
        elif settings["seed_per_iteration"] != "1" and random_settings != "feature_selector":
            raise CannotSave(
                f"is an XGBoost booster that steps go on boosting with {random_settings}, whose random "
                f"numbers cannot be saved. {_SEED_EACH_ROUND}"
            )
        if obj in self._seen and obj not in self._warned:
            # Whether the step calls `reset` cannot be seen, so this is not a refusal.
            self._warned.add(obj)
            logger.warning(
                "%s is an XGBoost booster that steps update in place with %s. It resumes exactly only if "
                "each step ends with its reset(), or boosts with xgboost.train(..., xgb_model=booster).",
                path,
                random_settings,
            )

    def _note(self, obj: Any, settings: dict[str, Any]) -> None:
        vars(obj)[_LAST_SEEN] = obj.num_boosted_rounds(), settings["seed"]
        self._seen.add(obj)

    def prepare(self, context: PrepareContext) -> None:
        super().prepare(context)
        # A booster that was saved only once has not shown yet whether steps go on boosting it.
        if "unseeded" in context.node and not context.mode.is_partial:
            context.add_warning(
                f"{context.node['path']} is an XGBoost booster with {context.node['unseeded']}. If steps go "
                f"on boosting it, they draw other random numbers than an unbroken run. {_SEED_EACH_ROUND}."
            )

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        if parts:
            super().fill(obj, parts, node)
            self._note(obj, _xgboost_settings(obj))


class LightGBMHandler(Handler):
    """`lightgbm.train` starts each call from the trees alone, so continuing through it is exact."""

    is_stored = False

    def __init__(self, kind: str) -> None:
        super().__init__(kind)
        self._first_seen_rounds: WeakKeyDictionary[Any, int] = WeakKeyDictionary()

    def refine(self, obj: Any, from_setup: bool, context: SaveContext) -> Handler:
        if hasattr(obj, "train_set"):
            rounds = obj.current_iteration()
            if rounds != self._first_seen_rounds.setdefault(obj, rounds):
                raise CannotSave(
                    "is a LightGBM booster that steps update in place, which a restored one cannot do. "
                    "Boost with lightgbm.train(..., init_model=booster)"
                )
        return GETSTATE


class NativeDatasetHandler(Handler):
    """The data is in the C++ library's memory, and `setup` builds it again."""

    is_stored = False

    def __init__(self, get_targets: Callable[[Any], list[Any]]) -> None:
        super().__init__("native_dataset")
        self._get_targets = get_targets

    def refine(self, obj: Any, from_setup: bool, context: SaveContext) -> Handler:
        name = type(obj).__name__
        if not from_setup:
            raise CannotSave(
                f"is a {name} that was made after setup. Make it in setup, or in a local variable"
            )
        hashes = [_hash_of_numbers(targets) for targets in self._get_targets(obj)]
        if context.at_setup:
            context.memo[id(obj)] = hashes
        elif context.memo[id(obj)] and context.memo[id(obj)] != hashes:
            raise CannotSave(
                f"is a {name} whose labels, weights or margins a step has changed. Change a copy in a local "
                "variable"
            )
        return LEFT_OUT


def _hash_of_numbers(numbers: Any) -> int:
    return xxhash.xxh3_64_intdigest(np.asarray(numbers, np.float32).tobytes())


def _xgboost_targets(matrix: Any) -> list[Any]:
    return [matrix.get_label(), matrix.get_weight(), matrix.get_base_margin()]


def _lightgbm_targets(dataset: Any) -> list[Any]:
    if dataset.label is None:  # they are read from a file or another dataset on first use
        return []
    weights = np.asarray(1 if dataset.weight is None else dataset.weight)
    return [dataset.label, [] if np.all(weights == 1) else weights]  # first use drops weights that are all 1


REGISTRATIONS = [
    Registration(XGBoostHandler("xgboost_booster"), class_names=["xgboost.Booster"]),
    Registration(LightGBMHandler("lightgbm_booster"), class_names=["lightgbm.Booster"]),
    Registration(NativeDatasetHandler(_xgboost_targets), class_names=["xgboost.DMatrix"]),
    Registration(NativeDatasetHandler(_lightgbm_targets), class_names=["lightgbm.Dataset"]),
]
