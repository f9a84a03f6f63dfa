"""Read one experiment, and match its trials' folders with Ray's snapshots and the journal."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from tune_resume.audit.read.checkpoints import CheckpointInfo, OwningTrial, is_checkpoint_dir, read_checkpoint
from tune_resume.audit.read.discover import Discovery, ExperimentDir, map_reads
from tune_resume.audit.read.driver_files import DriverFiles, read_driver_files, state_file_damage
from tune_resume.audit.read.files import (
    ACCESS_ERRORS,
    Listing,
    Malformed,
    line_batches,
    list_folder,
    list_tree,
    parse_json,
)
from tune_resume.audit.read.journal import ReplayedJournal, replay_journal
from tune_resume.audit.read.liveness import find_stock_driver
from tune_resume.audit.read.logs import to_float
from tune_resume.audit.read.snapshots import SnapshotTrial
from tune_resume.audit.read.trial import UNFINISHED, Trial, read_trial_files
from tune_resume.errors import UnsupportedVersion
from tune_resume.experiment.driver_files import kept
from tune_resume.experiment.lease import live_driver
from tune_resume.experiment.ray_files import SNAPSHOT_PREFIX
from tune_resume.storage.layout import (
    DRIVER_FILES,
    JOURNAL,
    LEASE,
    PACKAGE_DIR,
    SCHEDULER_STATE,
    SEARCHER_STATE,
)
from tune_resume.storage.path import StoragePath, stays_inside

PBT_LOG = "pbt_global.txt"


@dataclass(frozen=True)
class Options:
    metric: str | None = None
    mode: str | None = None
    quick: bool = False  # compare the sizes of checkpoint files, but not their hashes
    # Wraps the slow loop over checkpoints. It gets the items and their count, and yields the items.
    progress_bar: Callable[[Iterable[Any], int], Iterable[Any]] = lambda items, total: items


@dataclass
class Experiment:
    folder: StoragePath
    relative_path: str  # from the audited folder
    listing: Listing
    package_files: Listing = field(default_factory=Listing)  # everything under `tune_resume/`
    driver_files: DriverFiles = field(default_factory=DriverFiles)
    good_copies: dict[str, bytes] = field(default_factory=dict)  # of the driver's files, kept for `repair`
    journal: ReplayedJournal = field(default_factory=ReplayedJournal)
    trials: list[Trial] = field(default_factory=list)
    metric: str | None = None
    mode: str | None = None
    running_driver: str | None = None  # describes the process that is running it now
    state_file_damage: dict[str, str] = field(default_factory=dict)  # name -> what is wrong
    pbt_exploits: set[tuple[str, float]] = field(default_factory=set)  # (trial's tag, iteration before)
    unreadable: dict[str, Exception] = field(default_factory=dict)

    @property
    def is_single_trial(self) -> bool:
        """Whether the user gave a trial's folder instead of an experiment's."""
        return any(trial.listing is self.listing for trial in self.trials)

    def borrowed_checkpoints(self, borrowers: Iterable[Trial]) -> list[tuple[Trial, CheckpointInfo]]:
        """Other trials' checkpoints that Ray lists as these trials' own, each with its real owner."""
        wanted: set[tuple[str, int]] = set()
        for borrower in borrowers:
            if borrower.in_snapshot:
                wanted.update(borrower.in_snapshot.borrowed_checkpoints)
        borrowed = []
        for owner in self.trials:
            for checkpoint in owner.checkpoints:
                if owner.in_snapshot and (owner.in_snapshot.folder_name, checkpoint.number) in wanted:
                    borrowed.append((owner, checkpoint))
        return borrowed


def read_experiment(directory: ExperimentDir, discovery: Discovery, options: Options) -> Experiment:
    folder, listing, root = directory.folder, directory.listing, discovery.root
    experiment = Experiment(folder, discovery.relative_path(folder), listing)
    if PACKAGE_DIR in listing.folders:
        _read_package_files(experiment, root)
    experiment.driver_files = read_driver_files(folder, listing, experiment.good_copies)
    experiment.unreadable.update(experiment.driver_files.unreadable)
    if PBT_LOG in listing.files:
        _read_pbt_exploits(experiment)
    _choose_metric(experiment, options)

    def read_trial(trial_dir: tuple[StoragePath, Listing]) -> Trial:
        trial_folder, trial_listing = trial_dir
        trial = Trial(trial_folder, discovery.relative_path(trial_folder), trial_listing)
        read_trial_files(trial, experiment.metric)
        return trial

    experiment.trials = list(map_reads(root, read_trial, directory.trial_dirs))
    _match_trials_with_records(experiment, discovery)
    _read_checkpoints(experiment.trials, root, options)
    if not experiment.running_driver:
        experiment.running_driver = _running_stock_driver(experiment)
    return experiment


@contextmanager
def _noting_if_unreadable(experiment: Experiment, name: str) -> Iterator[None]:
    try:
        yield
    except (*ACCESS_ERRORS, UnsupportedVersion) as error:
        experiment.unreadable[name] = error


def _read_package_files(experiment: Experiment, root: StoragePath) -> None:
    folder = experiment.folder
    with _noting_if_unreadable(experiment, PACKAGE_DIR):
        experiment.package_files = list_tree(folder / PACKAGE_DIR, root)
    if experiment.package_files.bad_links:  # the readers below would follow them
        return
    with _noting_if_unreadable(experiment, LEASE):
        experiment.running_driver = live_driver(folder)
    with _noting_if_unreadable(experiment, JOURNAL):
        experiment.journal = replay_journal(folder)
    with _noting_if_unreadable(experiment, DRIVER_FILES):
        experiment.good_copies = _read_good_copies(folder)
    for name in (SEARCHER_STATE, SCHEDULER_STATE):
        size = experiment.package_files.files.get(name.removeprefix(f"{PACKAGE_DIR}/"))
        if size is not None:
            with _noting_if_unreadable(experiment, name):
                if damage := state_file_damage(folder / name, size):
                    experiment.state_file_damage[name] = damage


def _read_good_copies(folder: StoragePath) -> dict[str, bytes]:
    try:
        copies = kept(folder)
    except (KeyError, AttributeError):  # their index has a valid checksum, but is not a table of hashes
        return {}
    return {name: data for name, data in copies.items() if "/" not in name}


def _read_pbt_exploits(experiment: Experiment) -> None:
    """Read stock PBT's log. If it is damaged, an exploit is still recognised by the change of config."""
    with _noting_if_unreadable(experiment, PBT_LOG), suppress(Malformed):
        for lines in line_batches(experiment.folder / PBT_LOG):
            for line in filter(str.strip, lines):
                match parse_json(line):
                    case [str(tag), _source_tag, iteration, *_]:
                        experiment.pbt_exploits.add((tag, to_float(iteration)))


def _choose_metric(experiment: Experiment, options: Options) -> None:
    """The user's choice comes first, then the journal's, then the newest snapshot's."""
    recorded_metric = experiment.journal.metric
    for snapshot in reversed(experiment.driver_files.snapshots.values()):
        recorded_metric = recorded_metric or snapshot.metric
    experiment.metric = options.metric or recorded_metric or None
    if options.mode:
        experiment.mode = options.mode
    elif experiment.metric == recorded_metric:
        experiment.mode = experiment.journal.mode


def _match_trials_with_records(experiment: Experiment, discovery: Discovery) -> None:
    """Match by the folder's name, or by the trial's id if the folder was renamed."""
    in_snapshots: dict[str, SnapshotTrial] = {}
    for snapshot in experiment.driver_files.snapshots.values():
        in_snapshots.update(snapshot.trials)
    in_journal = experiment.journal.search.trials
    folder_names = {trial_id: trial.folder_name for trial_id, trial in in_snapshots.items()}
    folder_names.update({trial_id: record.folder for trial_id, record in in_journal.items()})
    ids_by_folder = {_normalize(name): trial_id for trial_id, name in folder_names.items()}
    for trial in experiment.trials:
        trial.trial_id = ids_by_folder.get(_normalize(trial.folder.name)) or trial.id_from_own_folder()

    ids_with_folder = {trial.trial_id for trial in experiment.trials}
    skipped_paths = {folder.path for folder in discovery.skipped}
    for trial_id, name in folder_names.items():
        if trial_id not in ids_with_folder:
            folder = experiment.folder / name if stays_inside(name) else experiment.folder
            trial = Trial(folder, discovery.relative_path(folder), trial_id=trial_id)
            trial.was_skipped = folder.path in skipped_paths
            experiment.trials.append(trial)

    for trial in experiment.trials:
        trial.in_snapshot = in_snapshots.get(trial.trial_id or "")
        trial.in_journal = in_journal.get(trial.trial_id or "")
        trial.status = trial.infer_status()


def _normalize(folder_name: str) -> str:
    """macOS stores accents apart from their letters, so a copied folder's name may be spelled differently."""
    return unicodedata.normalize("NFC", folder_name)


def _read_checkpoints(trials: list[Trial], root: StoragePath, options: Options) -> None:
    def read(job: tuple[Trial, Listing, str]) -> tuple[Trial, CheckpointInfo | None]:
        trial, listing, name = job
        result = trial.log.last_result
        is_from_old_ray = "timesteps_since_restore" in result and "experiment_id" in result
        owner = OwningTrial(trial.trial_id, trial.identity, listing, needs_tune_metadata=is_from_old_ray)
        checkpoint = read_checkpoint(trial.folder / name, root, owner, options.quick)
        with suppress(OSError):
            if checkpoint.problem and name not in list_folder(trial.folder, root).folders:
                return trial, None  # a running trial deleted it while it was being read
        return trial, checkpoint

    jobs = []
    for trial in trials:
        if trial.listing:
            jobs += [
                (trial, trial.listing, name) for name in trial.listing.folders if is_checkpoint_dir(name)
            ]
    for trial, checkpoint in options.progress_bar(map_reads(root, read, jobs), len(jobs)):
        if checkpoint:
            trial.checkpoints.append(checkpoint)
    for trial in trials:
        trial.checkpoints.sort(key=lambda checkpoint: -1 if checkpoint.number is None else checkpoint.number)


def _running_stock_driver(experiment: Experiment) -> str | None:
    may_be_running = (*UNFINISHED, "UNKNOWN")
    folder_names = {
        trial.folder.name
        for trial in experiment.trials
        if trial.status in may_be_running and not trial.in_journal
    }
    if not folder_names:
        return None
    newest_snapshot = max(experiment.driver_files.of_kind(SNAPSHOT_PREFIX), default=None)
    return find_stock_driver(folder_names, newest_snapshot)
