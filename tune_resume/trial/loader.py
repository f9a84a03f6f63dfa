"""Loads one checkpoint into the user's objects. Its files are verified before any object is changed."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tune_resume.checkpoint.history import newest_if_trial_folder
from tune_resume.checkpoint.manifest import FileEntry, Manifest, read_manifest
from tune_resume.checkpoint.verify import Verified, open_verified
from tune_resume.errors import CannotResume, CheckpointDamaged
from tune_resume.log import logger
from tune_resume.state.paths import as_names
from tune_resume.storage.configs import changed_keys
from tune_resume.storage.path import StoragePath
from tune_resume.trial import provenance
from tune_resume.trial.source import StateSource, TrialInfo
from tune_resume.trial.undone_config import load_user_files_and_compare


@dataclass(frozen=True)
class StartingPoint:
    """What `initialize_from` was asked to load."""

    checkpoint: StoragePath
    names: tuple[str, ...]
    user_chose_names: bool

    @classmethod
    def of(
        cls, checkpoint: StoragePath, only: Iterable[str] | None, default: Iterable[str]
    ) -> "StartingPoint":
        return cls(checkpoint, as_names(default if only is None else only), only is not None)


def load_all(checkpoint: StoragePath, source: StateSource, trial: TrialInfo) -> Manifest:
    manifest = read_manifest(checkpoint)
    if manifest.world_size > 1:
        raise CannotResume(
            f"{checkpoint} was saved by {manifest.world_size} ranks together. Resume it with "
            "DistributedLoop, on any number of ranks, or start a new run from it with initialize_from."
        )
    saved_seed = manifest.seed
    if saved_seed != source.seed:
        # What `setup` builds can depend on the seed. Verify first: a damaged checkpoint must change nothing.
        with open_verified(checkpoint, can_do_without=_is_from_setup), known_intact(checkpoint):
            source.set_up_again(saved_seed)

    with open_verified(checkpoint, source.state.can_do_without) as verified, known_intact(checkpoint):
        restore_all(verified, source, trial)
    return verified.manifest


def restore_all(verified: Verified, source: StateSource, trial: TrialInfo, **options: Any) -> None:
    """The objects, then the user's own files, then the generators. `options` go to `LiveState.restore`."""
    manifest = verified.manifest
    roots = source.roots()
    user_code_notes = []

    def after_objects_are_restored() -> None:
        source.set_roots(roots)
        if manifest.returned and changed_keys(manifest.config, trial.config):
            user_code_notes.extend(load_user_files_and_compare(source, verified))
        elif manifest.returned:
            source.load_user_files(verified.folder, manifest.returned)

    notes = source.state.restore(
        roots,
        verified,
        config=trial.config,
        allow_missing=source.allow_missing,
        then=after_objects_are_restored,
        context=provenance.changes_since(manifest, trial),
        **options,
    )
    for note in notes + user_code_notes:
        logger.warning("Trial %s: %s", trial.trial_id, note)


def load_named(start: StartingPoint, source: StateSource, trial: TrialInfo) -> Verified:
    """Fill the named objects, and nothing else. For `initialize_from`."""
    source.state.note_setup(source.roots())
    with open_verified(newest_if_trial_folder(start.checkpoint)) as verified:
        restore_named(verified, start, source, trial)
    return verified


def restore_named(
    verified: Verified, start: StartingPoint, source: StateSource, trial: TrialInfo, **options: Any
) -> None:
    roots = source.roots()
    notes = source.state.restore(
        roots,
        verified,
        config=trial.config,
        only=start.names,
        user_chose_only=start.user_chose_names,
        context=provenance.changes_since(verified.manifest, trial),
        **options,
    )
    source.set_roots(roots)
    for note in notes:
        logger.warning("Trial %s: %s", trial.trial_id, note)


@contextmanager
def known_intact(checkpoint: StoragePath) -> Iterator[None]:
    """Damage that the user's own code finds elsewhere must not cause a fallback from this checkpoint."""
    try:
        yield
    except CheckpointDamaged as error:
        raise CannotResume(
            f"{checkpoint} is intact, but something that loading it needs is not: {error}\n"
            "Fix what load_checkpoint or setup reads, then resume."
        ) from error


def _is_from_setup(name: str, entry: FileEntry) -> bool:
    return entry.from_setup
