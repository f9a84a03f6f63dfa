"""Everything known about one trial: from its folder, Ray's snapshot and the journal."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from tune_resume.audit.read.checkpoints import USABLE, CheckpointInfo
from tune_resume.audit.read.failures import Failure, read_failures
from tune_resume.audit.read.field_types import check_field_types
from tune_resume.audit.read.files import ACCESS_ERRORS, MAX_LINE, Listing, Malformed, parse_json, read_file
from tune_resume.audit.read.logs import Log, read_log
from tune_resume.audit.read.snapshots import SnapshotTrial
from tune_resume.checkpoint.history import Identity, checkpoint_number, read_identity
from tune_resume.errors import UnsupportedVersion
from tune_resume.experiment.ray_files import ERRORS, PARAMS, PROGRESS, RESULTS
from tune_resume.search.state import TrialRecord
from tune_resume.storage.layout import IDENTITY
from tune_resume.storage.path import StoragePath

UNFINISHED = ("PENDING", "RUNNING", "PAUSED")
ID_OUTSIDE_TUNE = "default"  # every plain script has this trial id
_TRIAL_FILES = (RESULTS, PROGRESS, PARAMS, ERRORS, IDENTITY)  # in the order in which they are read
_ID_IN_FOLDER_NAME = re.compile(r"_([0-9a-f]{5}_\d{5}|[0-9a-f]{8})(?:_|$)")


def is_trial_dir(listing: Listing) -> bool:
    if any(name in listing.files for name in _TRIAL_FILES):
        return True
    return any(checkpoint_number(name) is not None for name in listing.folders)


@dataclass(slots=True, eq=False)
class Trial:
    folder: StoragePath
    relative_path: str  # from the audited folder
    listing: Listing | None = None  # None if only the snapshot or the journal knows of the trial
    was_skipped: bool = False  # its folder exists, but is unreadable or a link
    trial_id: str | None = None
    status: str = "UNKNOWN"
    log: Log = field(default_factory=Log)
    unused_json_log: Log | None = None  # a `result.json` with no results, if `progress.csv` had some
    config: dict[str, Any] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)
    identity: Identity | None = None  # only a trial that saves through this package has one
    checkpoints: list[CheckpointInfo] = field(default_factory=list)  # leftovers first, then oldest first
    unreadable: dict[str, Exception] = field(default_factory=dict)
    in_snapshot: SnapshotTrial | None = None
    in_journal: TrialRecord | None = None  # only under a Safe scheduler

    @property
    def label(self) -> str:
        return self.folder.name if self.trial_id in (None, ID_OUTSIDE_TUNE) else str(self.trial_id)

    @property
    def snapshot_iteration(self) -> int:
        if self.in_snapshot is None:
            return 0
        return self.in_snapshot.iteration or 0

    @property
    def iteration_reached(self) -> int:
        """Its last iteration, which the snapshot still knows if the log was truncated."""
        return max(self.log.last_iteration or 0, self.snapshot_iteration)

    @property
    def newest_usable_checkpoint(self) -> CheckpointInfo | None:
        for checkpoint in reversed(self.checkpoints):
            if checkpoint.condition in USABLE:
                return checkpoint
        return None

    @property
    def newest_recorded_checkpoint(self) -> int | None:
        """The highest checkpoint number that the log, the journal or the snapshot names."""
        names = [self.log.last_result.get("checkpoint_dir_name")]
        if self.in_journal:
            names.extend(self.in_journal.saved)
        numbers = [checkpoint_number(name) for name in names if isinstance(name, str)]
        if self.in_snapshot:
            numbers.append(self.in_snapshot.newest_checkpoint)
        return max((number for number in numbers if number is not None), default=None)

    @property
    def continued_after_failing(self) -> bool:
        if not self.failures or not self.failures[-1].date:
            return False
        return self.failures[-1].date < str(self.log.last_result.get("date", ""))

    def id_from_own_folder(self) -> str | None:
        if self.identity:
            return self.identity.trial_id
        match = _ID_IN_FOLDER_NAME.search(self.folder.name)
        id_in_name = match[1] if match else None
        logged = self.log.last_result.get("trial_id")
        id_in_log = str(logged) if logged else None
        if self.log.name == RESULTS:
            return id_in_log or id_in_name
        return id_in_name or id_in_log  # a spreadsheet turns an id like 12e45678 into a number

    def infer_status(self) -> str:
        """Trust the journal first. The snapshot is often stale, and the folder shows only how it ended."""
        if self.in_journal and self.in_journal.outcome:
            return "ERROR" if self.in_journal.outcome == "failed" else "TERMINATED"
        if self.in_snapshot and self.in_snapshot.status not in UNFINISHED:
            return self.in_snapshot.status
        if self.log.last_result.get("done") is True and not self.in_journal:
            return "TERMINATED"
        if self.in_journal and self.in_journal.status:
            return self.in_journal.status.value
        if self.in_snapshot:
            return self.in_snapshot.status
        if self.in_journal:
            return "PENDING"
        if self.failures and not self.continued_after_failing:
            return "ERROR"
        return "UNKNOWN"


def read_trial_files(trial: Trial, metric: str | None) -> None:
    """Fill in `trial` from everything in its folder but the checkpoints."""
    sizes = trial.listing.files if trial.listing else {}
    for name in _TRIAL_FILES:
        if name not in sizes:
            continue
        try:
            if name == RESULTS:
                _read_results(trial, metric)
            elif name == PROGRESS and not trial.log.last_result:
                _read_progress(trial, metric, has_json_log=RESULTS in sizes)
            elif name == PARAMS and not trial.config and sizes[name] <= MAX_LINE:
                _read_params(trial, sizes[name])
            elif name == ERRORS:
                trial.failures = read_failures(trial.folder / name, sizes[name])
            elif name == IDENTITY and sizes[name] <= MAX_LINE:
                trial.identity = read_valid_identity(trial.folder)
        except (*ACCESS_ERRORS, UnsupportedVersion) as error:
            trial.unreadable[name] = error


def read_valid_identity(trial_folder: StoragePath) -> Identity | None:
    """Like `read_identity`, but a file with a field of the wrong type also counts as lost."""
    identity = read_identity(trial_folder)
    try:
        if identity:
            check_field_types(identity)
    except Malformed:
        return None
    return identity


def _read_results(trial: Trial, metric: str | None) -> None:
    trial.log = read_log(trial.folder / RESULTS, metric)
    config = trial.log.last_result.get("config")
    if isinstance(config, dict):
        trial.config = config


def _read_progress(trial: Trial, metric: str | None, has_json_log: bool) -> None:
    """Fall back on `progress.csv`, since `result.json` has no results."""
    csv_log = read_log(trial.folder / PROGRESS, metric)
    if has_json_log:
        if csv_log.last_result:
            trial.unused_json_log = trial.log
        elif trial.log.damage:
            return  # neither has results, so report the damage to result.json
    trial.log = csv_log


def _read_params(trial: Trial, size: int) -> None:
    with suppress(Malformed):  # the config is only displayed, and nothing resumes from this file
        config = parse_json(read_file(trial.folder / PARAMS, size))
        if isinstance(config, dict):
            trial.config = config
