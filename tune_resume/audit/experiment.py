"""The facts of one experiment, joined from its trials' folders, Ray's snapshots and the journal."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields
from typing import Any

from tune_resume.audit.discover import Discovery, Site, each
from tune_resume.audit.driver import DriverFiles, kind_of, memory_damage, read_driver_files
from tune_resume.audit.files import NO_ACCESS, Listing, Malformed, line_batches, listing, parse_json, tree
from tune_resume.audit.liveness import stock_driver
from tune_resume.audit.logs import number
from tune_resume.audit.saves import Owner, Save, is_save, read_save
from tune_resume.audit.snapshots import SNAPSHOT, Entry, folder_key, parse_snapshot
from tune_resume.audit.trial import UNFINISHED, Trial, read_trial
from tune_resume.errors import UnsupportedVersion
from tune_resume.experiment.driver_files import kept
from tune_resume.experiment.lease import live_driver
from tune_resume.search.hyperband.state import HyperBandState, Settings
from tune_resume.search.journal import JournalContents, read_journal
from tune_resume.search.journal_events import events_in
from tune_resume.search.state import SearchState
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

# Wraps the slow loop over checkpoints, given its length, as a progress bar does.
Progress = Callable[[Iterable[Any], int], Iterable[Any]]


@dataclass(frozen=True)
class Options:
    metric: str | None = None
    mode: str | None = None
    quick: bool = False
    progress: Progress = lambda items, total: items


@dataclass
class Experiment:
    place: StoragePath
    path: str  # relative to the audited folder
    present: Listing
    own: Listing = field(default_factory=Listing)  # all that is under `tune_resume/`
    driver: DriverFiles = field(default_factory=DriverFiles)
    kept: dict[str, bytes] = field(default_factory=dict)  # the last good set of Ray's driver files
    journal: JournalContents = field(default_factory=JournalContents)
    ledger: SearchState = field(default_factory=SearchState)
    trials: list[Trial] = field(default_factory=list)
    metric: str | None = None
    mode: str | None = None
    live: str | None = None  # a process that is working on it now
    bad_memories: dict[str, str] = field(default_factory=dict)
    exploits: set[tuple[str, float]] = field(default_factory=set)  # stock PBT's, as (tag, iteration left)
    unreadable: dict[str, Exception] = field(default_factory=dict)

    @property
    def is_lone_trial(self) -> bool:
        return any(trial.present is self.present for trial in self.trials)

    @property
    def search_ids(self) -> set[str]:
        """The trials of the search that a Safe scheduler last ran here."""
        ids = set(self.ledger.trials)
        for name, data in () if ids else self.kept.items():
            if kind_of(name) == SNAPSHOT:
                with suppress(Malformed):
                    ids.update(parse_snapshot(data).entries)
        return ids

    def borrowed(self, borrowers: Iterable[Trial]) -> list[tuple[Trial, Save]]:
        """Other trials' checkpoints that Ray gives as these trials' own."""
        wanted = {key for trial in borrowers if trial.entry for key in trial.entry.borrowed}
        return [
            (t, s) for t in self.trials if t.entry for s in t.saves if (t.entry.folder, s.number) in wanted
        ]

    @contextmanager
    def reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (*NO_ACCESS, UnsupportedVersion) as error:
            self.unreadable[name] = error


def read_experiment(site: Site, found: Discovery, options: Options) -> Experiment:
    experiment = Experiment(site.place, found.relative(site.place), site.present)
    if PACKAGE_DIR in site.present.folders:
        _read_own_files(experiment, found.root)
    experiment.driver = read_driver_files(site.place, site.present, experiment.kept)
    experiment.unreadable.update(experiment.driver.unreadable)
    if PBT_LOG in site.present.files:
        _read_exploits(experiment)
    _choose_metric(experiment, options)
    experiment.trials = [Trial(place, found.relative(place), present) for place, present in site.trials]
    list(each(found.root, lambda trial: read_trial(trial, experiment.metric), experiment.trials))
    _join(experiment, found)
    _read_saves(experiment.trials, found.root, options)
    experiment.live = experiment.live or _stock_driver(experiment)
    return experiment


def _read_own_files(experiment: Experiment, root: StoragePath) -> None:
    place = experiment.place
    with experiment.reading(PACKAGE_DIR):
        experiment.own = tree(place / PACKAGE_DIR, root)
    if experiment.own.links:  # the readers below would follow them
        return
    with experiment.reading(LEASE):
        experiment.live = live_driver(place)
    with experiment.reading(JOURNAL):
        experiment.journal = read_journal(place)
        _replay(experiment)
    with experiment.reading(DRIVER_FILES):
        experiment.kept = {name: data for name, data in kept(place).items() if "/" not in name}
    for name in (SEARCHER_STATE, SCHEDULER_STATE):
        size = experiment.own.files.get(name.removeprefix(f"{PACKAGE_DIR}/"))
        with experiment.reading(name):
            if size is not None and (damage := memory_damage(place / name, size)):
                experiment.bad_memories[name] = damage


def _replay(experiment: Experiment) -> None:
    facts = experiment.journal.records
    try:
        settings = facts[0]["settings"] if facts else {}
        experiment.metric, experiment.mode = settings.get("metric"), settings.get("mode")
        if settings.get("scheduler") in ("SafeBOHB", "SafeHyperBand"):
            experiment.ledger = HyperBandState(Settings(*(settings[f.name] for f in fields(Settings))))
        experiment.ledger.replay(events_in(facts))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        experiment.ledger = SearchState()
        experiment.journal = JournalContents(
            damage=f"{JOURNAL} holds facts that do not fit together ({error!r})"
        )


def _read_exploits(experiment: Experiment) -> None:
    with experiment.reading(PBT_LOG), suppress(Malformed):  # without them, a changed config is the only sign
        for lines in line_batches(experiment.place / PBT_LOG):
            for line in filter(str.strip, lines):
                match parse_json(line):
                    case [str(tag), _, iteration, *_]:
                        experiment.exploits.add((tag, number(iteration)))


def _choose_metric(experiment: Experiment, options: Options) -> None:
    known = [experiment.metric, *(s.metric for s in reversed(experiment.driver.snapshots.values()))]
    recorded = next(filter(None, known), None)
    experiment.metric = options.metric or recorded
    experiment.mode = options.mode or (experiment.mode if experiment.metric == recorded else None)


def _join(experiment: Experiment, found: Discovery) -> None:
    """Folders get renamed and ids get mangled, so either one finds a trial's records."""
    entries: dict[str, Entry] = {}
    for snapshot in experiment.driver.snapshots.values():
        entries.update(snapshot.entries)
    records = experiment.ledger.trials
    folders = {key: each.folder for source in (entries, records) for key, each in source.items()}
    by_folder = {folder_key(folder): trial_id for trial_id, folder in folders.items()}
    for trial in experiment.trials:
        trial.trial_id = by_folder.get(folder_key(trial.place.name)) or trial.logged_id()
    seen = {trial.trial_id for trial in experiment.trials}
    skipped = {place.path for place in found.skipped}
    for trial_id, folder in folders.items():
        if trial_id not in seen:
            place = experiment.place / folder if stays_inside(folder) else experiment.place
            trial = Trial(place, found.relative(place), trial_id=trial_id, skipped=place.path in skipped)
            experiment.trials.append(trial)
    for trial in experiment.trials:
        trial.entry, trial.record = entries.get(trial.trial_id or ""), records.get(trial.trial_id or "")
        trial.settle_status()


def _read_saves(trials: list[Trial], root: StoragePath, options: Options) -> None:
    def read(job: tuple[Trial, Listing, str]) -> tuple[Trial, Save | None]:
        trial, present, name = job
        is_old_ray = "timesteps_since_restore" in trial.log.last and "experiment_id" in trial.log.last
        owner = Owner(trial.trial_id, trial.identity, present, is_old_ray)
        save = read_save(trial.place / name, root, owner, options.quick)
        with suppress(OSError):  # a live trial may have pruned it meanwhile
            if save.found and name not in listing(trial.place, root).folders:
                return trial, None
        return trial, save

    jobs = [(t, t.present, name) for t in trials if t.present for name in t.present.folders if is_save(name)]
    for trial, save in options.progress(each(root, read, jobs), len(jobs)):
        if save:
            trial.saves.append(save)
    for trial in trials:
        trial.saves.sort(key=lambda save: -1 if save.number is None else save.number)


def _stock_driver(experiment: Experiment) -> str | None:
    may_run = (*UNFINISHED, "UNKNOWN")
    folders = {
        trial.place.name for trial in experiment.trials if trial.status in may_run and not trial.record
    }
    return stock_driver(folders, max(experiment.driver.of_kind(SNAPSHOT), default=None)) if folders else None
