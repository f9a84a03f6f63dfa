"""Decides what Ray's loggers and the user's callbacks are given."""

import os
from collections.abc import Callable
from typing import Any

from ray import tune
from ray.tune.callback import CallbackList
from ray.tune.experiment import Trial
from ray.tune.logger import JsonLoggerCallback, LoggerCallback, TBXLoggerCallback

from tune_resume.log import logger
from tune_resume.trial.results import make_numbers_plain


class FilteredCallbacks(CallbackList):
    """Takes the place of the controller's list of callbacks."""

    def __init__(self, callbacks: list[tune.Callback], should_log: Callable[[Trial, Any], bool]) -> None:
        super().__init__(callbacks)
        self._should_log = should_log
        self._all = CallbackList(callbacks)
        self._except_loggers = _without(LoggerCallback, callbacks)
        self._except_tensorboard = _without(TBXLoggerCallback, callbacks)
        self._started: set[str] = set()

    def on_trial_start(self, trial: Trial, **info: Any) -> None:
        # The TensorBoard logger would open a new file, which replaces one that is from the same second.
        callbacks = self._except_tensorboard if trial.trial_id in self._started else self._all
        self._started.add(trial.trial_id)
        callbacks.on_trial_start(trial=trial, **info)

    def on_trial_result(self, trial: Trial, result: dict[str, Any], **info: Any) -> None:
        make_numbers_plain(result)  # in place, since Ray keeps this dict as the trial's last result
        callbacks = self._all if self._should_log(trial, result) else self._except_loggers
        callbacks.on_trial_result(trial=trial, result=result, **info)


def _without(kind: type, callbacks: list[tune.Callback]) -> CallbackList:
    return CallbackList([callback for callback in callbacks if not isinstance(callback, kind)])


def with_json_logger(callbacks: list[tune.Callback]) -> list[tune.Callback]:
    loggers_are_off = os.environ.get("TUNE_DISABLE_AUTO_CALLBACK_LOGGERS") == "1"
    if not loggers_are_off or any(isinstance(callback, JsonLoggerCallback) for callback in callbacks):
        return callbacks
    logger.info("Ray's loggers are turned off, but result.json is still written, since a resume reads it.")
    return [*callbacks, JsonLoggerCallback()]
