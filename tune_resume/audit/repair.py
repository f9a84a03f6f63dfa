"""Plan a repair. Nothing is deleted: what is replaced is kept beside the experiment's own files."""

import posixpath
import time
from collections.abc import Iterator
from functools import partial

from tune_resume.audit.causes import Cause
from tune_resume.audit.driver import TUNER, kind_of
from tune_resume.audit.driver_checks import resume_blockers
from tune_resume.audit.experiment import Experiment
from tune_resume.audit.plan import Plan, Step
from tune_resume.audit.report import Report
from tune_resume.audit.saves import State
from tune_resume.audit.snapshots import SNAPSHOT
from tune_resume.checkpoint.history import damaged_path
from tune_resume.storage.layout import PACKAGE_DIR
from tune_resume.storage.path import StoragePath

# Errors in the files themselves. The others are about how trials went, which no repair changes.
_BEYOND_REPAIR = {
    *(Cause.SAVE_FAILED, Cause.NO_METADATA, Cause.STOCK_DAMAGED, Cause.MISSING, Cause.RESTORE_FAILED),
    *(Cause.NO_RESULTS, Cause.UNREADABLE, Cause.TOO_NEW),
}


def plan_repair(report: Report) -> Plan:
    plan = Plan(report)
    for experiment in report.experiments:
        plan.steps += _set_aside_checkpoints(experiment)
        _DriverRepair(experiment, plan).add_steps()
    for finding in report.findings:
        if finding.cause in _BEYOND_REPAIR:
            plan.remarks.append(f"{finding.path}: {finding.message}. {finding.cause.fix}")
    return plan


def _set_aside_checkpoints(experiment: Experiment) -> Iterator[Step]:
    for trial in experiment.trials:
        for save in trial.saves:
            if save.is_ours and save.state in (State.DAMAGED, State.FOREIGN):
                source = trial.place / save.name
                target, usable = damaged_path(source), trial.newest_usable
                left = (
                    f"The trial's newest intact one is {usable.name}." if usable else "No intact one is left."
                )
                path = posixpath.normpath(f"{trial.path}/{save.name}")
                yield Step(
                    f"set aside {path} as {target.name}: {save.found}. {left}",
                    partial(source.move_to, target),
                )


class _DriverRepair:
    def __init__(self, experiment: Experiment, plan: Plan) -> None:
        self._experiment, self._plan = experiment, plan
        self._attic = (
            f"{PACKAGE_DIR}/replaced-{time.strftime('%Y-%m-%d_%H-%M-%S')}-{time.time_ns() % 10**9:09d}"
        )

    def add_steps(self) -> None:
        experiment = self._experiment
        for name, damage in experiment.bad_memories.items():
            self._set_aside(name, f"it {damage}")
        blockers, kept = resume_blockers(experiment), experiment.kept
        kinds_kept = {kind_of(name) for name in kept}
        for name, found in blockers.items():
            if kind_of(name) not in kinds_kept:
                self._plan.remarks.append(
                    f"{self._path(name)} {found}, and no good copy was kept, as the Safe schedulers do. "
                    "Bring it back from a copy. The trials' logs and checkpoints are still usable."
                )
        broken = {kind_of(name) for name in blockers} & kinds_kept
        # The searcher has to be in step with the snapshot, so those come back together.
        kinds = broken if broken <= {TUNER} else (kinds_kept - {TUNER, None}) | broken
        # What shows the need for a repair goes last, so that a killed repair is taken up again.
        for kind in sorted(kinds, key=lambda kind: (kind in broken, kind == SNAPSHOT, kind)):
            self._bring_back(max(name for name in kept if kind_of(name) == kind), blockers)

    def _bring_back(self, name: str, blockers: dict[str, str]) -> None:
        experiment = self._experiment
        file, data = experiment.place / name, experiment.kept[name]
        if name in experiment.driver.unreadable:
            return
        if name not in experiment.present.files:
            self._plan.steps.append(Step(f"bring back {self._path(name)}", partial(file.write, data)))
        elif file.read() != data:
            why = f"it {blockers[name]}" if name in blockers else "to be in step with the others"
            description = f"bring back {self._path(name)}, keeping the present one in {self._attic}: {why}"
            self._plan.steps.append(Step(description, partial(_replace, file, self._in_attic(name), data)))
        for newer in experiment.driver.of_kind(kind_of(name)):
            if newer > name:
                self._set_aside(newer, f"it {blockers.get(newer, 'would be read in place of the good one')}")

    def _set_aside(self, name: str, why: str) -> None:
        move = partial((self._experiment.place / name).move_to, self._in_attic(name))
        self._plan.steps.append(Step(f"move {self._path(name)} to {self._attic}: {why}", move))

    def _in_attic(self, name: str) -> StoragePath:
        return self._experiment.place / self._attic / name

    def _path(self, name: str) -> str:
        return posixpath.normpath(f"{self._experiment.path}/{name}")


def _replace(file: StoragePath, backup: StoragePath, data: bytes) -> None:
    backup.write(file.read())
    file.write(data)
