"""Reads a search space, in the form that `tune.run` gives to a search algorithm."""

import copy
import math
from collections.abc import Iterator
from enum import Enum
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
from ray.tune.search import sample
from ray.tune.search.variant_generator import assign_value, parse_spec_vars

Path = tuple[Any, ...]
Config = dict[str, Any]

# Ray puts a pair of one of these and a hash in the place of a `sample_from`, and of any other object.
_FUNCTION, _OBJECT = "__fn_ph", "__ref_ph"


def _leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    is_grid = isinstance(value, dict) and list(value) == ["grid_search"]
    if isinstance(value, dict) and value and not is_grid:
        for key, item in value.items():
            yield from _leaves(item, (*path, key))
    elif isinstance(value, list | tuple) and value and not _is_placeholder(value, _FUNCTION, _OBJECT):
        for index, item in enumerate(value):
            yield from _leaves(item, (*path, index))
    else:
        yield path, value


def _is_placeholder(value: Any, *tokens: str) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], str) and value[0] in tokens


def _name(path: Path) -> str:
    return "/".join(map(str, path))


def value_at(config: Any, path: Path) -> Any:
    for key in path:
        config = config[key]
    return config


def function_paths(config: Config) -> list[Path]:
    """Where the config has a `sample_from`."""
    return [path for path, value in _leaves(config) if _is_placeholder(value, _FUNCTION)]


def has_nested_domain(domain: sample.Domain) -> bool:
    """Whether some option of a choice or a grid is itself sampled."""
    options = {"options": getattr(domain, "categories", [])}
    _, domains, grids = parse_spec_vars(options)
    return bool(domains or grids or function_paths(options))


class Grid:
    """The points of a space's `grid_search`es, in Ray's order. One costs the same however many there are."""

    def __init__(self, config: Config) -> None:
        self.config = config
        _, domains, self._axes = parse_spec_vars(config)
        self.size = 0  # if there is no grid, or one that only Ray can list
        if self._axes and not any(has_nested_domain(domain) for _, domain in domains + self._axes):
            self.size = math.prod(len(axis) for _, axis in self._axes)
            self._without_axes = copy.deepcopy(config)
            for path, _ in self._axes:
                assign_value(self._without_axes, path, None)

    def point(self, number: int) -> Config:
        """The space with one option on each axis. After the last point, it begins again."""
        config = copy.deepcopy(self._without_axes)
        for path, axis in self._axes:  # the first changes fastest
            number, index = divmod(number, len(axis))
            assign_value(config, path, {"grid_search": [axis[index]]})
        return config


def why_no_model(config: Config) -> str | None:
    """What in the space the BOHB model cannot express, if anything."""
    _, domains, grids = parse_spec_vars(config)
    if grids:
        return f"{_name(grids[0][0])} is a grid_search"
    if functions := function_paths(config):
        return f"{_name(functions[0])} is a sample_from"
    for path, domain in domains:
        sampler = domain.get_sampler()
        parts = (domain, sampler, getattr(sampler, "sampler", sampler))
        if domain.is_function() or any(type(part).__module__ != sample.__name__ for part in parts):
            return f"{_name(path)} has a sampler of its own"
        if has_nested_domain(domain):
            return f"{_name(path)} has options that are sampled in turn"
    return None


def _describe(value: Any) -> str:
    if _is_placeholder(value, _FUNCTION, _OBJECT):
        return "a sample_from" if value[0] == _FUNCTION else "an object"
    if isinstance(value, sample.Categorical):
        return f"choice({_describe(value.categories)})"
    if isinstance(value, sample.Domain):
        sampler, step = value.get_sampler(), ""
        if isinstance(sampler, sample.Quantized):
            sampler, step = sampler.sampler, f" in steps of {sampler.q}"
        if isinstance(sampler, sample.Normal):
            return f"normal({sampler.mean}, {sampler.sd}){step}"
        kind = type(sampler).__name__.strip("_").lower()
        return f"{kind} {type(value).__name__.lower()}{value.domain_str}{step}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_describe(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_describe, value)) + "]"
    return repr(value)


def differences(before: Config, now: Config) -> dict[Path, str]:
    """Each place at which two spaces differ, with a phrase that says how."""
    old, new = ({path: _describe(value) for path, value in _leaves(space) if path} for space in (before, now))
    return {
        path: f"{_name(path)} was {old.get(path, 'absent')} and is now {new.get(path, 'absent')}"
        for path in {**old, **new}
        if old.get(path) != new.get(path)
    }


def describe_object(path: Path, value: Any) -> tuple[str, str]:
    """Its place, and what stays the same from one run to the next. For a dataset, say, only its type does."""
    if isinstance(value, np.generic | Enum):
        return _name(path), str(value)
    if isinstance(value, type | FunctionType | BuiltinFunctionType):
        return _name(path), value.__qualname__
    return _name(path), f"a {type(value).__qualname__}"


def varied_paths(*configs: Config) -> tuple[set[Path], set[Path]]:
    """The places that any of the spaces samples from a distribution, and those that are a grid."""
    domains = {path for config in configs for path in order(config)}
    grids = {path for config in configs for path, _ in parse_spec_vars(config)[2]}
    return domains, grids


def order(config: Config) -> list[Path]:
    """Of the draws for one configuration."""
    return [path for path, _ in parse_spec_vars(config)[1]]
