"""Checks of one trial. Each takes the trial and the context, and yields the problems that it finds."""

import math
import reprlib
from collections.abc import Iterator

from tune_resume.audit.checks.causes import Cause, Problem, unreadable_problem
from tune_resume.audit.checks.context import Context
from tune_resume.audit.checks.restarts import check_restarts
from tune_resume.audit.checks.resume import check_resumed_trial
from tune_resume.audit.read.checkpoints import Condition
from tune_resume.audit.read.logs import UNREPORTED, reported_metrics, to_float
from tune_resume.audit.read.trial import UNFINISHED, Trial
from tune_resume.checkpoint.history import checkpoint_number
from tune_resume.experiment.ray_files import ERRORS, PROGRESS, RESULTS
from tune_resume.storage.layout import DAMAGED_PREFIX

_CAUSE_OF_CONDITION = {
    Condition.DAMAGED: Cause.CHECKPOINT_DAMAGED,
    Condition.FOREIGN: Cause.CHECKPOINT_FOREIGN,
    Condition.REBUILDABLE: Cause.SETUP_FILE_DAMAGED,
    Condition.NO_METADATA: Cause.NO_METADATA,
    Condition.UNREADABLE: Cause.UNREADABLE,
    Condition.TOO_NEW: Cause.TOO_NEW,
    Condition.HAS_BAD_LINK: Cause.BAD_LINK,
    Condition.MARKED_DAMAGED: Cause.CHECKPOINT_MARKED_DAMAGED,
    Condition.SAVE_UNFINISHED: Cause.SAVE_UNFINISHED,
    Condition.SAVE_FAILED: Cause.SAVE_FAILED,
    Condition.RESTORE_FAILED: Cause.RESTORE_FAILED,
}


def check_trial(trial: Trial, context: Context) -> Iterator[Problem]:
    for check in CHECKS:
        yield from check(trial, context)


def _check_files_are_readable(trial: Trial, context: Context) -> Iterator[Problem]:
    for name, error in trial.unreadable.items():
        yield unreadable_problem(name, error)


def _check_log(trial: Trial, context: Context) -> Iterator[Problem]:
    if trial.was_skipped:  # that is reported already, as a bad link or an unreadable folder
        return
    log = trial.log
    if trial.unused_json_log and RESULTS not in trial.unreadable:
        damage = trial.unused_json_log.damage or "is empty"
        yield Problem(Cause.BAD_LINES, RESULTS, f"{RESULTS} {damage}; used {PROGRESS}")
    if log.was_reordered:
        message = f"By its timestamps, {log.name} ends at iteration {log.last_iteration}"
        yield Problem(Cause.LOG_OUT_OF_ORDER, log.name, message)
    is_being_written = log.only_last_line_is_bad and context.is_running
    if log.damage and not is_being_written:
        message = f"{log.name} {log.damage}"
        if log.bad_lines > 1:
            message += f" ({log.bad_lines:,} lines were skipped)"
        cause = Cause.BAD_LINES if log.last_result or log.only_last_line_is_bad else Cause.NO_RESULTS
        yield Problem(cause, log.name, message)
    else:
        yield from _compare_log_with_records(trial, context)


def _compare_log_with_records(trial: Trial, context: Context) -> Iterator[Problem]:
    """The snapshot or the journal may know of results that the log lacks."""
    log = trial.log
    expected = trial.snapshot_iteration
    if trial.in_journal and not log.last_result:
        expected = max(expected, trial.in_journal.ranked_iteration)
    if expected and trial.listing is None:
        yield Problem(Cause.NO_FOLDER, "", f"It had reached iteration {expected}")
    elif expected > (log.last_iteration or 0) and not trial.unreadable and not context.is_running:
        extent = f"ends at iteration {log.last_iteration}" if log.last_result else "is empty or missing"
        is_lost = not log.last_result and trial.status not in UNFINISHED
        cause = Cause.NO_RESULTS if is_lost else Cause.LOG_BEHIND
        yield Problem(cause, log.name, f"Its log {extent}, but it had reached iteration {expected}")


def _check_score(trial: Trial, context: Context) -> Iterator[Problem]:
    log, metric = trial.log, context.experiment.metric
    value = log.last_metric_value
    if metric is None:
        yield from _check_all_values(trial, context)
    elif value is not UNREPORTED and not math.isfinite(to_float(value)):
        shown = "missing" if value is None else reprlib.repr(value)
        message = f"{metric} is {shown} by iteration {log.last_iteration}"
        yield Problem(Cause.SCORE_NOT_FINITE, log.name, message)


def _check_all_values(trial: Trial, context: Context) -> Iterator[Problem]:
    """The search's metric is unknown, so any value in the last result may be the score."""
    log = trial.log
    values = reported_metrics(log.last_result)
    not_finite = [name for name, value in values.items() if not math.isfinite(value)]
    if not not_finite:
        return
    # RLlib leaves several values NaN in every trial. Only one that is finite at times counts as a score.
    finite_in_other_trials = [name for name in not_finite if name in context.metrics_finite_in_some_trial]
    was_finite_earlier = log.metric in not_finite and any(map(math.isfinite, log.scores))
    is_score = finite_in_other_trials or was_finite_earlier
    names = finite_in_other_trials or not_finite
    listed = ", ".join(f"{name} is {values[name]}" for name in names[:3])
    cause = Cause.SCORE_NOT_FINITE if is_score else Cause.OTHER_VALUE_NOT_FINITE
    yield Problem(cause, log.name, f"In its last result, {listed}")


def _check_checkpoints(trial: Trial, context: Context) -> Iterator[Problem]:
    for checkpoint in trial.checkpoints:
        cause = _CAUSE_OF_CONDITION.get(checkpoint.condition)
        if cause is Cause.CHECKPOINT_DAMAGED and not checkpoint.needs_manifest:
            cause = Cause.STOCK_CHECKPOINT_DAMAGED
        is_being_saved = cause is Cause.SAVE_UNFINISHED and context.is_running
        if cause and not is_being_saved:
            yield Problem(cause, checkpoint.name, checkpoint.problem or checkpoint.name)


def _check_newest_checkpoint_exists(trial: Trial, context: Context) -> Iterator[Problem]:
    """Only old checkpoints are ever pruned, so the newest that any record names has to be there."""
    newest = trial.newest_recorded_checkpoint
    if newest is None or trial.listing is None or context.is_running:
        return
    numbers = [checkpoint.number for checkpoint in trial.checkpoints]
    numbers += [checkpoint_number(name) for name in trial.listing.bad_links]
    if any(number is not None and number >= newest for number in numbers):
        return
    name = f"checkpoint_{newest:06d}"
    entries = (*trial.listing.folders, *trial.listing.files)
    set_aside_as = next((entry for entry in entries if entry.startswith(DAMAGED_PREFIX + name)), None)
    if context.was_stopped_early(trial):
        cause = Cause.STOPPED_TRIAL_LOST_CHECKPOINT
    elif trial.identity and trial.status != "TERMINATED" and not context.is_left_out_of_resume(trial):
        cause = Cause.UNFINISHED_TRIAL_LOST_CHECKPOINT
    elif set_aside_as:
        cause = Cause.LAST_CHECKPOINT_MARKED_DAMAGED
    else:
        cause = Cause.CHECKPOINT_MISSING
    usable = trial.newest_usable_checkpoint
    remaining = f"the newest left is {usable.name}" if usable else "none is left"
    if cause is Cause.LAST_CHECKPOINT_MARKED_DAMAGED:
        yield Problem(cause, name, f"Checkpoint {newest} was set aside ({set_aside_as}); {remaining}")
    elif not set_aside_as:  # one that was set aside has a finding of its own
        yield Problem(cause, name, f"Checkpoint {newest} was saved, but is not in the folder; {remaining}")


def _check_tracebacks(trial: Trial, context: Context) -> Iterator[Problem]:
    """Recognise root causes in `error.txt`."""
    for failure in trial.failures:
        if failure.went_back:
            before, after = failure.went_back
            message = f"After iteration {before} it reported iteration {after}, which only {ERRORS} shows"
            yield Problem(Cause.RESTARTED, ERRORS, message)
            break
    for failure in trial.failures:
        if failure.lacks_metadata:
            yield Problem(Cause.NO_METADATA, ERRORS, f"A restore failed: {failure.summary}")
            return
    if trial.failures and trial.status == "ERROR":
        last = trial.failures[-1]
        if last.lacks_checkpoint:
            message = "Ray could not find the checkpoint to restore it from"
            yield Problem(Cause.CHECKPOINT_MISSING, ERRORS, message)
        elif last.happened_while_restoring:
            yield Problem(Cause.RESTORE_FAILED, ERRORS, last.summary)


def _check_recoveries(trial: Trial, context: Context) -> Iterator[Problem]:
    from_journal = trial.in_journal.recoveries if trial.in_journal else []
    for note in dict.fromkeys(from_journal + trial.log.resume_notes):  # both may hold the same note
        yield Problem(Cause.RECOVERED, "", note)


def _check_failed(trial: Trial, context: Context) -> Iterator[Problem]:
    record = trial.in_journal
    if trial.trial_id in context.replaced_ids:
        yield Problem(Cause.RETRIED, "", f"It failed {_how_far(trial)} and was restarted under a new id")
    elif record and record.outcome == "quarantined":
        yield Problem(Cause.QUARANTINED, "", record.reason)
    elif trial.status == "ERROR":
        if trial.failures:
            reason = trial.failures[-1].summary
        elif record and record.reason:
            reason = record.reason
        else:
            reason = f"{ERRORS} is missing"
        cause = Cause.ERRORED_IN_OTHER_RUN if context.is_left_out_of_resume(trial) else Cause.ERRORED
        yield Problem(cause, ERRORS, f"It failed {_how_far(trial)}: {reason}")
    elif trial.failures:
        continued = trial.continued_after_failing and trial.status != "UNKNOWN"
        was_retried = record or trial.status == "TERMINATED" or continued
        cause = Cause.RETRIED if was_retried else Cause.FAILED_WITH_UNKNOWN_END
        yield Problem(cause, ERRORS, trial.failures[-1].summary)


def _check_unfinished(trial: Trial, context: Context) -> Iterator[Problem]:
    if context.is_running or trial.trial_id in context.replaced_ids:
        return
    if context.was_cut_by_fail_fast(trial):
        cause = Cause.CUT_BY_FAIL_FAST
    elif trial.status in UNFINISHED:
        cause = Cause.STRANDED_IN_OTHER_RUN if context.is_left_out_of_resume(trial) else Cause.STRANDED
    else:
        return
    yield Problem(Cause.INTERRUPTED if trial.in_journal else cause, "", f"Left unfinished {_how_far(trial)}")


def _how_far(trial: Trial) -> str:
    """The snapshot or the journal may know of results that the log has lost."""
    iteration = max(trial.iteration_reached, trial.in_journal.ranked_iteration if trial.in_journal else 0)
    return f"after iteration {iteration}" if iteration or trial.log.last_result else "before its first result"


CHECKS = (
    _check_files_are_readable,
    check_restarts,
    check_resumed_trial,
    _check_log,
    _check_score,
    _check_checkpoints,
    _check_newest_checkpoint_exists,
    _check_tracebacks,
    _check_recoveries,
    _check_failed,
    _check_unfinished,
)
