"""Save and restore an env in a worker process of `SubprocVecEnv` or `AsyncVectorEnv`, as in an actor.

Both let us set an attribute of the env and call it. What we set is `_serve`, which runs `ActorState` there.
"""

import ctypes
import functools
import sys
from types import FrameType, SimpleNamespace
from typing import Any

import cloudpickle

from tune_resume.errors import CannotResume, SaveFailed
from tune_resume.state.actors import ATTRIBUTE, ActorState
from tune_resume.state.handlers.vector_envs import EnvProcess

_ENV_ATTRIBUTE = "_tune_resume_call"
# Variables of the worker's own loop. gymnasium keeps the last two there, and offers no way to reach them.
_VARIABLES = ("env", "autoreset", "observation")

_worker = SimpleNamespace()  # in a worker process: a copy of those variables, and the `ActorState`


def call(process: EnvProcess, name: str, is_saving: bool, method: str, *arguments: Any) -> Any:
    """Run a method of `ActorState` in the process. `name` is its path, for errors."""
    # The pipe's own pickle could not send a registration's lambdas.
    request = functools.partial(_serve, cloudpickle.dumps((method, arguments)))
    try:
        answer, failure = process.call(_ENV_ATTRIBUTE, request, functools.partial(_serve, None))
    except (EOFError, OSError) as error:
        answer, failure = None, f"a worker has died ({error!r})"
    if failure:
        raise (SaveFailed if is_saving else CannotResume)(
            f"The env process {name} failed: {failure}\nThe earlier checkpoints are intact; resume from them."
        )
    return answer


def _serve(request: bytes | None) -> tuple[Any, str | None]:
    """Returns an error as text, since raising it would end the worker."""
    loop = sys._getframe(1)
    variables = {name: loop.f_locals[name] for name in _VARIABLES if name in loop.f_locals}
    if "env" not in variables:
        return None, "its worker function has no variable named env. List the vector env in not_saved"
    delattr(variables["env"], _ENV_ATTRIBUTE)
    if request is None:
        return None, None
    try:
        return _run(loop, variables, *cloudpickle.loads(request)), None
    except Exception as error:
        return None, f"{type(error).__name__}: {error}"


def _run(loop: FrameType, variables: dict[str, Any], method: str, arguments: tuple[Any, ...]) -> Any:
    vars(_worker).update(variables)
    if method == "note_setup":
        vars(_worker)[ATTRIBUTE] = ActorState(_worker, None, "__")
        arguments = arguments[:-1]  # the registrations, which took effect when they were unpickled
    answer = getattr(vars(_worker)[ATTRIBUTE], method)(*arguments)
    if method == "apply":
        loop.f_locals.update({name: vars(_worker)[name] for name in variables if name in vars(_worker)})
        if sys.version_info < (3, 13):  # from then on, `f_locals` writes through
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(loop), 0)
    return answer
