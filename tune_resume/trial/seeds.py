"""Chooses the seed for a new trial's `setup`."""

import re
import zlib
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from tune_resume.storage.path import StoragePath


def requested_seed(config: Mapping[str, Any], given: object) -> int | None:
    """`config["seed"]`, else the given one. None if neither is an integer."""
    for candidate in (config.get("seed"), given):
        if isinstance(candidate, Integral):
            return int(candidate) % 2**32  # NumPy takes no larger seed
    return None


def choose_seed(
    config: Mapping[str, Any], given: object, folder: StoragePath | None, trial_id: str | None
) -> int:
    """`config["seed"]`, else the given one, else the trial's number in its search, else 0."""
    if (requested := requested_seed(config, given)) is not None:
        return requested
    if folder is None or trial_id is None:
        return 0
    # Trial ids are random. The number that follows one in Ray's folder names is the same in every run.
    numbered = re.search(rf"{re.escape(trial_id)}_(\d+)", folder.name)
    if numbered:
        return int(numbered[1])
    return zlib.crc32(trial_id.encode())  # the user chose the folders' names
