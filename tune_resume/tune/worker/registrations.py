"""Send what `tune_resume.register` was given to the processes that run a trial.

Ray starts a trial's actor from a new subclass of the trainable (for a function, of `FunctionTrainable`),
and pickles that subclass with its attributes. So each subclass gets an attribute whose pickle holds the
registrations. Nothing here runs in a program that never calls `register`.
"""

import functools
import io
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cloudpickle

from tune_resume.state.handlers.registered import REGISTERED, StateFunctions
from tune_resume.state.imports import ImportHook
from tune_resume.state.registry import REGISTRY

logger = logging.getLogger(__name__)

ATTRIBUTE = "_tune_resume_registrations"


class Registrations:
    """Pickles as this process's registrations. Unpickling it adds them to the other process."""

    def __reduce__(self) -> tuple[Any, ...]:
        entries = [(cls, *functions) for cls, functions in REGISTERED.functions.items()]
        return receive, ([entry for entry in entries if _can_be_sent(entry)],)


def receive(entries: list[tuple[Any, Any, Any]]) -> Registrations:
    """A user's own pickle of a trainable class may name this function, so it must stay here."""
    for cls, get_state, set_state in entries:
        if cls not in REGISTERED.functions:  # this process's own call of `register` comes first
            REGISTRY.add_functions(cls, StateFunctions(get_state, set_state))
    return Registrations()


class _TrialPickler(cloudpickle.Pickler):
    def persistent_id(self, obj: Any) -> str | None:
        return "skipped" if isinstance(obj, Registrations) else None  # a function may refer to a trainable


def _can_be_sent(entry: tuple[Any, ...]) -> bool:
    """One that cannot must not stop the search, since a worker may register it too, on import."""
    try:
        _TrialPickler(io.BytesIO()).dump(entry)
    except Exception as error:  # `__reduce__` may raise anything
        _warn_once(entry[0].__qualname__, f"{type(error).__name__}: {error}")
        return False
    return True


@functools.cache
def _warn_once(name: str, reason: str) -> None:
    logger.warning(
        "The registration of %s cannot be sent to other processes (%s). They have it only if they call "
        "register themselves: in a module that they import, or at the start of setup.",
        name,
        reason,
    )


@functools.cache  # once in a process
def send_with_trainables() -> None:
    if "ray.tune" in sys.modules:
        _attach_to_trainables()
    else:  # a plain script need not wait for Ray to be imported
        sys.meta_path.insert(0, ImportHook("ray.tune", _attach_after_import))


@contextmanager
def _attach_after_import() -> Iterator[None]:
    yield
    _attach_to_trainables()


def _attach_to_trainables() -> None:
    trainable = sys.modules["ray.tune"].Trainable

    def init_subclass(cls: Any, **options: Any) -> None:
        super(trainable, cls).__init_subclass__(**options)
        setattr(cls, ATTRIBUTE, Registrations())  # a new one, since cloudpickle skips what is inherited

    trainable.__init_subclass__ = classmethod(init_subclass)
    existing = trainable.__subclasses__()
    for cls in existing:  # the loop extends it
        setattr(cls, ATTRIBUTE, Registrations())
        existing += cls.__subclasses__()
