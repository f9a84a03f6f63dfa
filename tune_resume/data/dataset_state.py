"""What a dataset holds that decides its rows, and how to wind that back for a moment.

A checkpoint restores a dataset as it was at the save. But a stream must be read again from the dataset as
it was when the epoch began, and workers must get the copy that the earlier workers had.
"""

import random
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tune_resume.state import values
from tune_resume.state.arrays.torch_arrays import TORCH
from tune_resume.state.handlers.attributes import get_attributes, set_attributes
from tune_resume.state.handlers.base import same_objects
from tune_resume.state.names import class_name
from tune_resume.state.registry import handler_for_type

MAX_OBJECTS = 2048
MAX_ITEMS = 64  # a longer container holds data, and is not searched
MAX_ARRAY_BYTES = 16 << 20

Snapshot = dict[str, Any]  # values by path


def reachable(roots: dict[str, Any]) -> dict[str, Any]:
    """`roots` and the objects inside them, by path, nearest first."""
    found: dict[str, Any] = {}
    global_generators = (np.random.random.__self__, random.random.__self__)  # type: ignore[attr-defined]
    seen = set(map(id, global_generators))
    queue = deque(roots.items())
    while queue and len(found) < MAX_OBJECTS:
        path, obj = queue.popleft()
        if id(obj) not in seen and not _is_plain(obj):
            seen.add(id(obj))
            found[path] = obj
            queue += [(path + label, part) for label, part in _parts(obj).items()]
    return found


def generators_in(roots: dict[str, Any]) -> list[Any]:
    return [obj for obj in reachable(roots).values() if handler_for_type(type(obj)).is_rng]


def take_snapshot(roots: dict[str, Any]) -> Snapshot:
    """Plain attributes, the items of lists, small arrays and tensors, and the states of generators."""
    snapshot: Snapshot = {}
    for path, obj in reachable(roots).items():
        if handler_for_type(type(obj)).is_rng:
            snapshot[path] = _generator_state(obj)
        elif type(obj) in (list, deque):
            snapshot[path] = list(obj)
        elif _is_small_array(obj):
            snapshot[path] = obj.copy()
        elif _is_small_tensor(obj):
            snapshot[path] = obj.detach().clone()
        for name, value in _attributes(obj).items():
            if _is_plain(value):
                snapshot[f"{path}.{name}"] = value
    return snapshot


def changed_since(snapshot: Snapshot, roots: dict[str, Any]) -> Snapshot:
    """The part of `snapshot` that no longer holds. Only this needs to be saved."""
    now = take_snapshot(roots)
    return {path: value for path, value in snapshot.items() if path in now and not _same(value, now[path])}


@contextmanager
def wound_back(roots: dict[str, Any], earlier: Snapshot) -> Iterator[Snapshot]:
    """Apply what `changed_since` returned, until the block ends. Yields the whole earlier snapshot."""
    now = take_snapshot(roots)
    earlier = {path: value for path, value in earlier.items() if path in now}
    _apply(roots, earlier)
    try:
        yield now | earlier
    finally:
        _apply(roots, {path: now[path] for path in earlier})


@contextmanager
def keeping_generators(roots: dict[str, Any]) -> Iterator[None]:
    """When the block ends, the generators inside `roots` are as they were when it began."""
    states = [(generator, _generator_state(generator)) for generator in generators_in(roots)]
    try:
        yield
    finally:
        for generator, state in states:
            _set_generator_state(generator, state)


def _apply(roots: dict[str, Any], snapshot: Snapshot) -> None:
    objects = reachable(roots) if snapshot else {}
    for path, value in snapshot.items():
        obj = objects.get(path)
        if obj is None:
            owner, _, name = path.rpartition(".")
            if owner in objects and _is_plain(value):
                set_attributes(objects[owner], {name: value})
        elif handler_for_type(type(obj)).is_rng:
            _set_generator_state(obj, value)
        elif type(obj) in (list, deque) and type(value) is list:
            obj.clear()
            obj.extend(value)
        elif _is_small_array(obj) and np.shape(value) == obj.shape:
            obj[...] = value
        elif _is_small_tensor(obj) and _is_tensor(value) and value.shape == obj.shape:
            obj.data.copy_(value)


def _parts(obj: Any) -> dict[str, Any]:
    handler = handler_for_type(type(obj))
    if handler.is_code:  # a closure or a `partial`
        return {f"[{index}]": part for index, part in enumerate(handler.children(obj))}
    if isinstance(obj, dict | list | tuple):
        items = obj.values() if isinstance(obj, dict) else obj
        return {f"[{index}]": item for index, item in enumerate(items)} if len(obj) <= MAX_ITEMS else {}
    return {f".{name}": value for name, value in _attributes(obj).items()}


def _attributes(obj: Any) -> dict[str, Any]:
    handler = handler_for_type(type(obj))
    return {} if handler.stateless or handler.is_rng else get_attributes(obj)


def _is_plain(value: Any) -> bool:
    return values.encode(value) is not values.NOT_PLAIN


def _is_small_array(obj: Any) -> bool:
    return type(obj) is np.ndarray and obj.flags.writeable and obj.nbytes <= MAX_ARRAY_BYTES


def _is_tensor(obj: Any) -> bool:
    return class_name(type(obj)) in ("torch:Tensor", "torch.nn.parameter:Parameter")


def _is_small_tensor(obj: Any) -> bool:
    """Not one in shared memory, of which workers have no copy; nor an expanded one, which is read-only."""
    if not _is_tensor(obj) or not obj.is_cpu or str(obj.layout) != "torch.strided":
        return False
    if obj.is_nested or obj.is_quantized or obj.is_inference() or obj.is_shared():
        return False
    return obj.nbytes <= MAX_ARRAY_BYTES and 0 not in obj.stride()


def _generator_state(generator: Any) -> dict[str, Any]:
    if isinstance(generator, np.random.Generator):
        generator = generator.bit_generator
    if isinstance(generator, np.random.BitGenerator):
        return dict(generator.state)
    if isinstance(generator, np.random.RandomState):
        return dict(generator.get_state(legacy=False))
    if isinstance(generator, random.Random):
        return {"state": generator.getstate()}
    return {"state": generator.get_state().numpy()}


def _set_generator_state(generator: Any, state: dict[str, Any]) -> None:
    if isinstance(generator, np.random.Generator):
        generator = generator.bit_generator
    if isinstance(generator, np.random.BitGenerator):
        generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, random.Random):
        generator.setstate(state["state"])
    else:
        import torch

        generator.set_state(torch.from_numpy(state["state"]))


def _same(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if type(first) is list:
        return same_objects(first, second)
    if type(first) is dict:
        return first.keys() == second.keys() and all(_same(first[key], second[key]) for key in first)
    if type(first) is np.ndarray:
        return first.tobytes() == second.tobytes()
    if _is_tensor(first):
        return np.array_equal(TORCH.to_bytes(first), TORCH.to_bytes(second))
    return first is second or bool(first == second)
