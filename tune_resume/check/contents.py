"""Reads the values in a checkpoint that this process has just written.

It may unpickle, so it must never be given anybody else's checkpoint.
"""

import json
import pickle
import sys
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tune_resume.check.values import Key, Value, array_value, plain_value
from tune_resume.state.format.listing import Item, each_item
from tune_resume.storage.layout import PACKAGE_DIR, RAY_METADATA
from tune_resume.storage.path import StoragePath

MAX_DEPTH = 12
MAX_LIST_ITEMS = 1000


def attribute_values(checkpoint: StoragePath, in_full: bool = False) -> dict[Key, Value]:
    """What a `ResumableTrainable` or a `Loop` saved."""
    return {
        Key("attribute", path): _attribute_value(item, contents, in_full)
        for path, item, contents in each_item(checkpoint)
    }


def _attribute_value(item: Item, contents: list[Any], in_full: bool) -> Value:
    shown = item.description
    if shown.startswith(("pickled ", "the same as ")):
        return Value(shown, item.digest, is_opaque=True)
    if contents and all(isinstance(part, np.ndarray) for part in contents):
        # By its bytes. The item's digest also covers flags, such as whether a tensor has a grad_fn.
        return array_value(contents, shown, in_full)
    value = plain_value(contents, shown)
    return value if value.numbers is not None or value.digest == "timestamp" else Value(shown, item.digest)


def file_values(folder: Path, in_full: bool = False) -> dict[Key, Value]:
    """The floats in the files that the user's own code saved.

    Frameworks also store counters and paths that a resume changes harmlessly, so the rest is left out.
    """
    values = {}
    for file in sorted(folder.rglob("*")):
        relative = file.relative_to(folder)
        if not file.is_file() or relative.parts[0] in (PACKAGE_DIR, RAY_METADATA):
            continue
        # Any file may be there, and a loader may raise anything. Such a file is not compared.
        with suppress(Exception):
            for name, value in _floats(_load(file), relative.as_posix(), in_full, MAX_DEPTH):
                values[Key("file", name)] = value
    return values


def _load(file: Path) -> Any:
    if file.suffix == ".npy":
        return np.load(file)
    if file.suffix == ".npz":
        with np.load(file) as arrays:
            return dict(arrays)
    if file.suffix == ".safetensors":
        from safetensors.numpy import load_file

        return load_file(file)
    with file.open("rb") as stream:
        start = stream.read(1)
        stream.seek(0)
        if start == pickle.PROTO:
            return pickle.load(stream)
        if start in b"{[-0123456789":
            return json.load(stream)
    if zipfile.is_zipfile(file) and (torch := sys.modules.get("torch")):
        return torch.load(file, map_location="cpu", weights_only=False, mmap=True)
    return None


def _floats(value: Any, name: str, in_full: bool, depth: int) -> Iterator[tuple[str, Value]]:
    if hasattr(value, "detach") and value.is_floating_point():
        value = value.detach().cpu()
        value = (value.float() if value.element_size() < 4 else value).numpy()
    if isinstance(value, np.ndarray):
        # A lone number in an array is a callback's record, such as the best score, more often than a weight.
        if value.dtype.kind == "f" and value.size > 1:
            shown = f"{value.dtype} {list(value.shape)}"
            yield name, array_value([value.ravel()], shown, in_full)
    elif isinstance(value, float):
        yield name, plain_value(float(value))
    elif isinstance(value, (list, tuple)) and value and all(isinstance(item, float) for item in value):
        numbers = array_value([np.array(value)], f"list of {len(value):,}", in_full)
        yield name, replace(numbers, is_array=False)
    elif depth:
        for label, part in _parts(value):
            yield from _floats(part, name + label, in_full, depth - 1)


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", part) for key, part in value.items() if isinstance(key, (str, int))]
    if isinstance(value, (list, tuple)):
        return [(f"[{index}]", part) for index, part in enumerate(value[:MAX_LIST_ITEMS])]
    return []
