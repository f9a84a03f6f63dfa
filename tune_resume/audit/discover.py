"""Find the experiments under an address, which may be a trial, an experiment or a whole `ray_results`."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from pyarrow import ArrowException

from tune_resume.audit.driver import kind_of
from tune_resume.audit.files import NO_ACCESS, Listing, Refused, explain, listing
from tune_resume.audit.logs import JSON_LOG
from tune_resume.audit.saves import is_save
from tune_resume.audit.trial import is_trial
from tune_resume.storage.layout import JOURNAL, PACKAGE_DIR
from tune_resume.storage.path import StoragePath

MAX_DEPTH = 4
REMOTE_THREADS = 16

T = TypeVar("T")
R = TypeVar("R")


@dataclass
class Site:
    """An experiment's folder, listed but not yet read."""

    place: StoragePath
    present: Listing
    trials: list[tuple[StoragePath, Listing]] = field(default_factory=list)


@dataclass
class Discovery:
    root: StoragePath
    sites: list[Site] = field(default_factory=list)
    links: list[StoragePath] = field(default_factory=list)
    unreadable: list[tuple[StoragePath, OSError]] = field(default_factory=list)

    @property
    def skipped(self) -> list[StoragePath]:
        return [*self.links, *(place for place, _ in self.unreadable)]

    def relative(self, place: StoragePath) -> str:
        return place.path[len(self.root.path) :].lstrip("/") or "."


def each(root: StoragePath, action: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map`, with several requests in flight if the folder is remote."""
    if root.is_local:
        yield from map(action, items)
    else:
        with ThreadPoolExecutor(REMOTE_THREADS) as pool:
            yield from pool.map(action, items)


def open_folder(address: str) -> tuple[StoragePath, Listing]:
    try:
        root = StoragePath.at(address)
        return root, listing(root, root)
    except (OSError, ArrowException, ValueError) as error:
        raise Refused(f"{address} cannot be read as a folder: {explain(error)}. Check the address.") from None


def discover(address: str) -> Discovery:
    root, present = open_folder(address)
    found = Discovery(root)
    if is_save(root.name) and not is_trial(present):
        raise Refused(f"{address} is a checkpoint. Use `tune-resume inspect`, or give its trial's folder.")
    # A stray params.json hides no experiment below it, but a trial's own subfolders are not searched.
    _search(found, root, present, depth=MAX_DEPTH if JSON_LOG in present.files else 0)
    if not found.sites and is_trial(present):
        found.sites.append(Site(root, present, [(root, present)]))
    if not found.sites and found.skipped:
        raise Refused(
            f"{address} holds no readable experiment. {found.skipped[0]} was passed over: it is unreadable, "
            "or a link that leads outside. If it is an experiment, give it by itself."
        )
    if not found.sites:
        raise Refused(
            f"{address} holds no Ray Tune experiment: no experiment_state-*.json, and no folder with "
            f"result.json, progress.csv or checkpoints, to {MAX_DEPTH} levels down. Give the folder of an "
            "experiment, such as ~/ray_results/NAME."
        )
    return found


def _search(found: Discovery, folder: StoragePath, present: Listing, depth: int) -> None:
    def look(name: str) -> tuple[StoragePath, Listing | OSError]:
        try:
            return folder / name, listing(folder / name, found.root)
        except OSError as error:
            return folder / name, error

    site, others = Site(folder, present), []
    found.links += [folder / name for name in present.links]
    names = [n for n in present.folders if n != PACKAGE_DIR and not is_save(n) and not _is_hidden(n)]
    for child, inside in each(found.root, look, names):
        if isinstance(inside, OSError):
            found.unreadable.append((child, inside))
        elif is_trial(inside) and not any(map(kind_of, inside.files)):
            site.trials.append((child, inside))
            found.links += [child / name for name in inside.links]
        else:
            others.append((child, inside))
    may_be_ours = PACKAGE_DIR in present.folders and not is_trial(present)
    if site.trials or any(map(kind_of, present.files)) or (may_be_ours and _has_journal(folder)):
        found.sites.append(site)
    for child, inside in others if depth < MAX_DEPTH else ():
        _search(found, child, inside, depth + 1)


def _has_journal(folder: StoragePath) -> bool:
    with suppress(*NO_ACCESS):
        return (folder / JOURNAL).exists()
    return True  # so that it is reported as unreadable


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"
