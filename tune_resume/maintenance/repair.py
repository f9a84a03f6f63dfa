"""Plan a repair. Nothing is deleted: whatever is replaced goes to a backup folder in the experiment."""

import time
from collections.abc import Iterator
from functools import partial

from tune_resume.audit.checks.causes import Effect
from tune_resume.audit.checks.driver import resume_blockers
from tune_resume.audit.checks.report import Report
from tune_resume.audit.read.checkpoints import Condition
from tune_resume.audit.read.driver_files import driver_file_kind
from tune_resume.audit.read.experiment import Experiment
from tune_resume.audit.read.files import join_path
from tune_resume.audit.read.trial import Trial
from tune_resume.checkpoint.history import damaged_path, set_aside
from tune_resume.experiment.ray_files import SNAPSHOT_PREFIX, TUNER
from tune_resume.maintenance.plan import Plan, Step
from tune_resume.storage.layout import DAMAGE_NOTE, PACKAGE_DIR
from tune_resume.storage.path import StoragePath


def plan_repair(report: Report) -> Plan:
    plan = Plan(report)
    for experiment in report.experiments:
        for trial in experiment.trials:
            plan.steps += _set_bad_checkpoints_aside(trial)
        driver_repair = _DriverFileRepair(experiment)
        plan.steps += driver_repair.steps()
        plan.notes += driver_repair.notes()
    for finding in report.findings:
        if Effect.CANNOT_BE_REPAIRED in finding.cause.effects:
            plan.notes.append(f"{finding.path}: {finding.message}. {finding.cause.advice}")
    return plan


def _set_bad_checkpoints_aside(trial: Trial) -> Iterator[Step]:
    usable = trial.newest_usable_checkpoint
    remaining = f"The trial's newest intact one is {usable.name}." if usable else "No intact one is left."
    for checkpoint in trial.checkpoints:
        if checkpoint.needs_manifest and checkpoint.condition in (Condition.DAMAGED, Condition.FOREIGN):
            source = trial.folder / checkpoint.name
            target = damaged_path(source)
            path = join_path(trial.relative_path, checkpoint.name)
            if source.backend.renames_folders:
                action = f"rename {path} to {target.name}"
            else:
                action = f"mark {path} with {DAMAGE_NOTE.format(checkpoint=checkpoint.name)}"
            description = f"{action}: {checkpoint.problem}. {remaining}"
            yield Step(description, partial(set_aside, source, checkpoint.problem, target))


class _DriverFileRepair:
    """Restores Ray's driver files from the good copies that a Safe scheduler kept."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._blockers = resume_blockers(experiment)
        self._newest_good_copy: dict[str, str] = {}  # kind -> name
        for name in sorted(experiment.good_copies):
            if kind := driver_file_kind(name):
                self._newest_good_copy[kind] = name
        nanoseconds = time.time_ns() % 10**9
        self._backup_dir = f"{PACKAGE_DIR}/replaced-{time.strftime('%Y-%m-%d_%H-%M-%S')}-{nanoseconds:09d}"

    def notes(self) -> Iterator[str]:
        for name, problem in self._blockers.items():
            if driver_file_kind(name) not in self._newest_good_copy:
                yield (
                    f"{self._shown(name)} {problem}, and no good copy was kept (only the Safe schedulers "
                    "keep one). Restore it from a backup. The trials' logs and checkpoints are still usable."
                )

    def steps(self) -> Iterator[Step]:
        for name, damage in self._experiment.state_file_damage.items():
            yield self._move_to_backup(name, f"it {damage}")
        for kind in self._kinds_to_restore():
            yield from self._restore(self._newest_good_copy[kind])

    def _kinds_to_restore(self) -> list[str]:
        blocking_kinds = {driver_file_kind(name) for name in self._blockers}
        broken = {kind for kind in self._newest_good_copy if kind in blocking_kinds}
        kinds = set(broken)
        if broken - {TUNER}:
            # The snapshot and the searcher's state must be from the same moment, so restore them together.
            kinds.update(kind for kind in self._newest_good_copy if kind != TUNER)
        # The broken files go last, so that after a kill the next repair still finds something broken.
        return sorted(kinds, key=lambda kind: (kind in broken, kind == SNAPSHOT_PREFIX, kind))

    def _restore(self, name: str) -> Iterator[Step]:
        experiment = self._experiment
        if name in experiment.driver_files.unreadable:
            return
        file, good_data = experiment.folder / name, experiment.good_copies[name]
        if name in experiment.listing.folders:
            yield self._move_to_backup(name, "it is a folder, where Ray expects a file")
        if name not in experiment.listing.files:
            yield Step(f"restore {self._shown(name)}", partial(file.write, good_data))
        elif file.read() != good_data:
            reason = f"it {self._blockers[name]}" if name in self._blockers else "to match the other files"
            description = (
                f"restore {self._shown(name)}, keeping the present one in {self._backup_dir}: {reason}"
            )
            yield Step(description, partial(_back_up_and_replace, file, self._backup_path(name), good_data))
        for other in experiment.driver_files.of_kind(driver_file_kind(name)):
            if other > name:  # Ray resumes from the name that sorts last
                problem = self._blockers.get(other, "would be read instead of the good one")
                yield self._move_to_backup(other, f"it {problem}")

    def _move_to_backup(self, name: str, reason: str) -> Step:
        move = partial((self._experiment.folder / name).move_to, self._backup_path(name))
        return Step(f"move {self._shown(name)} to {self._backup_dir}: {reason}", move)

    def _backup_path(self, name: str) -> StoragePath:
        return self._experiment.folder / self._backup_dir / name

    def _shown(self, name: str) -> str:
        return join_path(self._experiment.relative_path, name)


def _back_up_and_replace(file: StoragePath, backup: StoragePath, data: bytes) -> None:
    backup.write(file.read())
    file.write(data)
