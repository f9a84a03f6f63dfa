"""Stable-Baselines3's algorithms, callbacks, env wrappers and log writers."""

import inspect
import time
from typing import Any

from tune_resume.state.handlers.base import Registration
from tune_resume.state.handlers.most_attributes import MostAttributesHandler
from tune_resume.state.handlers.process import LEFT_OUT


class AlgorithmHandler(MostAttributesHandler):
    def load_skips(self, label: str) -> bool:
        return label in (".rollout_buffer", ".action_noise", "._logger")  # each `learn` resets them


class CallbackHandler(MostAttributesHandler):
    of_this_process = ("locals", "globals")  # those of `learn`, which passes them again

    def empty(self, cls: Any) -> Any:
        callback = object.__new__(cls)
        vars(callback).update(locals={}, globals={})
        return callback


class MonitorHandler(MostAttributesHandler):
    of_this_process: tuple[str, ...] = ("t_start",)

    def empty(self, cls: Any) -> Any:
        monitor = object.__new__(cls)
        vars(monitor).update(t_start=time.time())
        return monitor


class VecEnvWrapperHandler(MostAttributesHandler):
    """It does not use `VecNormalize`'s `__getstate__`, which drops the env and the running returns."""

    of_this_process: tuple[str, ...] = ("class_attributes",)

    def load_skips(self, label: str) -> bool:
        return label in (".old_obs", ".old_reward")  # in a new `VecNormalize` they have no shape yet

    def empty(self, cls: Any) -> Any:
        wrapper = super().empty(cls)
        vars(wrapper).update(class_attributes=dict(inspect.getmembers(cls)))
        return wrapper


class VecMonitorHandler(VecEnvWrapperHandler, MonitorHandler):
    of_this_process = ("class_attributes", "t_start")


REGISTRATIONS = [
    Registration(AlgorithmHandler("sb3_algorithm"), class_names=["stable_baselines3.BaseAlgorithm"]),
    Registration(CallbackHandler("sb3_callback"), class_names=["stable_baselines3.BaseCallback"]),
    Registration(MonitorHandler("sb3_monitor"), class_names=["stable_baselines3.Monitor"]),
    Registration(VecEnvWrapperHandler("sb3_wrapper"), class_names=["stable_baselines3.VecEnvWrapper"]),
    Registration(VecMonitorHandler("sb3_vec_monitor"), class_names=["stable_baselines3.VecMonitor"]),
    Registration(LEFT_OUT, class_names=["stable_baselines3.KVWriter"]),
]
