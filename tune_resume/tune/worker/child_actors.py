"""The Ray actors that a trial made: reach them to save and restore them, and end them with the trial."""

import sys
from typing import Any

from tune_resume.errors import CannotResume, SaveFailed, TuneResumeError
from tune_resume.state.actors import ATTRIBUTE, ActorState


def _in_actor(instance: Any, timeout_s: float, method: str, *arguments: Any) -> Any:
    if method == "note_setup":
        vars(instance)[ATTRIBUTE] = ActorState(instance, ChildActors(timeout_s))
    if ATTRIBUTE not in vars(instance):
        raise CannotResume("it has restarted since setup, and lost its state")
    return getattr(vars(instance)[ATTRIBUTE], method)(*arguments)


class ChildActors:
    """Imports Ray only once it meets a handle, and by then Ray is in use."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._met: dict[int, Any] = {}  # the handles that it owns, by id
        self._starting: dict[int, list[Any]] = {}

    def owns(self, handle: Any) -> bool:
        """False for an actor that was passed in, looked up by name or detached: others may share it."""
        from tune_resume.tune.private.worker import made_here

        if id(handle) not in self._met and made_here(handle):
            self._met[id(handle)] = handle
        return id(handle) in self._met

    def call(self, handle: Any, name: str, method: str, *arguments: Any) -> Any:
        import ray

        from tune_resume.tune.private.worker import call_in

        answer = call_in(handle, _in_actor, self._timeout_s, method, *arguments)
        if method == "note_setup":
            self._starting[id(handle)] = [answer]  # the trial need not wait while the actor starts
            return None
        failure = SaveFailed if method in ("capture", "refusals") else CannotResume
        try:
            return ray.get([*self._starting.pop(id(handle), ()), answer], timeout=self._timeout_s)[-1]
        except ray.exceptions.GetTimeoutError:
            raise failure(
                f"The actor {name} did not answer within {self._timeout_s:g} s. It may be stuck, "
                f"or waiting for resources. Raise actor_timeout_s, or list {name!r} in not_saved."
            ) from None
        except (ray.exceptions.RayActorError, TuneResumeError) as error:
            raise failure(
                f"The actor {name} failed: {getattr(error, 'cause', None) or error}\n"
                "The earlier checkpoints are whole; resume from them."
            ) from None

    def end(self, roots: dict[str, Any]) -> None:
        """Those in `not_saved`, and those made after setup, end too."""
        ray = sys.modules.get("ray")
        if ray is None or not ray.is_initialized():
            return
        for obj in _near(roots):
            if isinstance(obj, ray.actor.ActorHandle):
                self.owns(obj)
        while self._met:
            ray.kill(self._met.popitem()[1])


def _near(roots: dict[str, Any]) -> list[Any]:
    """The attributes and their items. Ray itself ends a deeper actor when its last handle goes."""
    found = list(roots.values())
    for value in roots.values():
        if type(value) in (list, tuple, dict):
            found += value.values() if isinstance(value, dict) else value
    return found
