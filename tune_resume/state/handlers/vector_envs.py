"""Vector envs whose envs run in other processes. `tune/worker/env_processes.py` saves each of those."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tune_resume.state.arrays.base import Array
from tune_resume.state.format.document import Node
from tune_resume.state.handlers.base import CannotSave, Handler, Parts, Registration, SaveContext
from tune_resume.state.handlers.most_attributes import MostAttributesHandler
from tune_resume.state.handlers.process import ACTOR

Function = Callable[[], Any]


@dataclass(eq=False)
class EnvProcess:
    """The process that runs one env of a vector env. It is saved like an actor, by the same rules."""

    handler: "ProcessVectorHandler"
    vector_env: Any
    index: int

    def call(self, attribute: str, function: Function, idle: Function) -> Any:
        return self.handler.call(self.vector_env, self.index, attribute, function, idle)


class ProcessVectorHandler(MostAttributesHandler):
    def is_waiting(self, vector_env: Any) -> bool:
        raise NotImplementedError

    def call(self, vector_env: Any, index: int, attribute: str, function: Function, idle: Function) -> Any:
        """Make `function` that attribute of one env, and call it there. Others may get `idle`."""
        raise NotImplementedError

    def refine(self, obj: Any, from_setup: bool, context: SaveContext) -> Handler:
        if obj.closed:
            return self
        if not from_setup:
            raise CannotSave(
                "runs its envs in processes that were started after setup, so a resumed trial lacks them. "
                "Make it in setup, or close it before the step ends"
            )
        if self.is_waiting(obj):
            raise CannotSave("has a step under way in other processes. Call step_wait before the step ends")
        return self

    def describe(self, obj: Any, node: Node, context: SaveContext) -> tuple[Parts, list[Array]]:
        parts = self.parts(obj)
        if not obj.closed and context.is_saved(node, ".processes"):
            for index, process in enumerate(obj.processes):
                # The same handle in every walk, so that it counts as made by `setup`.
                handle = context.memo.setdefault(id(process), EnvProcess(self, obj, index))
                parts[f":workers[{index}]"] = handle
        return parts, []


class SubprocVecEnvHandler(ProcessVectorHandler):
    of_this_process = ("processes", "remotes", "work_remotes")

    def is_waiting(self, vector_env: Any) -> bool:
        return bool(vector_env.waiting)

    def call(self, vector_env: Any, index: int, attribute: str, function: Function, idle: Function) -> Any:
        vector_env.set_attr(attribute, function, indices=index)
        return vector_env.env_method(attribute, indices=index)[0]


class AsyncVectorEnvHandler(ProcessVectorHandler):
    of_this_process = ("processes", "parent_pipes", "error_queue")

    def is_waiting(self, vector_env: Any) -> bool:
        return bool(vector_env._state.value != "default")

    def call(self, vector_env: Any, index: int, attribute: str, function: Function, idle: Function) -> Any:
        # Both methods go to every env.
        vector_env.set_attr(attribute, [function if i == index else idle for i in range(vector_env.num_envs)])
        return vector_env.call(attribute)[index]


REGISTRATIONS = [
    Registration(SubprocVecEnvHandler("subproc_vec_env"), class_names=["stable_baselines3.SubprocVecEnv"]),
    Registration(AsyncVectorEnvHandler("async_vector_env"), class_names=["gymnasium.AsyncVectorEnv"]),
    Registration(ACTOR, exact_types=[EnvProcess]),
]
