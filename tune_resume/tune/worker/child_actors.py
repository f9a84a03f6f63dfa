"""The Ray actors that a trial created: call them to save and restore them, and kill them with the trial.

A vector env's processes are saved by the same calls, which are passed on to `env_processes.py`.
`Loop` uses this module outside Tune too, so it imports Ray only after it has seen an actor handle.
"""

import sys
from collections.abc import Callable
from typing import Any

from tune_resume.errors import CannotResume, SaveFailed, TuneResumeError
from tune_resume.state.actors import ATTRIBUTE, ActorState
from tune_resume.state.handlers.vector_envs import EnvProcess
from tune_resume.tune.worker import env_processes
from tune_resume.tune.worker.registrations import Registrations

DEFAULT_TIMEOUT_S = 60.0
UNAWAITED_CALLS_IN_A_ROW = 2  # the longest chain of them, from actor to actor, that a save waits for
MAX_ACTORS_TO_CALL_IN_PAIRS = 16  # the cost grows with the square; more only finish their own queues
_METHODS_OF_A_SAVE = ("capture", "refusals")


class ChildActors:
    def __init__(self, timeout_s: Callable[[], float] = lambda: DEFAULT_TIMEOUT_S) -> None:
        self._timeout_s = timeout_s
        self._owned: dict[int, Any] = {}  # handles, by their `id`
        self._pending_setups: dict[int, list[Any]] = {}  # `note_setup` calls not yet waited for, likewise

    def owns(self, handle: Any) -> bool:
        """False for an actor that was passed in, looked up by name or detached: others may share it."""
        if isinstance(handle, EnvProcess):
            return True
        from tune_resume.tune.private import worker

        if id(handle) not in self._owned and worker.is_own_actor(handle):
            self._owned[id(handle)] = handle
        return id(handle) in self._owned

    def call(self, handle: Any, name: str, method: str, *arguments: Any) -> Any:
        """Run a method of `ActorState` inside the actor. `name` is the actor's attribute, for errors."""
        if method == "note_setup":
            arguments += (Registrations(),)
        if isinstance(handle, EnvProcess):
            return env_processes.call(handle, name, method in _METHODS_OF_A_SAVE, method, *arguments)
        from tune_resume.tune.private import worker

        answer = worker.call_in_actor(
            handle, _run_in_actor, self._timeout_s(), worker.ACTOR_ATTRIBUTE_PREFIX, method, *arguments
        )
        if method == "note_setup":
            self._pending_setups[id(handle)] = [answer]  # the trial need not wait while the actor starts
            return None
        pending_setup = self._pending_setups.pop(id(handle), [])
        return self._wait(name, [*pending_setup, answer], is_saving=method in _METHODS_OF_A_SAVE)[-1]

    def wait_for_messages(self, actors: dict[str, Any], is_saving: bool) -> None:
        """Wait until the calls that the actors have made to each other are done.

        Otherwise a checkpoint could hold the sender after a call, and the receiver before it. Ray runs
        the calls from one process to one actor in order. So each actor sends an empty call to each other
        one, and once those are answered, so is all that it sent earlier.
        """
        actors = {name: handle for name, handle in actors.items() if not isinstance(handle, EnvProcess)}
        if len(actors) < 2:
            return
        from tune_resume.tune.private import worker

        receivers = actors if len(actors) <= MAX_ACTORS_TO_CALL_IN_PAIRS else {}
        for _ in range(UNAWAITED_CALLS_IN_A_ROW):
            sent = {}
            for name, handle in actors.items():
                others = {other: receiver for other, receiver in receivers.items() if other != name}
                sent[name] = worker.call_in_actor(handle, _send_empty_calls, others, worker.ACTOR_CALL_METHOD)
            calls_by_sender = [self._wait(name, [answer], is_saving)[0] for name, answer in sent.items()]
            for name in receivers:
                self._wait(name, [calls[name] for calls in calls_by_sender if name in calls], is_saving)

    def _wait(self, name: str, answers: list[Any], is_saving: bool) -> list[Any]:
        import ray

        error_class = SaveFailed if is_saving else CannotResume
        try:
            return list(ray.get(answers, timeout=self._timeout_s()))
        except ray.exceptions.GetTimeoutError:
            raise error_class(
                f"The actor {name} did not answer within {self._timeout_s():g} s. It may be stuck, "
                f"or waiting for resources. Raise actor_timeout_s, or list {name!r} in not_saved."
            ) from None
        except (ray.exceptions.RayActorError, TuneResumeError) as error:
            cause = getattr(error, "cause", None) or error
            raise error_class(
                f"The actor {name} failed: {cause}\nThe earlier checkpoints are intact; resume from them."
            ) from None

    def kill_all(self, roots: dict[str, Any]) -> None:
        """Kill the trial's own actors, including those in `not_saved` and those created after `setup`."""
        ray = sys.modules.get("ray")
        if ray is None or not ray.is_initialized():
            return
        for value in _attributes_and_their_items(roots):
            if isinstance(value, ray.actor.ActorHandle):
                self.owns(value)  # adds it to `_owned`, if it is the trial's
        while self._owned:
            _, handle = self._owned.popitem()
            ray.kill(handle)


def _run_in_actor(instance: Any, timeout_s: float, ray_prefix: str, method: str, *arguments: Any) -> Any:
    # The prefix is an argument because importing it would make every child actor import Ray Tune.
    if method == "note_setup":
        vars(instance)[ATTRIBUTE] = ActorState(instance, ChildActors(lambda: timeout_s), ray_prefix)
        arguments = arguments[:-1]  # the registrations, which took effect when they were unpickled
    if ATTRIBUTE not in vars(instance):
        raise CannotResume("it has restarted since setup, and lost its state")
    actor_state = vars(instance)[ATTRIBUTE]
    return getattr(actor_state, method)(*arguments)


def _send_empty_calls(instance: Any, receivers: dict[str, Any], call_method: str) -> dict[str, Any]:
    # It does not wait for them, since two actors that waited for each other would never finish.
    return {name: getattr(handle, call_method).remote(_do_nothing) for name, handle in receivers.items()}


def _do_nothing(instance: Any) -> None:
    pass


def _attributes_and_their_items(roots: dict[str, Any]) -> list[Any]:
    """One level is enough: Ray itself kills a more deeply held actor when its last handle is dropped."""
    values = list(roots.values())
    for value in roots.values():
        if type(value) is dict:
            values.extend(value.values())
        elif type(value) in (list, tuple):
            values.extend(value)
    return values
