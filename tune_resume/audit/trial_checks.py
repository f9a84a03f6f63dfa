"""Facts -> findings, for each trial."""

import math
import posixpath
import reprlib
from collections.abc import Iterator

from tune_resume.audit.causes import Cause, Finding
from tune_resume.audit.experiment import Experiment
from tune_resume.audit.failures import ERROR_FILE
from tune_resume.audit.files import explain
from tune_resume.audit.logs import CSV_LOG, JSON_LOG, UNREPORTED, measures, number
from tune_resume.audit.restarts import Takeovers, restarts
from tune_resume.audit.saves import State
from tune_resume.audit.trial import UNFINISHED, Trial
from tune_resume.checkpoint.history import checkpoint_number
from tune_resume.errors import UnsupportedVersion
from tune_resume.search.hyperband.state import HyperBandState
from tune_resume.storage.layout import DAMAGED_PREFIX

# The cause, the file or folder within the trial's, and what was found.
Found = Iterator[tuple[Cause, str, str]]

_SAVE_CAUSES = {
    State.FOREIGN: Cause.FOREIGN,
    State.REBUILDABLE: Cause.REBUILDABLE,
    State.NO_METADATA: Cause.NO_METADATA,
    State.UNREADABLE: Cause.UNREADABLE,
    State.TOO_NEW: Cause.TOO_NEW,
    State.LINKED: Cause.LINK,
    State.SET_ASIDE: Cause.SET_ASIDE,
    State.LEFTOVER: Cause.LEFTOVER,
    State.SAVE_FAILED: Cause.SAVE_FAILED,
    State.RESTORE_FAILED: Cause.RESTORE_FAILED,
}


def unreadable(name: str, error: Exception) -> tuple[Cause, str, str]:
    if isinstance(error, UnsupportedVersion):
        return Cause.TOO_NEW, name, str(error)
    return Cause.UNREADABLE, name, f"{name} could not be read: {explain(error)}"


class TrialChecks:
    """Holds what takes the whole experiment to know."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        facts, trials = experiment.journal.records, experiment.trials
        self._takeovers = Takeovers.of(experiment)
        self._replaced = {fact["old"] for fact in facts if fact["kind"] == "replaced"}
        # Several searches may share a folder. A trial belongs to that of the last snapshot that lists it.
        self._search = {t: name for name, each in experiment.driver.snapshots.items() for t in each.entries}
        by_length = sorted(trials, key=lambda trial: trial.reached)
        self._furthest = {self._search.get(trial.trial_id or ""): trial.reached for trial in by_length}
        self._finite_somewhere: set[str] = set()
        for trial in () if experiment.metric else trials:
            self._finite_somewhere.update(k for k, v in measures(trial.log.last).items() if math.isfinite(v))

    def was_stopped_early(self, trial: Trial) -> bool:
        search = self._experiment.ledger
        if trial.status != "TERMINATED" or (trial.record and trial.record.outcome != "stopped"):
            return False
        if isinstance(search, HyperBandState) and (seat := search.entries.get(trial.trial_id or "")):
            return seat.dropped
        return 0 < trial.reached < self._furthest[self._search.get(trial.trial_id or "")]

    def findings(self, trial: Trial) -> Iterator[Finding]:
        for check in (self._log, self._scores, self._saves, self._lost_checkpoint, self._failures, self._end):
            for cause, name, message in check(trial):
                yield Finding(cause, trial.trial_id, posixpath.normpath(f"{trial.path}/{name}"), message)

    def _log(self, trial: Trial) -> Found:
        if trial.skipped:  # which is a finding already
            return
        log, expected = trial.log, trial.entry.iteration if trial.entry else None
        if trial.record and not log.last:
            expected = max(expected or 0, trial.record.ranked_iteration)
        yield from (unreadable(name, error) for name, error in trial.unreadable.items())
        if log.seams:
            yield from ((cause, log.name, message) for cause, message in restarts(trial, self._takeovers))
        if trial.unused_log and JSON_LOG not in trial.unreadable:
            yield (
                Cause.BAD_LINES,
                JSON_LOG,
                f"{JSON_LOG} {trial.unused_log.damage or 'is empty'}; used {CSV_LOG}",
            )
        if log.damage and not (log.only_tail_is_bad and self._experiment.live):
            more = f" ({log.bad_lines:,} lines were skipped)" if log.bad_lines > 1 else ""
            cause = Cause.BAD_LINES if log.last or log.only_tail_is_bad else Cause.NO_RESULTS
            yield cause, log.name, f"{log.name} {log.damage}{more}"
        elif expected and trial.present is None:
            yield Cause.NO_FOLDER, "", f"It had reached iteration {expected}"
        elif (
            expected
            and expected > (log.last_iteration or 0)
            and not (trial.unreadable or self._experiment.live)
        ):
            ends = f"ends at iteration {log.last_iteration}" if log.last else "is empty or missing"
            is_lost = not log.last and trial.status not in UNFINISHED
            message = f"Its log {ends}, but it had reached iteration {expected}"
            yield Cause.NO_RESULTS if is_lost else Cause.LOG_BEHIND, log.name, message

    def _scores(self, trial: Trial) -> Found:
        log, metric = trial.log, self._experiment.metric
        if not log.last:
            return
        if metric is None:
            bad = {name: value for name, value in measures(log.last).items() if not math.isfinite(value)}
            # RLlib leaves several values NaN in every trial. One that differs between trials is a score.
            if names := [name for name in bad if name in self._finite_somewhere] or list(bad):
                was_finite = log.metric in names and any(map(math.isfinite, log.scores))
                is_score = was_finite or names[0] in self._finite_somewhere
                listed = ", ".join(f"{name} is {bad[name]}" for name in names[:3])
                yield Cause.NAN if is_score else Cause.PASSING_NAN, log.name, f"In its last result, {listed}"
        elif log.last_value is not UNREPORTED and not math.isfinite(number(log.last_value)):
            shown = "missing" if log.last_value is None else reprlib.repr(log.last_value)
            yield Cause.NAN, log.name, f"{metric} is {shown} by iteration {log.last_iteration}"

    def _saves(self, trial: Trial) -> Found:
        for save in trial.saves:
            if save.state is State.DAMAGED:
                yield Cause.DAMAGED if save.is_ours else Cause.STOCK_DAMAGED, save.name, save.found
            elif save.state in _SAVE_CAUSES and not (save.state is State.LEFTOVER and self._experiment.live):
                yield _SAVE_CAUSES[save.state], save.name, save.found or save.name

    def _lost_checkpoint(self, trial: Trial) -> Found:
        """Pruning removes only old ones, so the newest that any record names has to be there."""
        newest = trial.newest_on_record
        if newest is None or trial.present is None or self._experiment.live:
            return
        here = [checkpoint_number(name) for name in trial.present.links]
        here += [save.number for save in trial.saves]
        if any(each is not None and each >= newest for each in here):
            return
        name = f"checkpoint_{newest:06d}"
        is_set_aside = any(save.name.startswith(DAMAGED_PREFIX + name) for save in trial.saves)
        left = f"the newest left is {save.name}" if (save := trial.newest_usable) else "none is left"
        if self.was_stopped_early(trial):
            cause = Cause.FREED
        elif trial.identity and trial.status != "TERMINATED":
            cause = Cause.WILL_REDO
        else:
            cause = Cause.LAST_SET_ASIDE if is_set_aside else Cause.MISSING
        if not is_set_aside:
            yield cause, name, f"Checkpoint {newest} was saved, but is not in the folder; {left}"
        elif cause is Cause.LAST_SET_ASIDE:
            yield cause, name, f"Checkpoint {newest} was set aside; {left}"

    def _failures(self, trial: Trial) -> Found:
        if not trial.failures:
            return
        last, is_final = trial.failures[-1], trial.status == "ERROR"
        if went_back := next(filter(None, (failure.went_back for failure in trial.failures)), None):
            message = "After iteration {} it reported iteration {}, which only error.txt shows"
            yield Cause.RESTARTED, ERROR_FILE, message.format(*went_back)
        if failure := next((failure for failure in trial.failures if failure.lacks_metadata), None):
            yield Cause.NO_METADATA, ERROR_FILE, f"A restore failed: {failure.summary}"
        elif is_final and last.lacks_checkpoint:
            yield Cause.MISSING, ERROR_FILE, "Ray could not find the checkpoint to restore it from"
        elif is_final and last.while_restoring:
            yield Cause.RESTORE_FAILED, ERROR_FILE, last.summary

    def _end(self, trial: Trial) -> Found:
        record, iteration = trial.record, trial.log.last_iteration
        where = "before its first result" if iteration is None else f"after iteration {iteration}"
        error = trial.failures[-1].summary if trial.failures else record.reason if record else ""
        for note in dict.fromkeys([*(record.recoveries if record else ()), *trial.log.notes]):
            yield Cause.RECOVERED, "", note
        if trial.trial_id in self._replaced:
            yield Cause.RETRIED, "", f"It failed {where} and was restarted under a new id"
        elif record and record.outcome == "quarantined":
            yield Cause.QUARANTINED, "", record.reason
        elif trial.status == "ERROR":
            yield Cause.ERRORED, ERROR_FILE, f"It failed {where}: {error or f'{ERROR_FILE} is missing'}"
        elif trial.failures:
            is_known = (
                trial.status == "TERMINATED" or trial.went_on_after_failing and trial.status != "UNKNOWN"
            )
            yield Cause.RETRIED if is_known or record else Cause.FAILED_ONCE, ERROR_FILE, error
        if trial.status in UNFINISHED and not self._experiment.live and trial.trial_id not in self._replaced:
            yield Cause.INTERRUPTED if record else Cause.STRANDED, "", f"Left unfinished {where}"
