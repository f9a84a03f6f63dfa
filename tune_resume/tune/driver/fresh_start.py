"""Keeps a new search from overwriting an unfinished one of the same name, and says how to resume either."""

import itertools
from contextlib import ExitStack
from dataclasses import dataclass

from tune_resume.errors import CannotResume, StorageUnavailable, UnsupportedVersion
from tune_resume.experiment import driver_files
from tune_resume.experiment.lease import Lease
from tune_resume.experiment.ray_files import RESULTS, STORAGE_MARKER, TUNER
from tune_resume.log import logger
from tune_resume.search.journal import read_journal
from tune_resume.search.journal_events import Admitted, Closed, Extended, JournalEvent, Revived, events_in
from tune_resume.search.state import Action, SearchState
from tune_resume.storage.layout import LEASE
from tune_resume.storage.path import StoragePath


@dataclass(frozen=True)
class FreshStart:
    """A run that was not asked to resume."""

    experiment: StoragePath
    name: str  # as `tune.run` takes it, so it may have slashes
    by_tuner: bool  # if so, Ray has already overwritten the folder's `tuner.pkl`

    def take_folder(self, resources: ExitStack) -> Lease:
        """Moves an unfinished search aside, or raises `CannotResume` and leaves it as it was."""
        experiment = self.experiment
        new_tuner = (experiment / TUNER).read() if self.by_tuner else None
        was_killed = (experiment / LEASE).exists()  # or it lives, and then the lease is refused
        try:
            lease = resources.enter_context(Lease(experiment))
            self._make_room(was_killed, new_tuner)
        except (CannotResume, UnsupportedVersion):
            self._put_earlier_tuner_back()
            raise
        return lease

    def _make_room(self, was_killed: bool, new_tuner: bytes | None) -> None:
        journal, state = read_journal(self.experiment), SearchState()
        state.replay(events := events_in(journal.records))
        endings = [event.reason for event in events if isinstance(event, Closed)]
        has_finished_once = "finished" in endings
        # A driver can also end between two trials. A journal of format 1 has no endings at all.
        was_cut_short = bool(state.trials) and (was_killed or bool(endings)) and not has_finished_once
        has_work_left = any(state.action(trial) is not Action.STOP for trial in state.trials)
        if not (has_work_left or was_cut_short or _has_grown_since_finishing(events) or journal.damage):
            return
        if journal.damage:
            raise self._refusal("its journal is damaged, so it may have finished and its paths may be in use")
        if has_finished_once:
            raise self._refusal("it had finished before it was extended, so its paths may be in use")
        if not self.experiment.backend.renames_folders:
            raise self._refusal("only a local disk can move a folder in one step")
        self._move_aside({record.folder for record in state.trials.values()}, new_tuner)

    def _put_earlier_tuner_back(self) -> None:
        if self.by_tuner and (kept := driver_files.kept(self.experiment)):
            if TUNER in kept:
                (self.experiment / TUNER).write(kept[TUNER])
            else:
                (self.experiment / TUNER).remove()

    def _refusal(self, reason: str) -> CannotResume:
        return CannotResume(
            f"{self.experiment} holds an unfinished search, and this run was not asked to resume it. That "
            f"search cannot be moved aside: {reason}. Nothing was started. Give the new search another "
            f"name, or resume that one: {_either_way(self.experiment, self.name)}."
        )

    def _move_aside(self, trial_folders: set[str], new_tuner: bytes | None) -> None:
        experiment = self.experiment
        suffixes = (f"-unfinished-{number}" for number in itertools.count(1))
        suffix = next(s for s in suffixes if not (experiment.parent / (experiment.name + s)).exists())
        aside = experiment.parent / (experiment.name + suffix)
        self._put_earlier_tuner_back()
        try:
            experiment.move_to(aside)
        except StorageUnavailable as error:  # a mount point, or a parent that is not writable
            raise self._refusal(f"the rename failed ({error.__cause__})") from None
        logger.warning(
            "%s held an unfinished search, and this run was not asked to resume it. It has been moved to "
            "%s. To resume it there, %s.",
            experiment,
            aside,
            _either_way(aside, self.name.rstrip("/") + suffix),
        )
        (aside / LEASE).move_to(experiment / LEASE)
        (experiment / STORAGE_MARKER).write(b"")
        if new_tuner is not None:
            (experiment / TUNER).write(new_tuner)
        # Searches that finished here before the unfinished one have handed out the paths of their trials.
        for entry in aside.entries():
            name = entry.base_name
            if not entry.is_file and name not in trial_folders and (aside / name / RESULTS).exists():
                (aside / name).move_to(experiment / name)


def _has_grown_since_finishing(events: list[JournalEvent]) -> bool:
    has_grown = False
    for event in reversed(events):
        if isinstance(event, Closed) and event.reason == "finished":
            return has_grown
        has_grown = has_grown or isinstance(event, Admitted | Extended | Revived)
    return False


def how_to_resume(experiment: StoragePath, name: str, by_tuner: bool) -> str:
    if by_tuner:
        return f"call tune.Tuner.restore({str(experiment)!r}, trainable).fit()"
    return f"pass name={name!r}, resume='AUTO' to the same tune.run"


def _either_way(experiment: StoragePath, name: str) -> str:
    """A `tuner.pkl` may be left from an even earlier search, so it does not prove which way applies."""
    by_run = how_to_resume(experiment, name, by_tuner=False)
    if not (experiment / TUNER).exists():
        return by_run
    return f"{how_to_resume(experiment, name, by_tuner=True)}, or, if tune.run started it, {by_run}"
