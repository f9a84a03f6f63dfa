"""Notices a variable that carries a value from one step to the next, such as `best_loss` or `global_step`.

A resume sets it back to its first value. That is only a warning, since training may not depend on it.
"""

import inspect
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from datetime import date
from functools import cache, partial
from numbers import Number
from types import CodeType, FunctionType
from typing import Any

from tune_resume.check import names
from tune_resume.state.registry import REGISTRY
from tune_resume.state.save.walk import Walk
from tune_resume.trial import frames
from tune_resume.trial.changed_in_place import (
    ChangesInPlace,
    container_base,
    first_and_last_items,
    is_users_class,
)
from tune_resume.trial.frames import Position, Variable
from tune_resume.trial.name_uses import UseFinder
from tune_resume.trial.untracked_changes import is_batches, is_module, or_none

_CLOCKS = (time.time, time.perf_counter, time.monotonic, time.process_time)
_TAKE_SOME_ITEMS = {"next", "zip", "islice", ".islice"}  # a step without these may only pass an iterator on


class CarriedVariables:
    def __init__(self) -> None:
        self._restored_at: Position | None = None
        self._first_values: dict[Variable, Any] = {}
        self._first_times: list[float] = []
        self._iterators: list[str] = []
        self._in_place: ChangesInPlace | None = None

    def on_restore(self) -> None:
        self._restored_at = frames.callers_position()

    def watch(self, tracked: Mapping[str, Any], walk: Callable[[], Walk], not_saved: Collection[str]) -> None:
        """Call it before the first step of a `for` loop."""
        self._first_values, self._iterators, self._in_place = {}, [], None
        self._first_times = [clock() for clock in _CLOCKS]
        or_none(partial(self._find_suspects, tracked, cache(walk), not_saved))

    def _find_suspects(
        self, tracked: Mapping[str, Any], walk: Callable[[], Walk], not_saved: Collection[str]
    ) -> None:
        restored_at, loop_at = self._restored_at, frames.callers_position()
        if restored_at is None or loop_at is None or restored_at.code is not loop_at.code:
            return  # any variable may have been set from what was restored
        variables = frames.callers_own_variables()
        finder = UseFinder(_functions_by_name(variables, loop_at.code.co_filename), loop_at.code.co_filename)
        after_restore = finder.uses(frames.before_loop(restored_at, loop_at))
        body = finder.uses(frames.loop_body(loop_at))
        # Such as the best weights so far, which only some steps set.
        read_afterwards = finder.uses(frames.after_loop(loop_at)).read_first
        sometimes_set = body.ever_set - body.always_set
        outlasting = [name for name in read_afterwards if name in sometimes_set]

        objects = {}
        for name in body.read_first | dict.fromkeys(outlasting):
            if name not in variables or name in after_restore.ever_set or name in not_saved:
                continue
            variable, value = variables[name]
            if any(value is each for each in tracked.values()):
                continue  # `ReboundVariables` watches the tracked ones
            may_be_restored_by_hand = name in after_restore.read_first
            if _is_iterator(value):
                is_advanced = type(value) is itertools.cycle or _TAKE_SOME_ITEMS & body.read_first.keys()
                if is_advanced and not may_be_restored_by_hand and id(value) not in walk().numbers:
                    self._iterators.append(name)
                continue
            if name in body.ever_set and not _is_timing(name, value):
                self._first_values[variable] = value
            if f"{name}[]" in body.read_first and not (may_be_restored_by_hand or names.holds_no_state(name)):
                objects[variable] = value
        self._in_place = ChangesInPlace(objects, body, walk, not_saved)

    def new_warnings(self) -> list[str]:
        warnings = [
            f"{name} is an iterator, whose position is not saved, so a resume starts it anew and may give "
            "other numbers. For a loader, track tune_resume.batches(loader) instead; otherwise go by the "
            f"step's number. If it does not matter, list {name!r} in not_saved."
            for name in self._iterators
        ]
        self._iterators = []
        for variable, first in list(self._first_values.items()):
            name, value = variable.name, variable.value()
            if _is_unchanged(value, first):
                continue
            del self._first_values[variable]
            if self._in_place:
                self._in_place.forget(variable)
            if or_none(partial(_may_be_state, value, first)) and not self._is_recent_timestamp(value):
                warnings.append(
                    f"The variable {name} carries a value from one step to the next and is not saved, so a "
                    "resume sets it back and may give other numbers. Keep the value in "
                    f"loop.state[{name!r}] and read it from there inside the step. If it does not matter, "
                    f"list {name!r} in not_saved."
                )
        return warnings + (self._in_place.new_warnings() if self._in_place else [])

    def _is_recent_timestamp(self, value: Any) -> bool:
        clocks = zip(self._first_times, _CLOCKS, strict=True)
        return type(value) is float and any(first <= value <= clock() for first, clock in clocks)


def _functions_by_name(
    variables: Mapping[str, tuple[Variable, Any]], filename: str
) -> dict[str, list[CodeType]]:
    """The functions of the loop's file, and the methods of the user's objects and of what they hold."""
    found: dict[str, list[CodeType]] = defaultdict(list)
    classes: dict[int, type] = {}  # by id, since a metaclass can make a class unhashable
    for name, (_, value) in variables.items():
        if type(value) is FunctionType and _code_of(value).co_filename == filename:
            found[name].append(_code_of(value))
        objects = [value, *frames.attributes_of(value).values()]
        for container in list(filter(container_base, objects)):
            items = first_and_last_items(container)
            objects += [item for _, item in items] if container_base(container) is dict else items
        classes |= {id(cls): cls for obj in objects for cls in type(obj).__mro__}
    for cls in classes.values():
        methods = vars(cls) if or_none(partial(is_users_class, cls)) else {}
        for name, method in methods.items():
            if type(method) is FunctionType:
                found[f".{name}"].append(_code_of(method))
    return found


def _code_of(function: FunctionType) -> CodeType:
    """Inside any decorator, such as `torch.no_grad()`."""
    inner = inspect.unwrap(function)
    return (inner if type(inner) is FunctionType else function).__code__


def _is_iterator(value: Any) -> bool:
    has_next = any("__next__" in vars(cls) for cls in type(value).__mro__)
    if not has_next or is_batches(value) or is_users_class(type(value)):  # these can be tracked
        return False
    return not REGISTRY.for_type(type(value)).stateless


def _is_timing(name: str, value: Any) -> bool:
    counts_steps = names.counts_steps(name) and type(value) is int
    return names.describes_the_process(name) and not names.is_scheduled(name) and not counts_steps


def _is_unchanged(value: Any, first: Any) -> bool:
    is_comparable = type(value) is type(first) and issubclass(type(value), (Number, str))
    return value is first or (is_comparable and value == first)


def _may_be_state(value: Any, first: Any) -> bool:
    handler = REGISTRY.for_type(type(value))
    if value is frames.MISSING or handler.stateless or issubclass(type(value), date):
        return False
    # Any other object that takes the place of None is more likely made on first use, as a log writer is.
    is_data = handler.array_library or container_base(value) or issubclass(type(value), Number)
    return bool(first is not None or is_data or is_module(value))
