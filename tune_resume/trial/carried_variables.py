"""Notices a variable that carries a value from one step to the next, such as `best_loss` or `global_step`.

A resume sets it back to its first value. That is only a warning, since training may not depend on it.
"""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import partial
from numbers import Number
from types import CodeType, FunctionType
from typing import Any

from tune_resume.check import names
from tune_resume.state.registry import REGISTRY
from tune_resume.state.save.walk import Walk
from tune_resume.trial import frames
from tune_resume.trial.changed_in_place import ChangesInPlace, is_users_class
from tune_resume.trial.frames import Position, Variable
from tune_resume.trial.name_uses import UseFinder
from tune_resume.trial.untracked_changes import or_none

_CLOCKS = (time.time, time.perf_counter, time.monotonic, time.process_time)
_ENDLESS_ITERATORS = (itertools.cycle, itertools.count)


class CarriedVariables:
    def __init__(self) -> None:
        self._restored_at: Position | None = None
        self._first_values: dict[Variable, Any] = {}
        self._first_times: list[float] = []
        self._in_place: ChangesInPlace | None = None

    def on_restore(self) -> None:
        self._restored_at = frames.callers_position()

    def watch(self, tracked: Mapping[str, Any], walk: Callable[[], Walk], not_saved: Collection[str]) -> None:
        """Call it before the first step of a `for` loop."""
        self._first_values, self._in_place = {}, None
        self._first_times = [clock() for clock in _CLOCKS]
        restored_at, loop_at = self._restored_at, frames.callers_position()
        if restored_at is None or loop_at is None or restored_at.code is not loop_at.code:
            return  # any variable may have been set from what was restored
        variables = frames.callers_own_variables()
        finder = UseFinder(_functions_by_name(variables, loop_at.code.co_filename), loop_at.code.co_filename)
        after_restore = finder.uses(frames.instructions_between(restored_at, loop_at))
        body = finder.uses(frames.loop_body(loop_at))

        objects = {}
        for name in body.read_first:
            if name not in variables or name in after_restore.ever_set or name in not_saved:
                continue
            variable, value = variables[name]
            if any(value is each for each in tracked.values()):
                continue  # `ReboundVariables` watches the tracked ones
            if type(value) in _ENDLESS_ITERATORS or (name in body.ever_set and not _is_timing(name)):
                self._first_values[variable] = value
            may_be_restored_by_hand = name in after_restore.read_first
            if f"{name}[]" in body.read_first and not (may_be_restored_by_hand or names.holds_no_state(name)):
                objects[variable] = value
        self._in_place = ChangesInPlace(objects, body, walk, not_saved)

    def new_warnings(self) -> list[str]:
        warnings = []
        for variable, first in list(self._first_values.items()):
            name, value = variable.name, variable.value()
            if value is first and type(value) in _ENDLESS_ITERATORS:
                warnings.append(
                    f"{name} is an itertools.{type(value).__name__}, whose position is not saved, so a "
                    "resume starts it anew and may give other numbers. For a loader, track "
                    "tune_resume.batches(loader) instead; otherwise go by the step's number. If it does not "
                    f"matter, list {name!r} in not_saved."
                )
            elif _is_unchanged(value, first):
                continue
            elif _is_data(value) and not self._is_recent_timestamp(value):
                warnings.append(
                    f"The variable {name} carries a value from one step to the next and is not saved, so a "
                    "resume sets it back and may give other numbers. Keep the value in "
                    f"loop.state[{name!r}] and read it from there inside the step. If it does not matter, "
                    f"list {name!r} in not_saved."
                )
            del self._first_values[variable]
            self._forget_contents(variable)
        return warnings + (self._in_place.new_warnings() if self._in_place else [])

    def _forget_contents(self, variable: Variable) -> None:
        if self._in_place:
            self._in_place.forget(variable)

    def _is_recent_timestamp(self, value: Any) -> bool:
        clocks = zip(self._first_times, _CLOCKS, strict=True)
        return type(value) is float and any(first <= value <= clock() for first, clock in clocks)


def _functions_by_name(
    variables: Mapping[str, tuple[Variable, Any]], filename: str
) -> dict[str, set[CodeType]]:
    """The functions of the loop's file, and the methods of the user's objects and of their attributes."""
    found: dict[str, set[CodeType]] = defaultdict(set)
    classes: dict[int, type] = {}  # by id, since a metaclass can make a class unhashable
    for name, (_, value) in variables.items():
        if type(value) is FunctionType and value.__code__.co_filename == filename:
            found[name].add(value.__code__)
        for obj in (value, *frames.attributes_of(value).values()):
            classes |= {id(cls): cls for cls in type(obj).__mro__}
    for cls in classes.values():
        methods = vars(cls) if or_none(partial(is_users_class, cls)) else {}
        for name, method in methods.items():
            if type(method) is FunctionType:
                found[f".{name}"].add(method.__code__)
    return found


def _is_timing(name: str) -> bool:
    return names.describes_the_process(name) and not names.is_scheduled(name)


def _is_unchanged(value: Any, first: Any) -> bool:
    return value is first or (type(value) is type(first) and isinstance(value, Number) and value == first)


def _is_data(value: Any) -> bool:
    """Any other object is more likely made on first use, as a log writer is."""
    is_array = REGISTRY.for_type(type(value)).array_library is not None
    return is_array or issubclass(type(value), (Number, list, tuple, dict, set))
