"""Plan which checkpoints to free. Whatever is in doubt stays."""

import posixpath
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial

from tune_resume.audit.causes import Cause
from tune_resume.audit.driver import kind_of
from tune_resume.audit.experiment import Experiment
from tune_resume.audit.plan import Plan, Step
from tune_resume.audit.report import Report
from tune_resume.audit.saves import Save, State
from tune_resume.audit.summary import describe_best
from tune_resume.audit.trial import UNFINISHED, Trial
from tune_resume.audit.trial_checks import TrialChecks
from tune_resume.checkpoint.history import checkpoint_number, discard
from tune_resume.search.hyperband.state import HyperBandState
from tune_resume.search.state import Action
from tune_resume.storage.layout import MANIFEST, PACKAGE_DIR, POOL
from tune_resume.storage.path import TEMPORARY_PREFIX, StoragePath

GRACE_S = 3600


def plan_gc(report: Report, keep_best: int) -> Plan:
    """`report` must come from an audit that checked the hashes."""
    plan = Plan(report)
    all_was_read = not any(finding.cause in (Cause.UNREADABLE, Cause.LINK) for finding in report.findings)
    for experiment in report.experiments:
        freed = dict(_leftovers(experiment))
        if why_not := _reason_to_keep_all(report, experiment, keep_best):
            plan.remarks.append(f"{experiment.place}: every checkpoint stays. {why_not}")
        else:
            freed.update(_unneeded(report, experiment, keep_best))
        for lender, save in experiment.borrowed(experiment.trials):
            freed.pop((lender, save.name), None)
        for trial in experiment.trials:
            for save in trial.saves:
                if why := freed.get((trial, save.name)):
                    path = posixpath.normpath(f"{trial.path}/{save.name}")
                    plan.steps.append(
                        Step(f"{path}: {why}", partial(_free, trial.place / save.name), save.size)
                    )
        staying = [save for t in experiment.trials for save in t.saves if (t, save.name) not in freed]
        plan.steps += _loose_files(experiment, staying, all_was_read)
    return plan


def _leftovers(experiment: Experiment) -> Iterator[tuple[tuple[Trial, str], str]]:
    for trial in experiment.trials:
        for save in trial.saves:
            if (
                save.state is State.LEFTOVER
                and not _was_committed(trial, save)
                and not _may_be_in_use(trial, save)
            ):
                yield (trial, save.name), "left by a save that did not finish"
            # Ray 0.x's may hold the only weights that the trial ever wrote.
            elif save.state is State.SAVE_FAILED and trial.newest_usable:
                yield (trial, save.name), "left by a save that failed"


def _was_committed(trial: Trial, save: Save) -> bool:
    """On an object store, a lost manifest or a killed gc leaves what looks like an unfinished save."""
    number = checkpoint_number(save.name)
    is_in_journal = bool(trial.record and save.name in trial.record.saved)
    return is_in_journal or (number is not None and number == trial.newest_on_record)


def _may_be_in_use(trial: Trial, save: Save) -> bool:
    """Only a Safe scheduler's lease proves that nobody is saving. A plain script has none."""
    if trial.record:
        return False
    folder = trial.place / save.name
    times = [info.mtime_ns or 0 for info in (folder.info(), *folder.entries(recursive=True))]
    return bool(time.time() - max(times) / 1e9 < GRACE_S)


def _reason_to_keep_all(report: Report, experiment: Experiment, keep_best: int) -> str | None:
    if experiment.is_lone_trial and any(map(kind_of, experiment.place.parent.names())):
        return "What a resume needs is recorded in its experiment: give the folder above."
    if keep_best and not report.ranking(experiment):
        return (
            f"The best trials are not known (--keep-best 0 needs none). {describe_best(report, experiment)}"
        )
    if experiment.unreadable or experiment.journal.damage:
        return "Some of its records cannot be read; `tune-resume audit` says which."
    may_go_on = any(_may_go_on(experiment, trial) for trial in experiment.trials)
    if may_go_on and len(experiment.trials) > 1 and not isinstance(experiment.ledger, HyperBandState):
        return "It has unfinished or failed trials, which under PBT may yet take over any checkpoint."
    return None


def _may_go_on(experiment: Experiment, trial: Trial) -> bool:
    """A trial that has ended is still resumed if it owes a save, or if Ray goes by a stale snapshot."""
    if trial.status != "TERMINATED":
        return True
    if trial.record:
        return experiment.ledger.action(trial.trial_id or "") is not Action.STOP
    return bool(trial.entry and trial.entry.status in UNFINISHED)


def _unneeded(
    report: Report, experiment: Experiment, keep_best: int
) -> Iterator[tuple[tuple[Trial, str], str]]:
    checks = TrialChecks(experiment)
    ranked = dict.fromkeys(trial.label for trial in report.ranking(experiment) if trial.newest_usable)
    copied = [label for label, count in Counter(t.label for t in experiment.trials).items() if count > 1]
    left_whole = {*list(ranked)[:keep_best], *copied}
    for trial in experiment.trials:
        if trial.label in left_whole or trial.unreadable or trial.log.damage:
            continue
        if checks.was_stopped_early(trial) and not _may_go_on(experiment, trial):
            saves = [s for s in trial.saves if s.state in (State.INTACT, State.UNVERIFIED, State.LEFTOVER)]
            yield from (((trial, save.name), "its trial was stopped early") for save in saves)
        elif trial.identity:  # without one, it may be a folder of checkpoints that someone has collected
            yield from (((trial, old.name), f"superseded by {new.name}") for old, new in _superseded(trial))


def _superseded(trial: Trial) -> Iterator[tuple[Save, Save]]:
    intact = [save for save in trial.checkpoints if save.state is State.INTACT]
    # Ray knows no automatic save, and its snapshot may be stale: what it would ask for stays too.
    known_to_ray = [save.number for save in intact if not save.automatic][-1:]
    needed = {*known_to_ray, trial.entry.checkpoint if trial.entry else None}
    for save in trial.saves if intact else ():
        number, newest = checkpoint_number(save.name), intact[-1]
        is_older = number is not None and number < (newest.number or 0)
        if is_older and save.state in (State.INTACT, State.LEFTOVER) and number not in needed:
            yield save, newest


def _loose_files(experiment: Experiment, staying: list[Save], all_was_read: bool) -> Iterator[Step]:
    """Half-written files, and pooled arrays that no checkpoint uses any more."""
    own = {f"{PACKAGE_DIR}/{name}": size for name, size in experiment.own.files.items()}
    used = {digest for save in staying for digest in save.shared}
    all_known = all_was_read and all(save.state in (State.INTACT, State.UNVERIFIED) for save in staying)
    for name, size in {**experiment.present.files, **own}.items():
        folder, _, base = name.rpartition("/")
        path = posixpath.normpath(f"{experiment.path}/{name}")
        if base.startswith(TEMPORARY_PREFIX):
            yield Step(f"{path}: left by a write that did not finish", (experiment.place / name).remove, size)
        elif folder == POOL and all_known and base not in used:
            yield Step(f"{path}: no checkpoint uses it", (experiment.place / name).remove, size)


def _free(folder: StoragePath) -> None:
    if not folder.is_local:  # a kill then leaves an unfinished save, not a damaged checkpoint
        (folder / MANIFEST).remove()
    discard(folder)
