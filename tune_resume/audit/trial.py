"""The facts of one trial: its folder's, and what the snapshot and the journal add."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from tune_resume.audit.failures import ERROR_FILE, Failure, read_failures
from tune_resume.audit.files import MAX_LINE, NO_ACCESS, Listing, Malformed, parse_json, read_document
from tune_resume.audit.logs import CSV_LOG, JSON_LOG, Log, read_log
from tune_resume.audit.saves import USABLE, Save
from tune_resume.audit.snapshots import Entry
from tune_resume.checkpoint.history import Identity, checkpoint_number, read_identity
from tune_resume.errors import UnsupportedVersion
from tune_resume.search.state import TrialRecord
from tune_resume.storage.layout import IDENTITY
from tune_resume.storage.path import StoragePath

PARAMS = "params.json"
UNFINISHED = ("PENDING", "RUNNING", "PAUSED")
_MARKERS = {JSON_LOG, CSV_LOG, PARAMS, ERROR_FILE, IDENTITY}
_ID_IN_NAME = re.compile(r"_([0-9a-f]{5}_\d{5}|[0-9a-f]{8})(?:_|$)")


def is_trial(present: Listing) -> bool:
    return not _MARKERS.isdisjoint(present.files) or any(
        checkpoint_number(name) is not None for name in present.folders
    )


@dataclass(slots=True, eq=False)
class Trial:
    place: StoragePath
    path: str  # relative to the audited folder
    present: Listing | None = None  # None if only the snapshot or the journal knows of it
    skipped: bool = False  # its folder is there, but is unreadable or a link
    trial_id: str | None = None
    status: str = "UNKNOWN"
    log: Log = field(default_factory=Log)
    unused_log: Log | None = None  # a `result.json` with no results, passed over for `progress.csv`
    config: dict[str, Any] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)
    identity: Identity | None = None
    saves: list[Save] = field(default_factory=list)  # checkpoints oldest first, after the remains
    unreadable: dict[str, Exception] = field(default_factory=dict)
    entry: Entry | None = None
    record: TrialRecord | None = None

    @property
    def label(self) -> str:
        # Outside Tune, every trial has the same id.
        return self.place.name if self.trial_id in (None, "default") else str(self.trial_id)

    @property
    def reached(self) -> int:
        """Its last iteration, which the snapshot still knows if the log was cut."""
        return max(self.log.last_iteration or 0, (self.entry and self.entry.iteration) or 0)

    @property
    def checkpoints(self) -> list[Save]:
        return [save for save in self.saves if save.number is not None]

    @property
    def newest_usable(self) -> Save | None:
        return next((save for save in reversed(self.checkpoints) if save.state in USABLE), None)

    @property
    def newest_on_record(self) -> int | None:
        """The number of the last checkpoint that the log, the journal or the snapshot names."""
        names = [self.log.last.get("checkpoint_dir_name"), *(self.record.saved if self.record else ())]
        numbers = [checkpoint_number(name) for name in names if isinstance(name, str)]
        numbers.append(self.entry.checkpoint if self.entry else None)
        return max((number for number in numbers if number is not None), default=None)

    @property
    def went_on_after_failing(self) -> bool:
        return bool(self.failures) and "" < self.failures[-1].date < str(self.log.last.get("date", ""))

    def logged_id(self) -> str | None:
        """A spreadsheet turns an id like 12e45678 into a number, so a CSV file has the last word only."""
        in_name = match[1] if (match := _ID_IN_NAME.search(self.place.name)) else None
        in_log = str(self.log.last.get("trial_id") or "") or None
        if self.identity:
            return self.identity.trial_id
        return (in_log or in_name) if self.log.name == JSON_LOG else (in_name or in_log)

    def settle_status(self) -> None:
        """The journal is never stale; the snapshot often is; the folder knows only how a trial ended."""
        outcome = self.record.outcome if self.record else None
        if outcome:
            self.status = "ERROR" if outcome == "failed" else "TERMINATED"
        elif self.entry and self.entry.status not in UNFINISHED:
            self.status = self.entry.status
        elif self.log.last.get("done") is True and not self.record:
            self.status = "TERMINATED"
        elif self.entry or self.record:
            self.status = self.entry.status if self.entry else "PENDING"
        elif self.failures and not self.went_on_after_failing:
            self.status = "ERROR"


def read_trial(trial: Trial, metric: str | None) -> None:
    """Everything but the checkpoints, which take long enough to deserve a progress bar."""
    files = trial.present.files if trial.present else {}
    for name in (JSON_LOG, CSV_LOG, PARAMS, ERROR_FILE, IDENTITY):
        try:
            if name in files:
                _read(trial, name, files[name], metric)
        except (*NO_ACCESS, UnsupportedVersion) as error:
            trial.unreadable[name] = error


def _read(trial: Trial, name: str, size: int, metric: str | None) -> None:
    if name == JSON_LOG:
        trial.log = read_log(trial.place / name, metric)
        if isinstance(config := trial.log.last.get("config"), dict):
            trial.config = config
    elif name == CSV_LOG and not trial.log.last:
        table = read_log(trial.place / name, metric)
        has_json = JSON_LOG in (trial.present.files if trial.present else ())
        if table.last or not (has_json and trial.log.damage):
            trial.unused_log = trial.log if has_json and table.last else None
            trial.log = table
    elif name == PARAMS and not trial.config and size <= MAX_LINE:
        with suppress(Malformed):  # it is only shown, and nothing resumes from it
            config = parse_json(read_document(trial.place / name, size))
            trial.config = config if isinstance(config, dict) else {}
    elif name == ERROR_FILE:
        trial.failures = read_failures(trial.place / name, size)
    elif name == IDENTITY and size <= MAX_LINE:
        trial.identity = read_identity(trial.place)
