"""Opens a run: takes the lease, reads the journal, and brings Ray's stale snapshot up to date."""

import json
import re
import threading
from contextlib import suppress

from ray.tune.experiment import Trial
from ray.tune.utils import flatten_dict

from tune_resume.errors import CannotResume
from tune_resume.experiment.lease import Lease
from tune_resume.log import logger
from tune_resume.search.journal import Fact, Journal, JournalContents, read_journal, retire_journal
from tune_resume.search.restarts import Sighting, Track
from tune_resume.search.state import Action, SearchState
from tune_resume.storage.layout import SCHEDULER_STATE, SEARCHER_STATE
from tune_resume.tune.driver import pointers
from tune_resume.tune.driver.file_syncer import DriverFileSyncer
from tune_resume.tune.driver.run import Result, Run
from tune_resume.tune.driver.sigterm import Preemption
from tune_resume.tune.driver.teacher import Pupil
from tune_resume.tune.private import internals

REPAIR = "`python -m tune_resume repair --apply`"
_last = threading.local()


def start(run: Run) -> None:
    # A second Ctrl-C skips Ray's clean-up, which leaves a notebook holding the lease.
    if previous := getattr(_last, "on_close", None):
        previous.close()
    _last.on_close = run.on_close
    ray, request = run.ray, internals.Request.current()
    if request.experiments > 1:
        raise ValueError(
            f"tune.run got {request.experiments} experiments; this scheduler keeps the journal of one. "
            "Nothing was started. Call tune.run once for each."
        )
    try:
        run.lease = run.on_close.enter_context(Lease(ray.experiment))
        run.publisher = DriverFileSyncer(
            ray.staging, ray.experiment, ray.session, run.teacher.unsnapshotted.clear
        )
        ray.replace_syncer(run.publisher)
        reading = read_journal(ray.experiment)
        (_take_up if ray.raw.resumed else _begin)(run, request, reading)
        ray.replace_search(run.proxy)
        ray.listen(run)
        run.preemption = Preemption()
        run.on_close.callback(run.preemption.close)
        run.is_open = True
        run.opened()
        if ray.raw.resumed:
            run.reconcile()
    except BaseException:
        run.is_open = False
        run.on_close.close()
        raise
    if not ray.fails_fast and any(trial.max_failures == 0 for trial in run.trials.values()):
        logger.warning(
            "max_failures is 0, so a trial whose worker dies is lost. Pass max_failures=3 to tune.run, "
            "or FailureConfig(max_failures=3) to RunConfig."
        )


def _begin(run: Run, request: internals.Request, reading: JournalContents) -> None:
    experiment = run.ray.experiment
    has_journal = bool(reading.facts or reading.damage)
    if request.resume and (has_journal or any(n.startswith("experiment_state-") for n in experiment.names())):
        raise CannotResume(
            f"Ray could not load the snapshot or the searcher's state in {experiment} (its error is above), "
            f"and would have started a new search. Nothing was changed. Run {REPAIR} on it, then resume."
        )
    if request.resume and not request.or_start:
        raise CannotResume(
            f"{experiment} holds no search to resume, and Ray would have started a new one. Check the path. "
            'If no trial ever started there, start the search anew; resume="AUTO" does either.'
        )
    if request.resume:
        logger.info("%s holds no search yet, so one starts. Ray's error above says only that.", experiment)
    if has_journal or reading.torn_tail:
        kept = retire_journal(experiment, "earlier")
        if SearchState(reading.facts).unfinished:
            logger.warning(
                "%s held an unfinished search, and this is a new one, since it was not asked to resume. "
                "The earlier journal is now %s.",
                experiment,
                kept.name,
            )
    for memory in (SEARCHER_STATE, SCHEDULER_STATE):
        (experiment / memory).remove()
    run.journal = Journal(experiment, [])
    run.ledger.record("started", settings=run.settings)
    for trial in run.ray.raw.get_trials():
        run.admit(trial)


def _take_up(run: Run, request: internals.Request, reading: JournalContents) -> None:
    ray, facts = run.ray, reading.facts
    _check_settings(run, facts)
    run.replay(facts)
    unsnapshotted = _gather_trials(run)
    if reading.damage or not facts:
        found = (
            f"{reading.damage} (kept as {retire_journal(ray.experiment, 'damaged').name})"
            if reading.damage
            else None
        )
        logger.warning("%s. It is rebuilt from the trials' logs.", found or "The search has no journal")
    run.journal = Journal(ray.experiment, facts)
    if not facts:
        run.ledger.record("started", settings=run.settings)
    run.ledger.record("resumed")
    failed_fast = ray.failed_fast
    ray.forget_last_driver()
    _seat_trials(run, request)

    stale = {*run.ledger.unfinished, *run.teacher.open, *unsnapshotted}
    stale.update(trial_id for trial_id, trial in run.trials.items() if not trial.is_finished())
    run.recall({trial_id: _catch_up(run, t) for trial_id, t in run.trials.items() if trial_id in stale})

    for trial_id, trial in run.trials.items():
        # `fail_fast` ends every trial as if it had finished.
        cut_short = failed_fast and trial.status == Trial.TERMINATED and not request.skips_unfinished
        if trial.status == Trial.PENDING or (cut_short and run.ledger.action(trial_id) is not Action.STOP):
            ray.set_status(trial, Trial.PAUSED)  # or Ray would start it, whatever the scheduler says
    internals.extend_search(run.teacher.search, request.num_samples)
    logger.info("Resuming %s: %d trials so far.", ray.experiment, len(run.trials))


def _check_settings(run: Run, facts: list[Fact]) -> None:
    before = facts[0]["settings"] if facts else {}
    changes = [
        f"{name} was {before[name]!r} and is now {value!r}"
        for name, value in run.settings.items()
        if before.get(name, value) != value
    ]
    if changes:
        raise CannotResume(
            f"{run.ray.experiment} was started with other scheduler arguments: {'; '.join(changes)}. "
            "Nothing was changed. Resume with the same ones, or start a new search under another name."
        )


def _gather_trials(run: Run) -> list[str]:
    """From the snapshot, and from the searcher's memory those that are newer. Returns the newer ones."""
    ray, remembered = run.ray, run.teacher.recall()
    run.trials = {trial.trial_id: trial for trial in ray.raw.get_trials()}
    tags, newer = {trial.experiment_tag for trial in run.trials.values()}, []
    for trial_id in sorted((remembered or {}).keys() - run.trials.keys()):
        trial = ray.trial_from((remembered or {})[trial_id])
        if trial.experiment_tag not in tags:  # otherwise it has been restarted under a new id
            ray.raw.add_trial(trial)
            run.trials[trial_id] = trial
            tags.add(trial.experiment_tag)
            newer.append(trial_id)
    lost = [t for t, record in run.ledger.trials.items() if t not in run.trials and record.tag not in tags]
    if remembered is None:  # Ray's own files hold the searcher as it was at the snapshot
        for trial_id, trial in run.trials.items():
            record = run.ledger.trials.get(trial_id)
            is_original = record or not any(r.tag == trial.experiment_tag for r in run.ledger.trials.values())
            if not trial.is_finished() and is_original and not (record and record.outcome == "failed"):
                taught = internals.last_result(trial).get("training_iteration", -1)
                run.teacher.open[trial_id] = Pupil(trial_id, taught)
    elif lost := [t for t in lost if run.ledger.trials[t].outcome != "failed"]:
        raise CannotResume(
            f"The snapshot that Ray loaded from {ray.experiment} lacks {len(lost)} trials, {lost[0]} among "
            f"them, so a newer one is missing. Nothing was changed. Run {REPAIR} on it, then resume."
        )
    return newer


def _seat_trials(run: Run, request: internals.Request) -> None:
    ledger, teacher = run.ledger, run.teacher
    absent = {record.tag: t for t, record in ledger.trials.items() if t not in run.trials}
    # Ray numbers its trials in the order in which they were made.
    for trial in sorted(
        run.trials.values(), key=lambda t: int(re.findall(r"^\d+|$", t.experiment_tag)[0] or 0)
    ):
        trial_id, tag = trial.trial_id, trial.experiment_tag
        trial.init_local_path()
        if trial_id not in ledger.trials and tag not in absent:
            ledger.admit(trial_id, tag, trial.relative_logdir)
            continue
        if trial_id not in ledger.trials:
            old = absent.pop(tag)
            ledger.end(old, "stopped", f"it was restarted as {trial_id}")
            ledger.record("replaced", trial=trial_id, old=old, tag=tag, folder=trial.relative_logdir)
        elif ledger.trials[trial_id].outcome == "failed" and request.retries_errored:
            old = trial_id
            ledger.record("revived", trial=trial_id)
        else:
            continue
        teacher.reopen(trial, old, ledger.trials[old].judged_iteration)
    for trial_id in absent.values():
        ledger.end(trial_id, "failed", "neither Ray's snapshot nor the searcher's memory holds it")


def _catch_up(run: Run, trial: Trial) -> list[Result]:
    """Give Ray the results and checkpoints since its snapshot. Returns the results that were fresh."""
    rows = []
    for line in run.publisher.fetch_logs(trial.relative_logdir).splitlines():
        with suppress(ValueError):  # the audit reports a bad line; the journal holds what was ranked
            if isinstance(row := json.loads(line), dict) and "training_iteration" in row:
                rows.append({**row, "config": trial.config})
    snapshotted = internals.last_result(trial)
    for row in rows:
        if row.get("timestamp", 0) >= snapshotted.get("timestamp", 0):
            trial.update_last_result(row)
    pointers.adopt(run.ledger, trial, {row["training_iteration"]: row for row in rows})
    track, flat = Track(), map(flatten_dict, rows)
    return [row for row in flat if track.advance(*run.position(row)) is Sighting.FRESH]
