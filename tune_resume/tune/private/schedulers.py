"""The insides of Ray's schedulers: the arguments that they were made with, and when PBT perturbs."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray.tune.schedulers import AsyncHyperBandScheduler, PopulationBasedTraining
from ray.tune.utils import flatten_dict

from tune_resume.storage.json_data import to_json
from tune_resume.tune.private import names


def arguments_of(scheduler: Any) -> dict[str, Any]:
    """Its plain attributes. In a scheduler that has not run yet, those are its arguments."""
    found = {
        name.lstrip("_"): value
        for name, value in vars(scheduler).items()
        if type(value) in (bool, int, float, str)
    }
    has_rungs = names.has(names.ASHA, "_brackets") and names.has(names.ASHA_BRACKET, "_rungs")
    if isinstance(scheduler, AsyncHyperBandScheduler) and has_rungs:
        found["rungs"] = str([[float(at) for at, _ in bracket._rungs] for bracket in scheduler._brackets])
    if mutations := getattr(scheduler, "_hyperparam_mutations", None):
        ranges = {name: getattr(how, "domain_str", how) for name, how in flatten_dict(mutations).items()}
        found["hyperparam_mutations"] = str(to_json(ranges))
    return found


@contextmanager
def perturbation_put_off(scheduler: Any) -> Iterator[None]:
    """Inside, synchronous PBT pauses even the last trial to arrive, as it does the others."""
    if not (
        isinstance(scheduler, PopulationBasedTraining) and names.has(names.PBT, "_next_perturbation_sync")
    ):
        yield
        return
    due_at, scheduler._next_perturbation_sync = scheduler._next_perturbation_sync, math.inf
    try:
        yield
    finally:
        scheduler._next_perturbation_sync = due_at
