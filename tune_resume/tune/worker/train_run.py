"""Runs a Ray Train trainer inside a Tune trial: hands its results to Tune, and ends it with the trial."""

import copy
import threading
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from tune_resume.errors import CannotResume, UnsupportedVersion
from tune_resume.log import logger
from tune_resume.tune.private.worker import WORKERS_KEY, FunctionTrial
from tune_resume.tune.worker.train_ranks import Mailbox, TrialFacts, within_trial

STOP_WITHIN_S = 60.0
WORKERS_RECORD = "tune_resume_workers"  # in the trial's folder: the id of the workers' placement group


def fit_in_trial(trainer: Any) -> None:
    if not hasattr(trainer, "train_loop_per_worker"):
        raise UnsupportedVersion(
            f"fit() got a {type(trainer).__qualname__}, and needs a trainer of Ray Train V2, such as "
            f"TorchTrainer. V2 is the default from Ray 2.51 on; this is Ray {ray.__version__}. Upgrade Ray, "
            "and leave RAY_TRAIN_V2_ENABLED unset."
        )
    trial = FunctionTrial.current()
    if trial is None:
        raise CannotResume(
            "fit() was called outside a Tune trial. Call it in the function that you give to Tune. Without "
            "Tune, call trainer.fit(), and give DistributedLoop a folder."
        )
    TrainRun(trainer, trial).run()


class TrainRun:
    def __init__(self, trainer: Any, trial: FunctionTrial) -> None:
        assert trial.folder
        self._trial = trial
        self._workers_record = trial.folder / WORKERS_RECORD
        self._mailbox = ray.remote(Mailbox).options(num_cpus=0).remote(trial.checkpoint)
        self._fitted: Future[Any] = Future()
        self._stopping = threading.Lock()
        self._is_stopped = False
        facts = TrialFacts(trial.trial_id, trial.config, trial.folder, trial.pool)
        self._trainer = copy.copy(trainer)
        self._trainer.train_loop_per_worker = within_trial(
            trainer.train_loop_per_worker, facts, trial.highest_checkpoint_number, self._mailbox
        )

    def run(self) -> None:
        self._remove_recorded_workers()
        threading.Thread(target=self._fit, name="ray-train", daemon=True).start()
        with self._trial.holding_workers(self._stop):
            has_reported = self._relay()
        self._fitted.result()
        if not has_reported and self._trial.checkpoint is None:
            logger.warning(
                "Trial %s: Ray Train's workers reported nothing to Tune. In the training function, use "
                "DistributedLoop and its report(), or a ResumeCallback. Tune does not see ray.train.report.",
                self._trial.trial_id,
            )

    def _fit(self) -> None:
        try:
            self._fitted.set_result(self._trainer.fit())
        except BaseException as error:
            self._fitted.set_exception(error)
        self._mailbox.send.remote(None)

    def _relay(self) -> bool:
        """The ranks wait for each answer, so they never train past a pause. Returns whether any reported."""
        has_reported = False
        while message := ray.get(self._mailbox.receive.remote()):
            if message.result is None:
                self._workers_record.write(message.group.encode())
            else:
                has_reported = True
                workers = self._trainer.scaling_config.num_workers
                self._trial.report({**message.result, WORKERS_KEY: workers}, message.checkpoint)
            self._mailbox.answer.remote(message.group)
        return has_reported

    def _stop(self) -> None:
        """Returns once the workers are free. Both the function's thread and the actor's may call it."""
        with self._stopping:
            if not self._is_stopped:
                self._is_stopped = True
                self._mailbox.stop.remote()
                wait([self._fitted], STOP_WITHIN_S)
                self._remove_recorded_workers()
                ray.kill(self._mailbox)

    def _remove_recorded_workers(self) -> None:
        """If a trial's process dies, Ray Train frees its workers' resources only where the dashboard runs."""
        with suppress(FileNotFoundError):
            group_id = self._workers_record.read().decode(errors="replace")
            if group_id in ray.util.placement_group_table():  # else it was on an earlier cluster
                ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(group_id)))
            self._workers_record.remove()
