"""Notices a variable that carries a value from one step to the next, such as `best_loss` or `global_step`.

A resume sets it back to its first value. That is only a warning, since training may not depend on it.
"""

import dis
import itertools
import re
import time
from collections.abc import Collection, Iterator, Mapping
from numbers import Number
from types import FunctionType
from typing import Any

from tune_resume.check import names
from tune_resume.state.registry import REGISTRY
from tune_resume.trial import frames
from tune_resume.trial.frames import Position, Variable

# From Python 3.13, one instruction can use two variables. `_AND_CLEAR` only makes room for a comprehension's.
_USES_A_VARIABLE = re.compile(r"(LOAD|STORE)_(FAST|NAME|GLOBAL|DEREF)(?!_AND_CLEAR)")
_CLOCKS = (time.time, time.perf_counter, time.monotonic, time.process_time)
_ENDLESS_ITERATORS = (itertools.cycle, itertools.count)


class CarriedVariables:
    def __init__(self) -> None:
        self._restored_at: Position | None = None
        self._first_values: dict[Variable, Any] = {}
        self._first_times: list[float] = []

    def on_restore(self) -> None:
        self._restored_at = frames.callers_position()

    def watch(self, tracked: Mapping[str, Any], not_saved: Collection[str]) -> None:
        """Call it before the first step of a `for` loop."""
        self._first_values = {}
        self._first_times = [clock() for clock in _CLOCKS]
        restored_at, loop_at = self._restored_at, frames.callers_position()
        if restored_at is None or loop_at is None or restored_at.code is not loop_at.code:
            return  # any variable may have been set from what was restored
        variables = frames.callers_own_variables()
        functions = {
            name: value
            for name, (_, value) in variables.items()
            if type(value) is FunctionType and value.__code__.co_filename == loop_at.code.co_filename
        }
        after_restore = list(_uses(frames.instructions_between(restored_at, loop_at), dict(functions)))
        body = list(_uses(frames.loop_body(loop_at), dict(functions)))
        first_uses: dict[str, str] = {}
        for name, action in body:
            first_uses.setdefault(name, action)

        for name, action in first_uses.items():
            if action != "LOAD" or name not in variables or (name, "STORE") in after_restore:
                continue
            variable, value = variables[name]
            if name in not_saved or any(value is each for each in tracked.values()):
                continue  # `ReboundVariables` watches the tracked ones
            if type(value) in _ENDLESS_ITERATORS or ((name, "STORE") in body and not _is_timing(name)):
                self._first_values[variable] = value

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
        return warnings

    def _is_recent_timestamp(self, value: Any) -> bool:
        clocks = zip(self._first_times, _CLOCKS, strict=True)
        return type(value) is float and any(first <= value <= clock() for first, clock in clocks)


def _uses(
    instructions: list[dis.Instruction],
    unread_functions: dict[str, FunctionType],
    own_locals: Collection[str] = (),
) -> Iterator[tuple[str, str]]:
    """Each name with "LOAD" or "STORE", in the code's order, and through the functions that it names."""
    for index, instruction in enumerate(instructions):
        if index >= 2 and instructions[index - 2].argval in ("get", "setdefault"):
            continue  # only a default, as in `best = loop.state.get("best", best)`
        operands = instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)
        for (action, _), name in zip(_USES_A_VARIABLE.findall(instruction.opname), operands, strict=False):
            if name in own_locals:
                continue
            yield name, action
            if function := unread_functions.pop(name, None):
                code = function.__code__
                its_locals = code.co_varnames + code.co_cellvars
                yield from _uses(list(dis.get_instructions(code)), unread_functions, its_locals)


def _is_timing(name: str) -> bool:
    return names.describes_the_process(name) and not names.is_scheduled(name)


def _is_unchanged(value: Any, first: Any) -> bool:
    return value is first or (type(value) is type(first) and isinstance(value, Number) and value == first)


def _is_data(value: Any) -> bool:
    """Any other object is more likely made on first use, as a log writer is."""
    is_array = REGISTRY.for_type(type(value)).array_library is not None
    return is_array or issubclass(type(value), (Number, list, tuple, dict, set))
