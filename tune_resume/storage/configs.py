"""A trial's config as a manifest stores it, and whether it has changed."""

from collections.abc import Mapping
from numbers import Number
from pathlib import PurePath
from typing import Any

from tune_resume.storage.json_data import to_json

_IMMUTABLE = (str, bytes, Number, PurePath, type(None))


def config_to_json(config: Any) -> dict[str, Any]:
    """Accepts a mapping, or an object whose attributes are the settings."""
    return dict(to_json(_settings(config)))


def changed_keys(stored: Any, config: Any) -> list[str]:
    """The keys in which `config` differs from an earlier `config_to_json`. NaN equals NaN."""
    if not isinstance(stored, dict):  # format 1 stored a config object as text
        return [] if stored == to_json(config) else ["config"]
    current = config_to_json(config)
    in_only_one = stored.keys() ^ current.keys()
    differing = {key for key in stored.keys() & current.keys() if not _same(stored[key], current[key])}
    return sorted(in_only_one | differing)


class ConfigSnapshot:
    """Tells whether a config has changed since. Fast enough to ask after every step, even of a large one."""

    def __init__(self, config: Any) -> None:
        self._json = config_to_json(config)
        self._copy = _comparable_copy(_settings(config))

    def changed_keys(self, config: Any) -> list[str]:
        try:
            if self._copy == _settings(config):
                return []
        except (ValueError, RuntimeError):
            pass  # a number became an array or a tensor, whose `==` has no single answer
        return changed_keys(self._json, config)


class _EqualAsJson:
    """Stands for an object that may change in place, or whose own `==` cannot be relied on."""

    def __init__(self, value: Any) -> None:
        self._json = to_json(value)

    def __eq__(self, other: object) -> bool:
        return _same(self._json, to_json(other))


def _comparable_copy(value: Any) -> Any:
    if isinstance(value, _IMMUTABLE):
        return value  # shared, so that a container's `==` need only compare addresses
    if isinstance(value, dict):
        return {key: _comparable_copy(item) for key, item in value.items()}
    if type(value) in (list, tuple, set, frozenset) and all(isinstance(item, _IMMUTABLE) for item in value):
        return type(value)(value)
    if type(value) in (list, tuple):
        return type(value)(_comparable_copy(item) for item in value)
    return _EqualAsJson(value)


def _settings(config: Any) -> Mapping[str, Any]:
    if isinstance(config, Mapping):
        return config
    return getattr(config, "__dict__", {"config": config})


def _same(first: Any, second: Any) -> bool:
    """`==` for JSON data, except that NaN equals NaN."""
    if first == second:
        return True
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_same(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_same, first, second))
    return bool(first != first and second != second)  # only NaN differs from itself
