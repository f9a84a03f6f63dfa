"""Opens a search: begins a new journal, or brings Ray's stale snapshot up to date with the old one.

A resume takes three events, and each of the first two ends with the command that brings the next:
`DriverResumed`, `SearcherLoaded`, `LogsRead`. Nothing stored is changed before the second has been checked.
"""

import re
from dataclasses import replace
from typing import Any

from tune_resume.errors import CannotResume
from tune_resume.log import logger
from tune_resume.search.commands import (
    AddTrial,
    ArchiveJournal,
    LoadSearcher,
    OpenJournal,
    ReadLogs,
    RegisterCheckpoints,
    RemoveSavedState,
)
from tune_resume.search.context import SearchContext
from tune_resume.search.journal import archive_name
from tune_resume.search.journal_events import Replaced, Resumed, Revived, Saved, Started, events_in
from tune_resume.search.policy import Policy
from tune_resume.search.restarts import ResultKind, TrialProgress
from tune_resume.search.saved_state import OpenTrial, SavedSearcher
from tune_resume.search.state import Action
from tune_resume.search.trials import Status, TrialInfo
from tune_resume.search.tune_events import DriverResumed, DriverStarted, LogsRead, SearcherLoaded, TrialLog

REPAIR = "`python -m tune_resume repair --apply`"


def start_new_search(search: SearchContext, event: DriverStarted) -> None:
    """Ray starts a new search whenever a resume fails. That is refused here."""
    experiment, journal = search.options.experiment, event.journal
    has_journal = bool(journal.records or journal.damage)
    if event.asked_to_resume and (has_journal or event.has_snapshot):
        raise CannotResume(
            f"Ray could not load the snapshot or the searcher's state in {experiment} (its error is above), "
            f"and would have started a new search. Nothing was changed. Run {REPAIR} on it, then resume."
        )
    if event.asked_to_resume and not event.may_start_new:
        raise CannotResume(
            f"{experiment} holds no search to resume, and Ray would have started a new one. Check the path. "
            'If no trial ever started there, start the search anew; resume="AUTO" does either.'
        )
    if event.asked_to_resume:
        logger.info("%s holds no search yet, so one starts. Ray's error above says only that.", experiment)
    if has_journal or journal.torn_tail:
        search.emit(ArchiveJournal(archive_name("earlier")))  # an unfinished search was moved aside before
    search.emit(RemoveSavedState())
    search.emit(OpenJournal([]))
    search.state.record(Started(search.settings, event.num_samples))


class Recovery:
    def __init__(self, policy: Policy, resumed: DriverResumed) -> None:
        self._policy, self._search, self._state = policy, policy.search, policy.search.state
        self._resumed = resumed

    def begin(self) -> None:
        records = self._resumed.journal.records
        if records:
            self._check_settings(records[0]["settings"])
        self._state.replay(events_in(records))
        for trial in self._resumed.trials:
            self._search.add_trial(trial)
        self._search.changed.update(dict.fromkeys(self._state.trials))
        self._search.emit(LoadSearcher())

    def _check_settings(self, stored: dict[str, Any]) -> None:
        before = self._policy.adopt_settings(stored)
        changes = [
            f"{name} was {before[name]!r} and is now {value!r}"
            for name, value in self._search.settings.items()
            if name in before and before[name] != value
        ]
        if changes:
            raise CannotResume(
                f"{self._search.options.experiment} was started with other scheduler arguments: "
                f"{'; '.join(changes)}. Nothing was changed. Resume with the same ones, or start a new "
                "search under another name."
            )

    # Which trials there are

    def on_searcher_loaded(self, event: SearcherLoaded) -> None:
        search = self._search
        if event.saved and event.saved.settings and not self._resumed.journal.records:
            self._check_settings(event.saved.settings)
        if event.saved:
            search.searcher.open_trials = event.saved.open_trials
            added = self._add_trials_newer_than_snapshot(event.saved)
            self._check_no_trial_is_lost()
        else:
            added = []
            self._infer_open_trials()
        self._open_journal(event.num_samples)
        self._policy.on_resumed(self._resumed)
        self._register_trials(event.can_reopen)
        owe_a_save = [
            t for t, record in self._state.trials.items() if record.saved_iteration < record.save_at
        ]
        may_be_behind = {*self._state.unfinished, *owe_a_save, *search.searcher.open_trials, *added}
        trials = search.trials.values()
        search.emit(
            ReadLogs([t.trial_id for t in trials if t.trial_id in may_be_behind or not t.is_finished])
        )

    def _add_trials_newer_than_snapshot(self, saved: SavedSearcher) -> list[str]:
        search, added = self._search, []
        tags = {trial.tag for trial in search.trials.values()}
        for trial in saved.new_trials:
            # If only its tag is there, Ray has restarted it under a new id.
            if trial.trial_id not in search.trials and trial.tag not in tags:
                search.add_trial(trial)
                search.emit(AddTrial(trial.trial_id))
                tags.add(trial.tag)
                added.append(trial.trial_id)
        return added

    def _check_no_trial_is_lost(self) -> None:
        trials = self._search.trials
        tags = {trial.tag for trial in trials.values()}
        lost = [
            trial_id
            for trial_id, record in self._state.trials.items()
            if trial_id not in trials and record.tag not in tags and record.outcome != "failed"
        ]
        if lost:
            raise CannotResume(
                f"The snapshot that Ray loaded from {self._search.options.experiment} lacks {len(lost)} "
                f"trials, {lost[0]} among them, so a newer one is missing. Nothing was changed. Run {REPAIR} "
                "on it, then resume."
            )

    def _infer_open_trials(self) -> None:
        """With no saved searcher, Ray's own files hold the searcher as it was at the snapshot."""
        journaled_tags = {record.tag for record in self._state.trials.values()}
        for trial_id, trial in self._search.trials.items():
            record = self._state.trials.get(trial_id)
            has_failed = record.outcome == "failed" if record else trial.tag in journaled_tags
            if not trial.is_finished and not has_failed:
                last_reported = trial.last_result.get("training_iteration", -1)
                self._search.searcher.open_trials[trial_id] = OpenTrial(trial_id, last_reported)

    def _open_journal(self, num_samples: int | None) -> None:
        search, journal = self._search, self._resumed.journal
        if journal.damage:
            search.emit(archive := ArchiveJournal(archive_name("damaged")))
            logger.warning(
                "%s (kept as %s). It is rebuilt from the trials' logs.", journal.damage, archive.name
            )
        elif not journal.records:
            logger.warning("The search has no journal. It is rebuilt from the trials' logs.")
        search.emit(OpenJournal(journal.records))
        if not journal.records:
            self._state.record(Started(search.settings))
        self._state.record(Resumed(num_samples))

    def _register_trials(self, can_reopen: bool) -> None:
        """Record the trials that the journal lacks, and the failed ones that Ray runs again."""
        search, state = self._search, self._state
        absent = {record.tag: t for t, record in state.trials.items() if t not in search.trials}
        for trial in sorted(search.trials.values(), key=_trial_number):
            trial_id, old_id = trial.trial_id, None
            if trial_id in state.trials:
                if state.trials[trial_id].outcome == "failed" and self._resumed.retries_errored:
                    old_id = trial_id
                    state.record(Revived(trial_id))
            elif trial.tag in absent:
                old_id = absent.pop(trial.tag)
                state.end(old_id, "stopped", f"it was restarted as {trial_id}")
                state.record(Replaced(trial_id, old_id, trial.tag, trial.folder))
            else:
                state.admit(trial_id, trial.tag, trial.folder)
            if old_id:
                search.searcher.reopen(trial_id, old_id, state.trials[old_id].ranked_iteration, can_reopen)
        for trial_id in absent.values():
            state.end(trial_id, "failed", "neither Ray's snapshot nor the searcher's saved state holds it")

    # How far each trial has come

    def on_logs_read(self, event: LogsRead) -> None:
        search = self._search
        for trial_id, log in event.logs.items():
            search.trials[trial_id].last_result = log.last_result
            self._merge_checkpoints(trial_id, log)
        logs = {trial_id: self._without_repeats(log) for trial_id, log in event.logs.items()}
        self._policy.replay_logs(replace(event, logs=logs))
        for trial in search.trials.values():
            # Ray would start a pending trial, whatever the scheduler says.
            if trial.status is Status.PENDING or self._was_cut_short(trial):
                search.set_status(trial, Status.PAUSED)
        logger.info("Resuming %s: %d trials so far.", search.options.experiment, len(search.trials))

    def _merge_checkpoints(self, trial_id: str, log: TrialLog) -> None:
        """Tell a rebuilt journal of the saves that Ray knows, and a stale snapshot of the saves since."""
        saved = self._state.trials[trial_id].saved
        for name, iteration in sorted(log.known_checkpoints.items()):
            if name > max(saved, default=""):
                self._state.record(Saved(trial_id, name, iteration))
        newest_known = max(log.known_checkpoints, default="")
        newer = {name: at for name, at in saved.items() if name > newest_known and name in log.stored_names}
        self._search.emit(RegisterCheckpoints(trial_id, newer))

    def _without_repeats(self, log: TrialLog) -> TrialLog:
        progress, position = TrialProgress(), self._search.position
        return replace(log, rows=[r for r in log.rows if progress.advance(*position(r)) is ResultKind.NEW])

    def _was_cut_short(self, trial: TrialInfo) -> bool:
        """`fail_fast` ends every trial as if it had finished, and so did a `max_t` that was raised."""
        may_go_on = self._resumed.failed_fast or self._policy.may_go_on_after_ending(trial.trial_id)
        if not may_go_on or self._resumed.skips_unfinished:
            return False
        return trial.status is Status.TERMINATED and self._state.action(trial.trial_id) is not Action.STOP


def _trial_number(trial: TrialInfo) -> int:
    """Ray numbers trials in the order in which they were made, at the start of their tags."""
    number = re.match(r"\d+", trial.tag)
    return int(number[0]) if number else 0
