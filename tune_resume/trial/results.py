"""Prepares the results that a trial reports and stores."""

import math
from collections.abc import Mapping
from typing import Any

from tune_resume.log import logger

USER_KEY_PREFIX = "user_"


def with_plain_numbers(result: Mapping[str, Any]) -> dict[str, Any]:
    """A copy in which tensors and JAX arrays are lists, and any array of one element is a number.

    A tensor would make the driver import torch, and would keep the step's graph alive. A list of one
    number would rank last.
    """
    return {key: _plain(value) for key, value in result.items()}


def make_numbers_plain(result: dict[str, Any]) -> None:
    """The same in place, for a result that reaches the driver. It then reads back from JSON as it was."""
    for key, value in result.items():
        if str(key).partition("/")[0] != "config":
            result[key] = _plain(value)


def _plain(value: Any) -> Any:
    if type(value) is dict:
        return with_plain_numbers(value)
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    shape = getattr(value, "shape", None)
    if isinstance(shape, tuple) and math.prod(shape) == 1 and hasattr(value, "item"):
        return value.item()
    is_tensor = hasattr(value, "detach")
    return value.tolist() if is_tensor or _is_jax_array(value) else value


def convert_jax_arrays(result: dict[str, Any]) -> None:
    """In place. Ray would log a JAX scalar as text, and the driver would import JAX to receive it."""
    for key, value in result.items():
        if _is_jax_array(value):
            result[key] = _plain(value)
        elif type(value) is dict and key != "config":
            result[key] = dict(value)  # the step's own dict may be part of its state
            convert_jax_arrays(result[key])


def _is_jax_array(value: Any) -> bool:
    return hasattr(type(value), "addressable_shards")


class ReservedKeys:
    """Keeps the values that a step reports under the names of the package's own result keys."""

    def __init__(self) -> None:
        self._warned: set[str] = set()

    def rename_users_values(self, result: dict[str, Any], own_keys: Mapping[str, Any]) -> None:
        for key, own_value in own_keys.items():
            if key not in result or repr(result[key]) == repr(own_value):
                continue
            result.setdefault(USER_KEY_PREFIX + key, result[key])
            if key not in self._warned:
                self._warned.add(key)
                logger.warning(
                    "The result key %r is tune_resume's own, so your value is reported as %r. "
                    "Report it under another name.",
                    key,
                    USER_KEY_PREFIX + key,
                )
