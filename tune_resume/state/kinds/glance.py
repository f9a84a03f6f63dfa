"""A quick look inside what is left out, for the state that it may hold after all."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from tune_resume.state import values
from tune_resume.state.kinds.containers import CONTAINERS
from tune_resume.state.kinds.objects import attributes

if TYPE_CHECKING:
    from tune_resume.state.walk import Walk

GENERATORS = frozenset({"random", "numpy_generator", "random_state", "torch_generator"})
SAMPLES, MOST = 256, 2048
_ORDERED = {kind.name: kind for kind in CONTAINERS if kind.base not in (set, frozenset)}


def held_by(obj: Any, walk: Walk) -> list[Any]:
    if (kind := walk.kind_name(obj)) in _ORDERED:
        return [item for column in _ORDERED[kind].columns(obj) for item in column]
    if kind in ("object", "getstate", "module"):
        return list(attributes(obj).values())
    if isinstance(obj, partial):
        return [obj.func, *obj.args, *obj.keywords.values()]
    if type(obj) is FunctionType:
        held = list(obj.__defaults__ or ())
        for cell in obj.__closure__ or ():
            with suppress(ValueError):  # an empty one
                held.append(cell.cell_contents)
        return held
    return [obj.__self__] if type(obj) is MethodType else []


def glance(starts: list[Any], walk: Walk) -> list[Any]:
    """These and what lies inside them, except what is saved anyway. Long containers are only sampled."""
    found, seen, queue = list[Any](), set(), list(starts)
    for obj in queue:
        if values.encode(obj) is not values.NOT_PLAIN:
            found.append(obj)
        elif id(obj) not in seen and not walk.is_known(obj):
            seen.add(id(obj))
            found.append(obj)
            if len(queue) < MOST:
                held = held_by(obj, walk)
                queue += held[:: len(held) // SAMPLES + 1]
    return found
