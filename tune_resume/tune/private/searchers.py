"""The insides of Ray's search algorithms: their limits, their spaces, and where their draws come from."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from ray.tune.search import BasicVariantGenerator, ConcurrencyLimiter, SearchGenerator

from tune_resume.tune.private import names


def searchers_in(search_algorithm: Any) -> Iterator[Any]:
    """The search algorithm and each searcher that it wraps, outermost first."""
    searcher = search_algorithm
    while searcher is not None:
        yield searcher
        searcher = getattr(searcher, "searcher", None)


def is_bohb(searcher: Any) -> bool:
    return hasattr(searcher, "bohber")  # importing TuneBOHB would take a second


def _caps(search_algorithm: Any) -> list[tuple[Any, str, int | None]]:
    """Each cap on open trials: its owner, its attribute and its value."""
    caps = []
    for searcher in searchers_in(search_algorithm):
        if isinstance(searcher, (BasicVariantGenerator, ConcurrencyLimiter)):
            caps.append((searcher, "max_concurrent", searcher.max_concurrent))
        elif is_bohb(searcher):
            caps.append((searcher, "_max_concurrent", searcher._max_concurrent))
    return caps


def concurrency_cap(search_algorithm: Any) -> int:
    return min((cap for _, _, cap in _caps(search_algorithm) if cap), default=sys.maxsize)


@contextmanager
def uncapped(search_algorithm: Any) -> Iterator[None]:
    caps = _caps(search_algorithm)
    for owner, name, _ in caps:
        setattr(owner, name, sys.maxsize)
    try:
        yield
    finally:
        for owner, name, cap in caps:
            setattr(owner, name, cap)


def _samples(search_algorithm: Any) -> Any:
    """The iterator from which Ray's random sampler makes trials. None for any other algorithm."""
    if isinstance(search_algorithm, BasicVariantGenerator) and len(search_algorithm._iterators) == 1:
        return search_algorithm._iterators[0]
    return None


def spec_of(search_algorithm: Any) -> dict[str, Any]:
    """What it makes new trials from, such as "config" and "stop". Empty for an unknown algorithm."""
    if isinstance(search_algorithm, SearchGenerator):
        return search_algorithm.get_state()["experiment"].spec
    return samples.unresolved_spec if (samples := _samples(search_algorithm)) else {}


def describe_own_space(search_algorithm: Any) -> str | None:
    """The space that a searcher holds. Ray's searchers mostly use this one name for it."""
    space = getattr(list(searchers_in(search_algorithm))[-1], "_space", None)
    if space is None or callable(space):
        return None
    return " ".join(re.sub(r" at 0x[0-9a-fA-F]+", "", repr(space)).split())


def is_default(search_algorithm: Any) -> bool:
    """Whether it is what `tune.run` makes when it is given no `search_alg`."""
    samples = _samples(search_algorithm)
    if type(search_algorithm) is not BasicVariantGenerator or samples is None:
        return False
    is_seeded = samples.random_state.rng is not np.random
    return not (is_seeded or samples.num_points_to_evaluate or samples.constant_grid_search)


def has_samples_left(search_algorithm: BasicVariantGenerator) -> bool:
    return _samples(search_algorithm).num_samples_left > 0


@contextmanager
def drawing_from(search_algorithm: BasicVariantGenerator, generator: np.random.RandomState) -> Iterator[None]:
    samples = _samples(search_algorithm)
    own, samples.random_state = samples.random_state, generator
    try:
        yield
    finally:
        samples.random_state = own


@contextmanager
def one_grid_point(
    search_algorithm: Any, size: int, point: Callable[[int], dict[str, Any]]
) -> Iterator[None]:
    """Show Ray's sampler only the next point of a grid. It would list all of them, and save that list."""
    samples = _samples(search_algorithm)
    if (
        not size
        or not samples
        or samples.num_samples_left <= 0
        or samples.num_points_to_evaluate
        or samples.constant_grid_search
        or (samples.variants and samples.variants.has_next())
    ):
        yield
        return
    whole, made = samples.unresolved_spec, samples.counter
    samples.unresolved_spec = {**whole, "config": point(made)}
    try:
        yield
    finally:
        samples.unresolved_spec = whole
    if samples.counter > made and samples.counter % size:
        samples.num_samples_left += 1  # a sample is the whole grid


def raise_num_samples(search_algorithm: Any, num_samples: int) -> None:
    """Ray ignores `num_samples` on a resume."""
    if isinstance(search_algorithm, SearchGenerator):
        state = search_algorithm.get_state()
        search_algorithm.set_state({**state, "total_samples": max(state["total_samples"], num_samples)})
    elif (samples := _samples(search_algorithm)) and (extra := num_samples - samples.num_samples) > 0:
        if names.has(names.VARIANT_GENERATOR, "_total_samples"):
            trials_per_sample = search_algorithm._total_samples // samples.num_samples
            search_algorithm._total_samples += extra * trials_per_sample
        samples.num_samples += extra
        samples.num_samples_left += extra
        search_algorithm.set_state({"_finished": False})
