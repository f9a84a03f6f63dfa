"""The public `register`."""

import inspect
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from tune_resume.state.handlers.registered import StateFunctions
from tune_resume.state.registry import REGISTRY
from tune_resume.tune.worker.registrations import send_with_trainables

T = TypeVar("T")

# Every state is made of these.
_BASIC_TYPES = (
    *(object, type, type(None), bool, int, float, complex, str, bytes),
    *(tuple, list, dict, set, frozenset, deque, OrderedDict, defaultdict, np.ndarray),
)


def register(cls: type[T], get_state: Callable[[T], Any], set_state: Callable[[T, Any], object]) -> None:
    """Say how to save a class that you cannot edit, such as a wrapper around a simulator written in C.

    Call it before the search or the `Loop` starts. The registration reaches Tune's workers, the actors that
    a trial makes, and `check_resume`. It covers subclasses, comes before every built-in rule, and replaces
    an earlier one for the same class. The objects must be made in `setup`.

    Args:
        cls: The class.
        get_state: `get_state(obj)` returns the object's state: numbers, arrays, containers, or anything
            else that can be saved.
        set_state: `set_state(obj, state)` puts that state into an object that `setup` made, in place.

    Raises:
        TypeError: `cls` is not a class, or a function cannot be called with those arguments.
        ValueError: `cls` is a basic type, such as `dict` or `object`.

    Example:
        >>> import ctypes
        >>> import tune_resume
        >>> class Simulator:
        ...     def __init__(self):
        ...         self.handle = ctypes.pointer(ctypes.c_int(0))
        >>> def get_state(simulator):
        ...     return {"position": simulator.handle[0]}
        >>> def set_state(simulator, state):
        ...     simulator.handle[0] = state["position"]
        >>> tune_resume.register(Simulator, get_state, set_state)
        >>> for steps in (2, 3):
        ...     simulator = Simulator()
        ...     for step in tune_resume.Loop("runs/register", simulator=simulator).steps(steps):
        ...         simulator.handle[0] += 1
        >>> simulator.handle[0]
        3
    """
    if not isinstance(cls, type):
        raise TypeError(f"register got cls={cls!r:.60}, which is not a class. Pass type(obj) for an object.")
    if cls in _BASIC_TYPES:
        raise ValueError(
            f"register got cls={cls.__name__}, which is saved already and cannot be changed. "
            "Register the class of the object that holds it."
        )
    _check_function("get_state", get_state, "obj")
    _check_function("set_state", set_state, "obj", "state")
    REGISTRY.add_functions(cls, StateFunctions(get_state, set_state))
    send_with_trainables()


def _check_function(name: str, function: Any, *arguments: str) -> None:
    try:
        with suppress(ValueError):  # a function written in C may have no signature
            inspect.signature(function).bind(*arguments)
    except TypeError as error:
        raise TypeError(
            f"register got {name}={function!r:.60}, which cannot be called as {name}({', '.join(arguments)}) "
            f"({error}). The order is register(cls, get_state, set_state)."
        ) from None
