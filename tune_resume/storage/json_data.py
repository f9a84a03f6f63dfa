"""Turn any value, such as a config or a result, into data that JSON can hold."""

import math
from collections.abc import Mapping
from typing import Any

MAX_ARRAY_ITEMS = 10_000  # a larger array, such as a data set in a config, is only described


def to_json(value: Any) -> Any:
    """`value` as JSON data. What JSON cannot hold becomes text that is the same in every process."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [to_json(item) for item in value]
    if isinstance(value, (set, frozenset)):
        return sorted((to_json(item) for item in value), key=repr)
    if hasattr(value, "tolist") and not isinstance(value, type):
        return _array_to_json(value)
    text = str(value)
    if " at 0x" in text:  # an address differs in every process
        name = getattr(value, "__qualname__", type(value).__qualname__)
        return f"<{name}>"
    return text


def _array_to_json(array: Any) -> Any:
    shape = getattr(array, "shape", ())
    if math.prod(shape) > MAX_ARRAY_ITEMS:
        return f"<{type(array).__name__} of shape {tuple(shape)}>"
    converted = array.tolist()
    if type(converted) is type(array):  # such as np.longdouble, which has no Python equivalent
        return str(array)
    return to_json(converted)
