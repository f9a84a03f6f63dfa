"""Find the experiments under an address, which may be a trial, an experiment or all of `ray_results`."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

from pyarrow import ArrowException

from tune_resume.audit.read.checkpoints import is_checkpoint_dir
from tune_resume.audit.read.driver_files import has_driver_files
from tune_resume.audit.read.files import ACCESS_ERRORS, CommandError, Listing, describe_error, list_folder
from tune_resume.audit.read.trial import is_trial_dir
from tune_resume.experiment.ray_files import PROGRESS, RESULTS, SNAPSHOT_PREFIX
from tune_resume.storage.layout import JOURNAL, PACKAGE_DIR
from tune_resume.storage.path import StoragePath

MAX_DEPTH = 4

T = TypeVar("T")
R = TypeVar("R")


@dataclass
class ExperimentDir:
    """An experiment's folder, listed but not yet read."""

    folder: StoragePath
    listing: Listing
    trial_dirs: list[tuple[StoragePath, Listing]] = field(default_factory=list)


@dataclass
class Discovery:
    root: StoragePath  # the folder that the user gave
    experiment_dirs: list[ExperimentDir] = field(default_factory=list)
    bad_links: list[StoragePath] = field(default_factory=list)
    unreadable: list[tuple[StoragePath, OSError]] = field(default_factory=list)

    @property
    def skipped(self) -> list[StoragePath]:
        return self.bad_links + [folder for folder, _ in self.unreadable]

    def relative_path(self, path: StoragePath) -> str:
        return path.path.removeprefix(self.root.path).lstrip("/") or "."


def map_reads(root: StoragePath, read: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Like `map`, but in several threads if `root` is remote, where most of the time is spent waiting."""
    if root.backend.parallel_reads == 1:
        yield from map(read, items)
    else:
        with ThreadPoolExecutor(root.backend.parallel_reads) as pool:
            yield from pool.map(read, items)


def open_folder(address: str) -> tuple[StoragePath, Listing]:
    try:
        root = StoragePath.at(address)
        return root, list_folder(root, root)
    except (OSError, ArrowException, ValueError) as error:
        raise CommandError(
            f"{address} cannot be read as a folder: {describe_error(error)}. Check the address."
        ) from None


def discover(address: str) -> Discovery:
    """Raises `CommandError` if there is no experiment at the address."""
    root, listing = open_folder(address)
    if is_checkpoint_dir(root.name) and not is_trial_dir(listing):
        raise CommandError(
            f"{address} is a checkpoint. Use `python -m tune_resume inspect`, or give its trial's folder."
        )
    discovery = Discovery(root)
    # A folder with a result.json is surely a trial, so do not search deep inside it. One that only has
    # a stray params.json may still have experiments below it.
    levels_left = 0 if RESULTS in listing.files else MAX_DEPTH
    _search(discovery, root, listing, levels_left)
    if discovery.experiment_dirs:
        return discovery
    if is_trial_dir(listing):
        discovery.experiment_dirs.append(ExperimentDir(root, listing, trial_dirs=[(root, listing)]))
        return discovery
    if discovery.skipped:
        raise CommandError(
            f"{address} holds no readable experiment. {discovery.skipped[0]} was skipped: it is unreadable, "
            "or a link that leads outside. If it is an experiment, give its path directly."
        )
    raise CommandError(
        f"{address} holds no Ray Tune experiment: no {SNAPSHOT_PREFIX}-*.json, and no folder with "
        f"{RESULTS}, {PROGRESS} or checkpoints, to {MAX_DEPTH} levels down. Give the folder of an "
        "experiment, such as ~/ray_results/NAME."
    )


def _search(discovery: Discovery, folder: StoragePath, listing: Listing, levels_left: int) -> None:
    def list_child(name: str) -> tuple[StoragePath, Listing | OSError]:
        child = folder / name
        try:
            return child, list_folder(child, discovery.root)
        except OSError as error:
            return child, error

    candidate = ExperimentDir(folder, listing)
    other_dirs = []
    discovery.bad_links += [folder / name for name in listing.bad_links]
    for child, contents in map_reads(discovery.root, list_child, filter(_may_hold_trials, listing.folders)):
        if isinstance(contents, OSError):
            discovery.unreadable.append((child, contents))
        elif is_trial_dir(contents) and not has_driver_files(contents):
            candidate.trial_dirs.append((child, contents))
            discovery.bad_links += [child / name for name in contents.bad_links]
        else:
            other_dirs.append((child, contents))
    if candidate.trial_dirs or has_driver_files(listing) or _has_journal(folder, listing):
        discovery.experiment_dirs.append(candidate)
    if levels_left > 0:
        for child, contents in other_dirs:
            _search(discovery, child, contents, levels_left - 1)


def _may_hold_trials(name: str) -> bool:
    is_hidden = name.startswith(".") or name == "__MACOSX"
    return not (is_hidden or name == PACKAGE_DIR or is_checkpoint_dir(name))


def _has_journal(folder: StoragePath, listing: Listing) -> bool:
    if PACKAGE_DIR not in listing.folders or is_trial_dir(listing):
        return False
    try:
        return (folder / JOURNAL).exists()
    except ACCESS_ERRORS:
        return True  # so that it is reported as unreadable
