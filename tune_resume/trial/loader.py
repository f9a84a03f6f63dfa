"""Loads one checkpoint into the user's objects. Its files are verified before any object is changed."""

from collections.abc import Iterable

from tune_resume.checkpoint.manifest import FileEntry, Manifest, read_manifest
from tune_resume.checkpoint.verify import open_verified
from tune_resume.log import logger
from tune_resume.storage.path import StoragePath
from tune_resume.trial import provenance
from tune_resume.trial.source import StateSource, TrialInfo


def load_all(checkpoint: StoragePath, source: StateSource, trial: TrialInfo) -> Manifest:
    """Restore the objects, then the user's own files, then the random number generators."""
    saved_seed = read_manifest(checkpoint).seed
    if saved_seed != source.seed:
        # What `setup` builds can depend on the seed. Verify first: a damaged checkpoint must change nothing.
        with open_verified(checkpoint, can_do_without=_is_from_setup):
            source.set_up_again(saved_seed)

    with open_verified(checkpoint, can_do_without=source.state.can_do_without) as verified:
        manifest = verified.manifest
        roots = source.roots()

        def after_objects_are_restored() -> None:
            source.set_roots(roots)
            if manifest.returned:
                source.load_user_files(verified.folder, manifest.returned)

        notes = source.state.restore(
            roots,
            verified,
            config=trial.config,
            allow_missing=source.allow_missing,
            then=after_objects_are_restored,
            context=provenance.changes_since(manifest, trial),
        )
    for note in notes:
        logger.warning("Trial %s: %s", trial.trial_id, note)
    return manifest


def load_named(
    checkpoint: StoragePath, source: StateSource, trial: TrialInfo, only: Iterable[str] | None
) -> Manifest:
    """Fill the objects that `only` names, or all of them, and nothing else. For `initialize_from`."""
    roots = source.roots()
    if only is None:
        names = tuple(roots)
    elif isinstance(only, str):
        names = (only,)
    else:
        names = tuple(only)
    source.state.note_setup(roots)
    with open_verified(checkpoint) as verified:
        context = provenance.changes_since(verified.manifest, trial)
        source.state.restore(roots, verified, config=trial.config, only=names, context=context)
    source.set_roots(roots)
    return verified.manifest


def _is_from_setup(name: str, entry: FileEntry) -> bool:
    return entry.from_setup
