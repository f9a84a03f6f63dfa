"""Plan which checkpoints to delete. Whatever is in doubt stays."""

import time
from collections import Counter
from collections.abc import Iterator
from functools import partial

from tune_resume.audit.checks.causes import Cause
from tune_resume.audit.checks.context import Context
from tune_resume.audit.checks.report import Report
from tune_resume.audit.read.checkpoints import CheckpointInfo, Condition
from tune_resume.audit.read.driver_files import driver_file_kind
from tune_resume.audit.read.experiment import Experiment
from tune_resume.audit.read.files import join_path
from tune_resume.audit.read.trial import UNFINISHED, Trial
from tune_resume.audit.render.summary import describe_best
from tune_resume.checkpoint.history import checkpoint_number, discard
from tune_resume.maintenance.plan import Plan, Step
from tune_resume.search.hyperband.state import HyperBandState
from tune_resume.search.state import Action
from tune_resume.storage.layout import PACKAGE_DIR, POOL
from tune_resume.storage.path import TEMPORARY_PREFIX

GRACE_S = 3600  # an unfinished save that is younger than this may still be in progress
_HEALTHY = (Condition.INTACT, Condition.UNVERIFIED)

Deletions = dict[tuple[Trial, str], str]  # (trial, name of the checkpoint) -> why it can be deleted


def plan_gc(report: Report, keep_best: int) -> Plan:
    """`report` must come from an audit that checked the hashes."""
    plan = Plan(report)
    all_was_read = not any(finding.cause in (Cause.UNREADABLE, Cause.BAD_LINK) for finding in report.findings)
    for experiment in report.experiments:
        deletions = _leftovers(experiment)
        if reason := _reason_to_keep_all(report, experiment, keep_best):
            plan.notes.append(f"{experiment.folder}: every checkpoint stays. {reason}")
        else:
            deletions.update(_unneeded_checkpoints(report, experiment, keep_best))
        for owner, checkpoint in experiment.borrowed_checkpoints(experiment.trials):
            deletions.pop((owner, checkpoint.name), None)
        remaining = []
        for trial in experiment.trials:
            for checkpoint in trial.checkpoints:
                if reason := deletions.get((trial, checkpoint.name)):
                    path = join_path(trial.relative_path, checkpoint.name)
                    delete = partial(discard, trial.folder / checkpoint.name)
                    plan.steps.append(Step(f"{path}: {reason}", delete, checkpoint.size))
                else:
                    remaining.append(checkpoint)
        plan.steps += _unused_files(experiment, remaining, all_was_read)
    return plan


def _leftovers(experiment: Experiment) -> Deletions:
    deletions = {}
    for trial in experiment.trials:
        for checkpoint in trial.checkpoints:
            if checkpoint.condition is Condition.SAVE_UNFINISHED:
                if not _was_committed(trial, checkpoint) and not _may_be_in_progress(trial, checkpoint):
                    deletions[trial, checkpoint.name] = "left by a save that did not finish"
            # Without a usable checkpoint, Ray 0.x's failed save may hold the trial's only weights.
            elif checkpoint.condition is Condition.SAVE_FAILED and trial.newest_usable_checkpoint:
                deletions[trial, checkpoint.name] = "left by a save that failed"
    return deletions


def _was_committed(trial: Trial, checkpoint: CheckpointInfo) -> bool:
    """On an object store, a checkpoint that has lost its manifest looks like an unfinished save."""
    if trial.in_journal and checkpoint.name in trial.in_journal.saved:
        return True
    number = checkpoint_number(checkpoint.name)
    return number is not None and number == trial.newest_recorded_checkpoint


def _may_be_in_progress(trial: Trial, checkpoint: CheckpointInfo) -> bool:
    """Under a Safe scheduler the lease shows that nothing is saving. Otherwise go by the files' age."""
    if trial.in_journal:
        return False
    folder = trial.folder / checkpoint.name
    last_change_ns = max(info.mtime_ns or 0 for info in (folder.info(), *folder.entries(recursive=True)))
    return bool(time.time() - last_change_ns / 1e9 < GRACE_S)


def _reason_to_keep_all(report: Report, experiment: Experiment, keep_best: int) -> str | None:
    if experiment.is_single_trial and any(map(driver_file_kind, experiment.folder.parent.names())):
        return "What a resume needs is recorded in its experiment: give the folder above."
    if keep_best and _resume_differs(experiment):
        # The ranking then leaves out the resumed trials, and the search's winner is usually one of them.
        return "A resume gave other numbers, so the best trials are not known (--keep-best 0 needs none)."
    if keep_best and not report.ranking(experiment):
        return (
            f"The best trials are not known (--keep-best 0 needs none). {describe_best(report, experiment)}"
        )
    if experiment.unreadable or experiment.journal.damage:
        return "Some of its records cannot be read; `python -m tune_resume audit` says which."
    may_be_pbt = len(experiment.trials) > 1 and not isinstance(experiment.journal.search, HyperBandState)
    if may_be_pbt and any(_may_be_resumed(experiment, trial) for trial in experiment.trials):
        return "It has unfinished or failed trials, which under PBT may still copy any checkpoint."
    return None


def _resume_differs(experiment: Experiment) -> bool:
    search = experiment.journal.search
    if search.verdict and search.verdict.outcome == "differs":
        return True
    return any(record.differing_replays for record in search.trials.values())


def _may_be_resumed(experiment: Experiment, trial: Trial) -> bool:
    """Even a terminated trial is resumed if its last save is pending, or if Ray's snapshot is stale."""
    if trial.status != "TERMINATED":
        return True
    if trial.in_journal:
        return experiment.journal.search.action(trial.trial_id or "") is not Action.STOP
    return trial.in_snapshot is not None and trial.in_snapshot.status in UNFINISHED


def _unneeded_checkpoints(report: Report, experiment: Experiment, keep_best: int) -> Deletions:
    context = Context(experiment)
    protected = _protected_labels(report, experiment, keep_best)
    deletions = {}
    for trial in experiment.trials:
        if trial.label in protected or trial.unreadable or trial.log.damage:
            continue
        if context.was_stopped_early(trial) and not _may_be_resumed(experiment, trial):
            for checkpoint in trial.checkpoints:
                if checkpoint.condition in (*_HEALTHY, Condition.SAVE_UNFINISHED):
                    deletions[trial, checkpoint.name] = "its trial was stopped early"
        elif trial.identity:  # without one, this may be a folder in which someone has collected checkpoints
            deletions.update(_superseded_checkpoints(trial))
    return deletions


def _protected_labels(report: Report, experiment: Experiment, keep_best: int) -> set[str]:
    """The best trials, and those whose folder the user has copied, keep all their checkpoints."""
    ranked = [trial.label for trial in report.ranking(experiment) if trial.newest_usable_checkpoint]
    ranked_without_copies = list(dict.fromkeys(ranked))
    folder_counts = Counter(trial.label for trial in experiment.trials)
    copied = {label for label, count in folder_counts.items() if count > 1}
    return copied.union(ranked_without_copies[:keep_best])


def _superseded_checkpoints(trial: Trial) -> Deletions:
    intact = [checkpoint for checkpoint in trial.checkpoints if checkpoint.condition is Condition.INTACT]
    if not intact:
        return {}
    newest = intact[-1]
    # Also keep what Ray would restore from. It does not know of automatic saves, and may be out of date.
    needed_by_ray = set()
    known_to_ray = [checkpoint for checkpoint in intact if not checkpoint.is_automatic]
    if known_to_ray:
        needed_by_ray.add(known_to_ray[-1].number)
    if trial.in_snapshot:
        needed_by_ray.add(trial.in_snapshot.newest_checkpoint)
    deletions = {}
    for checkpoint in trial.checkpoints:
        number = checkpoint_number(checkpoint.name)
        is_older = number is not None and number < (newest.number or 0)
        is_deletable = checkpoint.condition in (Condition.INTACT, Condition.SAVE_UNFINISHED)
        if is_older and is_deletable and number not in needed_by_ray:
            deletions[trial, checkpoint.name] = f"superseded by {newest.name}"
    return deletions


def _unused_files(
    experiment: Experiment, remaining: list[CheckpointInfo], all_was_read: bool
) -> Iterator[Step]:
    """Half-written files, and pooled arrays that no remaining checkpoint uses."""
    sizes = dict(experiment.listing.files)
    sizes.update({f"{PACKAGE_DIR}/{name}": size for name, size in experiment.package_files.files.items()})
    used_hashes = {digest for checkpoint in remaining for digest in checkpoint.pool_hashes}
    all_uses_are_known = all_was_read and all(checkpoint.condition in _HEALTHY for checkpoint in remaining)
    for name, size in sizes.items():
        folder, _, base_name = name.rpartition("/")
        if base_name.startswith(TEMPORARY_PREFIX):
            reason = "left by a write that did not finish"
        elif folder == POOL and all_uses_are_known and base_name not in used_hashes:
            reason = "no checkpoint uses it"
        else:
            continue
        path = join_path(experiment.relative_path, name)
        yield Step(f"{path}: {reason}", (experiment.folder / name).remove, size)
