"""The scheduler inside a `SafeScheduler`: the calls that reach it, and its saved state."""

import io
import pickle
import posixpath
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import cloudpickle
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import PopulationBasedTraining, TrialScheduler
from ray.tune.utils import flatten_dict

from tune_resume.experiment.state_files import read_state_file, write_state_file
from tune_resume.search.commands import AskScheduler
from tune_resume.search.restarts import TrialProgress
from tune_resume.search.saved_state import Exploit, SavedScheduler
from tune_resume.search.trials import Decision, Result
from tune_resume.search.tune_events import PopulationPerturbed, SchedulerDecided
from tune_resume.storage.layout import SCHEDULER_STATE
from tune_resume.storage.path import StoragePath
from tune_resume.tune.driver.checkpoint_records import latest_if_own
from tune_resume.tune.driver.suggester import get_driver_rng_state, set_driver_rng_state
from tune_resume.tune.driver.trials import last_result
from tune_resume.tune.private.checkpoints import finished_save, is_pending_save, training_result
from tune_resume.tune.private.controller import Controller
from tune_resume.tune.private.schedulers import perturbation_put_off
from tune_resume.tune.private.trial import restore_from


class InnerScheduler:
    def __init__(self, scheduler: Any, controller: Controller, trials: Mapping[str, Trial]) -> None:
        self._scheduler, self._controller, self._trials = scheduler, controller, trials
        self._experiment = controller.experiment
        self._exploits: dict[str, dict[str, Any]] = {}  # what each trial was given at its last exploit

    def add(self, trial: Trial) -> None:
        self._scheduler.on_trial_add(self._controller.for_scheduler, trial)

    def choose_trial(self) -> Trial | PopulationPerturbed | None:
        trial = self._scheduler.choose_trial_to_run(self._controller.for_scheduler)
        if trial is None and isinstance(self._scheduler, PopulationBasedTraining):
            return self._perturb_if_all_are_paused()
        return trial

    def _perturb_if_all_are_paused(self) -> Trial | PopulationPerturbed | None:
        """Synchronous PBT perturbs only on a result, so it is told one again.

        By now each trial has saved or ended. On its own, PBT would copy from a trial that is running
        again for its checkpoint, and would wait forever for one that has failed.
        """
        live = self._controller.tune_controller.get_live_trials()
        live -= {trial for trial in live if trial.is_finished()}  # a resume counts failed ones as live
        if not live or any(trial.status != Trial.PAUSED for trial in live):
            return None
        paused = sorted(live, key=lambda trial: trial.trial_id)
        for trial in paused:
            result = flatten_dict(last_result(trial))
            answer = self._scheduler.on_trial_result(self._controller.for_scheduler, trial, result)
            if answer != TrialScheduler.CONTINUE:
                return PopulationPerturbed(self._new_exploits(trial.trial_id for trial in paused))
        return paused[0]  # none is due: they are ahead, and those that were to catch up have ended

    def complete(self, trial: Trial, result: Result | None) -> None:
        if result is None:
            self._scheduler.on_trial_error(self._controller.tune_controller, trial)
        else:
            self._scheduler.on_trial_complete(self._controller.tune_controller, trial, result)

    def ask(self, command: AskScheduler) -> SchedulerDecided:
        trial = self._trials[command.trial_id]
        has_rivals = len(self._controller.tune_controller.get_live_trials()) > 1
        with perturbation_put_off(self._scheduler) if has_rivals else nullcontext():
            answer = self._scheduler.on_trial_result(self._controller.for_scheduler, trial, command.result)
        decision = Decision(answer) if answer else Decision.NOOP
        # Synchronous PBT also changes other trials than the one that reported.
        may_exploit = decision in (Decision.PAUSE, Decision.NOOP)
        exploits = self._new_exploits(command.open_trials) if may_exploit else {}
        return SchedulerDecided(command.trial_id, command.result, decision, exploits)

    def _new_exploits(self, trial_ids: Iterable[str]) -> dict[str, Exploit]:
        found = {}
        for trial_id in trial_ids:
            trial = self._trials[trial_id]
            latest = trial.latest_checkpoint_result
            if not latest or latest_if_own(trial) or trial.checkpoint.path == trial.restore_path:
                continue
            if self._exploits.get(trial_id, {}).get("checkpoint") is not latest.checkpoint:
                self._exploits[trial_id] = {
                    "checkpoint": latest.checkpoint,
                    "metrics": latest.metrics,
                    "config": trial.config,
                    "tag": trial.experiment_tag,
                }
                found[trial_id] = self._describe(self._exploits[trial_id])
        return found

    def _describe(self, exploit: Mapping[str, Any]) -> Exploit:
        iteration = int(exploit["metrics"].get("training_iteration", 0))
        source = _relative_path(exploit["checkpoint"], self._experiment)
        return Exploit(iteration, source, exploit.get("saves_before", 0))

    def redo_exploit(self, trial: Trial, with_checkpoint: bool) -> None:
        exploit = self._exploits[trial.trial_id]
        trial.set_config(exploit["config"])
        trial.set_experiment_tag(exploit["tag"])
        if with_checkpoint:
            latest = training_result(None, exploit["metrics"])
            latest.checkpoint = exploit["checkpoint"]
            restore_from(trial, latest)

    def save(self, saved: SavedScheduler) -> None:
        stored = {
            "inner": vars(self._scheduler),
            "tracks": {trial_id: vars(progress) for trial_id, progress in saved.progress.items()},
            "verdicts": {trial_id: decision.value for trial_id, decision in saved.decisions.items()},
            "exploits": {
                trial_id: {**self._exploits[trial_id], "saves_before": exploit.saves_before}
                for trial_id, exploit in saved.exploits.items()
            },
            "trials": len(self._trials),
            "generators": get_driver_rng_state(),
        }
        file = io.BytesIO()
        _Pickler(file, self._experiment).dump(stored)
        write_state_file(self._experiment / SCHEDULER_STATE, file.getvalue())

    def load(self) -> SavedScheduler | None:
        if not (pickled := read_state_file(self._experiment / SCHEDULER_STATE)):
            return None
        stored = _Unpickler(io.BytesIO(pickled), self._experiment, self._trials).load()
        vars(self._scheduler).update(stored["inner"])
        if stored["trials"] == len(self._trials):  # otherwise the searcher's saved state has later ones
            set_driver_rng_state(stored["generators"])
        self._exploits = stored["exploits"]
        return SavedScheduler(
            progress={trial_id: TrialProgress(**fields) for trial_id, fields in stored["tracks"].items()},
            decisions={trial_id: Decision(value) for trial_id, value in stored["verdicts"].items()},
            exploits={trial_id: self._describe(exploit) for trial_id, exploit in self._exploits.items()},
        )


def _relative_path(checkpoint: tune.Checkpoint, experiment: StoragePath) -> str:
    return posixpath.relpath(checkpoint.path, experiment.path)


class _Pickler(cloudpickle.CloudPickler):
    """Stores trials and checkpoints by name: the next driver has its own, perhaps in a moved folder."""

    def __init__(self, file: io.BytesIO, experiment: StoragePath) -> None:
        super().__init__(file)
        self._experiment = experiment

    def persistent_id(self, value: object) -> tuple[str, str] | None:
        if is_pending_save(value):
            value = finished_save(value)
            if value is None:
                return "nothing", ""
        if isinstance(value, Trial):
            return "trial", value.trial_id
        if isinstance(value, tune.Checkpoint):
            return "checkpoint", _relative_path(value, self._experiment)
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, experiment: StoragePath, trials: Mapping[str, Trial]) -> None:
        super().__init__(file)
        self._experiment, self._trials = experiment, trials

    def persistent_load(self, name: tuple[str, str]) -> object:
        kind, key = name
        if kind == "nothing":
            return None
        if kind == "checkpoint":
            return tune.Checkpoint((self._experiment / key).path, self._experiment.fs)
        if key in self._trials:
            return self._trials[key]
        gone = Trial("", trial_id=key, stub=True)  # it was restarted under a new id, or lost
        gone.set_status(Trial.ERROR)
        return gone
