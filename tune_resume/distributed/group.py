"""How the ranks agree on something, and how an error on one of them reaches all.

Every exchange is an all-gather, and can carry an error in place of a value. So a rank that fails joins
whichever exchange the others have reached, and nobody waits for a timeout.
"""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from tune_resume.errors import CannotResume, CheckpointDamaged, TuneResumeError
from tune_resume.trial.rank import current_rank

T = TypeVar("T")

_IS_KNOWN_TO_ALL = "_tune_resume_is_known_to_all_ranks"  # an attribute of an error
_by_default_group: weakref.WeakKeyDictionary[Any, Group] = weakref.WeakKeyDictionary()


class _Failure(NamedTuple):
    error_class: type[TuneResumeError]
    text: str


class _Message(NamedTuple):
    what: str
    value: Any
    failure: _Failure | None


class Group:
    """All ranks, on a gloo group of their own, so that it uses no GPU and cannot mix with training's."""

    def __init__(self) -> None:
        """Collective."""
        self.rank, self.size = current_rank() or (0, 1)
        if self.size > 1:
            self._process_group = sys.modules["torch.distributed"].new_group(backend="gloo")

    @classmethod
    def of_all_ranks(cls) -> Group:
        """Collective. The main thread's group; another thread needs a `Group()` of its own."""
        if current_rank() is None:
            if os.environ.get("WORLD_SIZE", "1") not in ("", "1"):
                raise CannotResume(
                    f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but there is no process group, so each rank "
                    "would save on its own. Call torch.distributed.init_process_group() first."
                )
            return cls()
        default_group = sys.modules["torch.distributed"].group.WORLD
        if default_group not in _by_default_group:
            _by_default_group[default_group] = cls()
        return _by_default_group[default_group]

    def all_gather(self, what: str, value: Any = None) -> list[Any]:
        """Each rank's value. `what` says what the ranks are doing, and must be the same on all."""
        messages = self._exchange(_Message(what, value, None))
        if any(message.failure for message in messages):
            raise _known_to_all(_error_in(messages))
        for rank, message in enumerate(messages):
            if message.what != messages[0].what:
                raise _known_to_all(
                    CannotResume(
                        f"The ranks are out of step: rank 0 is at {messages[0].what!r}, and rank {rank} at "
                        f"{message.what!r}. Make the same calls to the loop on every rank."
                    )
                )
        return [message.value for message in messages]

    def from_first_rank(self, what: str, function: Callable[[], T]) -> T:
        """Rank 0 calls the function, and all ranks get its result or its error."""
        with self._sharing_own_error(what):
            value = function() if self.rank == 0 else None
        return self.all_gather(what, value)[0]

    @contextmanager
    def sharing_errors(self, what: str) -> Iterator[None]:
        """An error on any rank is raised on all. Otherwise, no rank leaves before all have finished."""
        with self._sharing_own_error(what):
            yield
        self.all_gather(what)

    @contextmanager
    def _sharing_own_error(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not getattr(error, _IS_KNOWN_TO_ALL, False):
                failure = _failure_of(error)
                shared = _error_in(self._exchange(_Message(what, None, failure)))
                # All ranks fall back from a damaged checkpoint, or none does.
                if isinstance(error, CheckpointDamaged) and not isinstance(shared, CheckpointDamaged):
                    raise _known_to_all(shared) from error
                _known_to_all(error)
            raise

    def _exchange(self, message: _Message) -> list[_Message]:
        messages = [message] * self.size
        if self.size > 1:
            try:
                sys.modules["torch.distributed"].all_gather_object(messages, message, self._process_group)
            except RuntimeError as error:
                raise _known_to_all(
                    CannotResume(
                        f"Rank {self.rank} lost contact with another rank at {message.what!r} ({error}). "
                        "Start all ranks again: they go on from the newest checkpoint."
                    )
                ) from error
        return messages


def _failure_of(error: Exception) -> _Failure:
    if isinstance(error, TuneResumeError):
        return _Failure(type(error), str(error))
    return _Failure(CannotResume, f"{type(error).__name__}: {error}")


def _error_in(messages: list[_Message]) -> TuneResumeError:
    """The lowest rank's error, and one that stops the run before one about a damaged checkpoint."""
    failures = {rank: message.failure for rank, message in enumerate(messages) if message.failure}
    rank = min(failures, key=lambda rank: failures[rank].error_class is CheckpointDamaged)
    return failures[rank].error_class(f"{failures[rank].text} (on rank {rank})")


def _known_to_all(error: Exception) -> Exception:
    setattr(error, _IS_KNOWN_TO_ALL, True)
    return error
