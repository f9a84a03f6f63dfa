"""What a `Loop` reads from the stack of the user's code: its variables, and why a `for` loop ended.

Nothing here keeps a frame, since that would keep the user's models in memory.
"""

import dis
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FrameType, ModuleType
from typing import Any

MISSING = object()
_DROPS_THE_ITERATOR = ("POP_TOP", "POP_ITER")  # the instructions with which `break` and `return` begin


def user_frames() -> Iterator[FrameType]:
    """The frames outside this package, innermost first."""
    frame = inspect.currentframe()
    while frame:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package != "tune_resume":
            yield frame
        frame = frame.f_back


def _callers() -> list[FrameType]:
    """The innermost frames, up to one that is not a generator's. One such as `tqdm` may wrap `steps`."""
    found = []
    for frame in user_frames():
        found.append(frame)
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:
            break
    return found


@dataclass(frozen=True, eq=False)
class Variable:
    """A variable of the user's, or an attribute of one."""

    scope: CodeType | dict[str, Any]  # the function that it is local to, or a module's globals
    name: str
    attribute: str | None = None

    def __str__(self) -> str:
        return f"{self.name}.{self.attribute}" if self.attribute else self.name

    def value(self) -> Any:
        """`MISSING` if it was deleted, or its function is not running."""
        if isinstance(self.scope, dict):
            variables = self.scope
        else:
            variables = next((frame.f_locals for frame in user_frames() if frame.f_code is self.scope), {})
        value = variables.get(self.name, MISSING)
        return attributes_of(value).get(self.attribute, MISSING) if self.attribute else value


def callers_variables() -> list[tuple[Variable, Any]]:
    """The variables that the code which called this package can see, and their attributes, with values."""
    scopes: list[tuple[Any, Any]] = []
    for frame in _callers():
        if frame.f_locals is not frame.f_globals:
            scopes.append((frame.f_code, frame.f_locals))
        scopes.append((frame.f_globals, frame.f_globals))
    found = []
    for scope, variables in scopes:
        for name, value in list(variables.items()):
            found.append((Variable(scope, name), value))
            for attribute, item in list(attributes_of(value).items()):
                found.append((Variable(scope, name, attribute), item))
    return found


def callers_own_variables() -> dict[str, tuple[Variable, Any]]:
    """By name, the globals and locals of the code that `callers_position` points into, with values."""
    found = {}
    for frame in _callers()[-1:]:
        scopes: list[tuple[Any, Any]] = [(frame.f_globals, frame.f_globals)]
        if frame.f_locals is not frame.f_globals:
            scopes.append((frame.f_code, frame.f_locals))
        for scope, variables in scopes:
            found.update({name: (Variable(scope, name), value) for name, value in list(variables.items())})
    return found


def attributes_of(value: Any) -> dict[str, Any]:
    if issubclass(type(value), (type, ModuleType)):
        return {}
    try:
        attributes = object.__getattribute__(value, "__dict__")  # a proxy's own lookup could run any code
    except (AttributeError, TypeError):
        return {}
    return attributes if type(attributes) is dict else {}


@dataclass(frozen=True)
class Position:
    """The instruction that the user's code is at."""

    code: CodeType
    offset: int


def callers_position() -> Position | None:
    callers = _callers()
    return Position(callers[-1].f_code, callers[-1].f_lasti) if callers else None


def ended_by_exception(asked_at: Position | None, closed_at: Position | None) -> bool:
    """Whether a `for` loop surely ended in an exception, and not in `break` or `return`.

    Python closes a generator in the same way for all three. Only the place differs: an exception closes
    it at the instruction that raised, inside the loop's body. `asked_at` is where the item was asked for.
    """
    if asked_at is None or closed_at is None or asked_at.code is not closed_at.code:
        return False
    loop, last = _instruction(asked_at), _instruction(closed_at)
    if loop.opname != "FOR_ITER" or last.opname in _DROPS_THE_ITERATOR:
        return False
    # From Python 3.12, the code of a `finally` or an `except` in the body lies after the loop.
    return last.opname == "RERAISE" or loop.offset < last.offset < loop.argval


def loop_body(asked_at: Position) -> list[dis.Instruction]:
    """The body of the `for` loop that asks for an item there. Empty if no `for` loop does."""
    loop = _instruction(asked_at)
    if loop.opname != "FOR_ITER":
        return []
    return _between(asked_at, Position(asked_at.code, loop.argval))


def after_loop(asked_at: Position) -> list[dis.Instruction]:
    """What follows the `for` loop that asks for an item there."""
    loop = _instruction(asked_at)
    is_loop = loop.opname == "FOR_ITER"
    return [each for each in dis.get_instructions(asked_at.code) if is_loop and each.offset >= loop.argval]


def before_loop(start: Position, asked_at: Position) -> list[dis.Instruction]:
    """From `start` up to the line of that `for` loop."""
    lines = {offset: line or 0 for first, end, line in start.code.co_lines() for offset in range(first, end)}
    return [each for each in _between(start, asked_at) if lines[each.offset] < lines[asked_at.offset]]


def _between(start: Position, end: Position) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(start.code) if start.offset < each.offset < end.offset]


def _instruction(position: Position) -> dis.Instruction:
    # The offset may point into the cache that follows an instruction.
    return [each for each in dis.get_instructions(position.code) if each.offset <= position.offset][-1]
