"""`SafeScheduler`: the guard, and a memory that outlives the driver, around another Tune scheduler."""

import io
import pickle
import posixpath
from dataclasses import asdict
from typing import Any

import cloudpickle
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import HyperBandScheduler, TrialScheduler

from tune_resume.experiment.state_files import read_state_file, write_state_file
from tune_resume.log import logger
from tune_resume.search.restarts import Track
from tune_resume.storage.layout import SCHEDULER_STATE
from tune_resume.tune.driver import pointers
from tune_resume.tune.driver.run import Result, Run
from tune_resume.tune.driver.scheduler import GuardedScheduler, require
from tune_resume.tune.driver.teacher import read_generators, write_generators
from tune_resume.tune.private import internals


class SafeScheduler(GuardedScheduler):
    """For ASHA, median stopping, PBT and others. `inner` sees each result once, and none that is replayed."""

    def __init__(self, inner: TrialScheduler, on_restart: str = "restore") -> None:
        require(
            self,
            "inner",
            inner,
            isinstance(inner, TrialScheduler),
            "a Tune scheduler, such as ASHAScheduler()",
        )
        halves = isinstance(inner, (HyperBandScheduler, GuardedScheduler))
        require(
            self,
            "inner",
            type(inner).__name__,
            not halves,
            "another kind; use SafeBOHB or SafeHyperBand alone",
        )
        super().__init__(None, None, on_restart)
        self._inner, self._arguments = inner, internals.arguments_of(inner)

    @property
    def metric(self) -> str | None:
        return self._inner.metric

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        return internals.set_search_properties(self._inner, metric, mode, spec)

    def debug_string(self) -> str:
        return f"{super().debug_string()}. {self._inner.debug_string()}"

    def _new_run(self, controller: internals.Controller) -> Run:
        now = internals.arguments_of(self._inner)
        settings = {"time_attr": "training_iteration", **self._arguments}
        settings |= {"scheduler": "SafeScheduler", "inner": type(self._inner).__name__}
        settings |= {"metric": self._inner.metric, "mode": now.get("mode")}
        return WrappedRun(controller, self._inner, settings, self._on_restart)


class WrappedRun(Run):
    def __init__(
        self, ray: internals.Controller, inner: Any, settings: dict[str, Any], on_restart: str
    ) -> None:
        super().__init__(ray, settings, on_restart)
        self._inner = inner
        self._members: set[str] = set()  # that `inner` knows, and has not heard the end of
        self._verdicts: dict[str, str] = {}  # PAUSE or STOP, while it stands
        self._exploits: dict[str, dict[str, Any]] = {}
        self._has_news = False

    def admit(self, trial: Trial) -> None:
        self._introduce(trial)  # first, since PBT fills in the config
        super().admit(trial)

    def _introduce(self, trial: Trial) -> None:
        self._inner.on_trial_add(self.ray.for_scheduler(), trial)
        self._members.add(trial.trial_id)
        self._has_news = True

    def judge(self, trial: Trial, result: Result, fresh: bool) -> str:
        if not fresh:
            # A pause stands if the trial died before it could save for it.
            saved = self.ledger.trials[trial.trial_id].saved_iteration
            is_back = saved < self.guard.track(trial.trial_id).highest <= result["training_iteration"]
            return (
                self._verdicts.get(trial.trial_id, TrialScheduler.CONTINUE)
                if is_back
                else TrialScheduler.CONTINUE
            )
        decision = self._inner.on_trial_result(self.ray.for_scheduler(), trial, result)
        self._has_news = True
        self._verdicts.pop(trial.trial_id, None)
        if decision == TrialScheduler.STOP:
            self._verdicts[trial.trial_id] = decision
            self.end_on(trial, result)
            return decision
        self.teacher.teach(trial.trial_id, result["training_iteration"], [result])
        if decision != TrialScheduler.CONTINUE:
            self._verdicts[trial.trial_id] = TrialScheduler.PAUSE
            for member in self._members:  # synchronous PBT exploits others than the one that reported
                self._notice_exploit(self.trials[member])
        return decision

    def _notice_exploit(self, trial: Trial) -> None:
        pointer = trial.latest_checkpoint_result
        if not pointer or pointers.own_pointer(trial) or trial.checkpoint.path == trial.restore_path:
            return
        if self._exploits.get(trial.trial_id, {}).get("checkpoint") is not pointer.checkpoint:
            self._exploits[trial.trial_id] = {
                "checkpoint": pointer.checkpoint,
                "metrics": pointer.metrics,
                "config": trial.config,
                "tag": trial.experiment_tag,
                "saves_before": len(self.ledger.trials[trial.trial_id].saved),
            }
            iteration = int(pointer.metrics.get("training_iteration", 0))
            self.guard.rebase(trial.trial_id, iteration, self._relative(pointer.checkpoint))

    def hear_last(self, trial: Trial, result: Result, fresh: bool) -> None:
        """The scheduler and the searcher both hear of it when the trial has ended."""
        self.end_on(trial, result)

    def outcome(self, trial: Trial) -> tuple[str, str]:
        if self._verdicts.get(trial.trial_id) == TrialScheduler.STOP:
            return "stopped", f"{self.settings['inner']} stopped it"
        return "finished", ""

    def ended(self, trial: Trial, result: Result | None) -> None:
        if trial.trial_id in self._members:
            self._members.remove(trial.trial_id)
            self._verdicts.pop(trial.trial_id, None)
            self._has_news = True
            if result is None:
                self._inner.on_trial_error(self.ray.raw, trial)
            else:
                self._inner.on_trial_complete(self.ray.raw, trial, result)

    def may_go_on(self, trial: Trial) -> bool:
        return self._verdicts.get(trial.trial_id) != TrialScheduler.PAUSE

    def choose_other(self) -> Trial | None:
        return self._inner.choose_trial_to_run(self.ray.for_scheduler())

    def remember(self) -> None:
        if self._has_news:
            tracks = {member: asdict(self.guard.track(member)) for member in self._members}
            pickling = type("Pickler", (cloudpickle.CloudPickler,), {"persistent_id": self._name_of})
            memory = {"inner": vars(self._inner), "tracks": tracks, "verdicts": self._verdicts}
            memory |= {
                "exploits": self._exploits,
                "trials": len(self.trials),
                "generators": read_generators(),
            }
            pickling(pickled := io.BytesIO()).dump(memory)
            write_state_file(self.ray.experiment / SCHEDULER_STATE, pickled.getvalue())
            self._has_news = False

    def recall(self, logs: dict[str, list[Result]]) -> None:
        tracks: dict[str, dict[str, Any]] = {}
        if pickled := read_state_file(self.ray.experiment / SCHEDULER_STATE):
            unpickling = type("Unpickler", (pickle.Unpickler,), {"persistent_load": self._named})
            memory = unpickling(io.BytesIO(pickled)).load()
            tracks, self._verdicts, self._exploits = memory["tracks"], memory["verdicts"], memory["exploits"]
            vars(self._inner).update(memory["inner"])
            if memory["trials"] == len(self.trials):  # otherwise the searcher's memory has later ones
                write_generators(memory["generators"])
        elif any(logs.values()):
            logger.warning(
                "%s has no memory of the results so far, and goes on without.", self.settings["inner"]
            )
        self._members = tracks.keys() & self.trials.keys()
        for trial_id, rows in logs.items():
            trial = self.trials[trial_id]
            if trial_id in tracks:
                self.guard.tracks[trial_id] = Track(**tracks[trial_id])
            elif trial_id in self.ledger.unfinished:
                self._introduce(trial)
                for row in rows:
                    self.guard.recall(trial_id, *self.position(row))
            for row in rows:
                if not row.get("done"):
                    self.teacher.teach(trial_id, row["training_iteration"], [row])
            last = internals.last_result(trial)
            if self._verdicts.get(trial_id) == TrialScheduler.STOP or last.get("done"):
                self.end_on(trial, {"training_iteration": 0, **last})
        for trial_id in self._exploits.keys() & self.trials.keys():
            trial, exploit = self.trials[trial_id], self._exploits[trial_id]
            trial.set_config(exploit["config"])
            trial.set_experiment_tag(exploit["tag"])
            if len(self.ledger.trials[trial_id].saved) <= exploit["saves_before"]:
                pointer = internals.training_result(None, exploit["metrics"])
                pointer.checkpoint = exploit["checkpoint"]
                internals.point_at(trial, pointer)

    def _relative(self, checkpoint: tune.Checkpoint) -> str:
        return posixpath.relpath(checkpoint.path, self.ray.experiment.path)

    def _name_of(self, value: object) -> tuple[str, str] | None:
        """Trials and checkpoints go by name: the next driver has its own, perhaps in a moved folder."""
        if internals.is_pending_save(value):
            value = internals.finished_save(value)
            if value is None:
                return "nothing", ""
        if isinstance(value, Trial):
            return "trial", value.trial_id
        return ("checkpoint", self._relative(value)) if isinstance(value, tune.Checkpoint) else None

    def _named(self, name: tuple[str, str]) -> object:
        kind, key = name
        if kind == "checkpoint":
            return internals.training_result(self.ray.experiment / key, {}).checkpoint
        if kind == "trial" and key not in self.trials:  # restarted under a new id, or lost
            gone = Trial("", trial_id=key, stub=True)
            gone.set_status(Trial.ERROR)
            return gone
        return self.trials.get(key)
