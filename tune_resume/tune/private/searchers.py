"""Changes the limits of Ray's search algorithms: how many trials may be open, and how many in all."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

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


def raise_num_samples(search_algorithm: Any, num_samples: int) -> None:
    """Ray ignores `num_samples` on a resume."""
    if isinstance(search_algorithm, SearchGenerator):
        search_algorithm._total_samples = max(search_algorithm._total_samples, num_samples)
    elif isinstance(search_algorithm, BasicVariantGenerator) and len(search_algorithm._iterators) == 1:
        [samples] = search_algorithm._iterators
        if (extra := num_samples - samples.num_samples) > 0:
            if names.has(names.VARIANT_GENERATOR, "_total_samples"):
                trials_per_sample = search_algorithm._total_samples // samples.num_samples
                search_algorithm._total_samples += extra * trials_per_sample
            samples.num_samples += extra
            samples.num_samples_left += extra
            search_algorithm.set_state({"_finished": False})
