"""The driver's time limits that environment variables set."""

import os
from contextlib import suppress


def seconds_from_environment(variable: str, default_s: float) -> float:
    text = os.environ.get(variable, str(default_s))
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise ValueError(f"{variable} is {text!r}; it must be a number of seconds above 0.")
