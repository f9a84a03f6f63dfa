"""Loads one checkpoint on every rank. No rank changes an object before all have verified theirs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from tune_resume.checkpoint.history import newest_if_trial_folder
from tune_resume.checkpoint.manifest import FileEntry, Manifest, read_manifest
from tune_resume.checkpoint.verify import Verified, open_verified
from tune_resume.distributed import resize
from tune_resume.distributed.group import Group
from tune_resume.state.format.document import DOCUMENT
from tune_resume.state.format.ranks import RankFiles, writer_of
from tune_resume.state.rng import get_rng_state
from tune_resume.storage.layout import PACKAGE_DIR
from tune_resume.storage.path import StoragePath
from tune_resume.trial import loader
from tune_resume.trial.source import StateSource, TrialInfo


def load_all(checkpoint: StoragePath, source: StateSource, trial: TrialInfo, group: Group) -> Manifest:
    manifest = read_manifest(checkpoint)
    is_resized = manifest.world_size != group.size
    with _open_on_all_ranks(checkpoint, source, group, source.state.can_do_without) as (verified, files):
        saved_seed = manifest.seed_of(group.rank)
        if saved_seed is not None and saved_seed != source.seed:
            source.set_up_again(saved_seed)
        if is_resized:
            resize.refuse_if_weights_differ(verified, files, group)
        own_generators = get_rng_state()
        loader.restore_all(
            verified,
            source,
            trial,
            files=files,
            setup_changed=is_resized,
            before_changes=partial(group.all_gather, "matching the objects"),
        )
        if is_resized:
            resize.finish(verified, files, source, group, own_generators)
    return manifest


def load_named(start: loader.StartingPoint, source: StateSource, trial: TrialInfo, group: Group) -> Verified:
    def newest_name() -> str:
        newest = newest_if_trial_folder(start.checkpoint)
        return "" if newest == start.checkpoint else newest.name

    checkpoint = start.checkpoint / group.from_first_rank("finding the checkpoint", newest_name)
    source.state.note_setup(source.roots())
    with _open_on_all_ranks(checkpoint, source, group, lambda name, entry: False) as (verified, files):
        if verified.manifest.world_size != group.size:
            resize.refuse_if_weights_differ(verified, files, group)
        agree = partial(group.all_gather, "matching the objects")
        loader.restore_named(verified, start, source, trial, files=files, before_changes=agree)
    return verified


@contextmanager
def _open_on_all_ranks(
    checkpoint: StoragePath,
    source: StateSource,
    group: Group,
    can_do_without: Callable[[str, FileEntry], bool],
) -> Iterator[tuple[Verified, RankFiles]]:
    """Each rank verifies, and from an object store downloads, only the files that it will read."""
    with open_verified(checkpoint, only=_is_document) as documents:
        is_resized = documents.manifest.world_size != group.size
        rank = group.rank if group.rank < documents.manifest.world_size else 0
        files = RankFiles(documents, rank)
    reads_all = is_resized or not files.has_shards_of(source.state.walk(source.roots()).nodes)
    borrowed = files.files_of_own_arrays()

    def is_read(name: str) -> bool:
        return reads_all or _is_document(name) or name in borrowed or writer_of(name) in (None, rank)

    with open_verified(checkpoint, can_do_without, only=is_read) as verified:
        group.all_gather("verifying the files")
        with loader.known_intact(checkpoint):
            files.read_arrays_from(verified)
            yield verified, files


def _is_document(name: str) -> bool:
    return name.startswith(f"{PACKAGE_DIR}/") and name.endswith(f"/{DOCUMENT}")
