"""One save on several ranks: each writes its own files, and rank 0 commits them all."""

from collections.abc import Iterable
from typing import NamedTuple

from tune_resume.checkpoint.manifest import FileEntry, Manifest
from tune_resume.checkpoint.writer import CheckpointWriter, Chunks
from tune_resume.distributed.copies import leave_copies_to_one_rank
from tune_resume.distributed.group import Group
from tune_resume.state.format.ranks import rank_folder
from tune_resume.state.save.capture import Capture
from tune_resume.storage.layout import PACKAGE_DIR
from tune_resume.storage.path import StoragePath
from tune_resume.trial.saver import CheckpointSaver, reporting_failure
from tune_resume.trial.source import StateSource, TrialInfo


class _Written(NamedTuple):
    """What one rank has saved."""

    folder_name: str  # of its writer's temporary folder
    files: dict[str, FileEntry]
    manifest: Manifest


class DistributedSaver(CheckpointSaver):
    def __init__(self, source: StateSource, trial: TrialInfo, group: Group) -> None:
        super().__init__(source, trial)
        self._group = self._writing_group = group

    def save(self, target: StoragePath, manifest: Manifest, background: bool) -> None:
        with self._group.sharing_errors("saving"):
            self.wait()
            if background and self._writing_group is self._group:
                self._writing_group = Group()  # the main thread goes on using the other
            super().save(target, manifest, background)

    def has_failed(self) -> bool:
        """Whether this rank has learned that the background save failed. The others soon will."""
        save = self._background_save
        return save is not None and save.done() and save.exception() is not None

    def _save_user_files(self, writer: CheckpointWriter, manifest: Manifest) -> None:
        # A framework's save may be collective, and may write in another rank's folder.
        self._group.all_gather("capturing the state")
        super()._save_user_files(writer, manifest)
        self._group.all_gather("saving the user's files")

    def _write(
        self, writer: CheckpointWriter, capture: Capture, target: StoragePath, manifest: Manifest
    ) -> None:
        group = self._writing_group
        # The writer is closed last, since rank 0 takes the files out of its folder.
        with writer, group.sharing_errors("committing"):
            with reporting_failure(target, manifest):
                writer.add_user_files()
                leave_copies_to_one_rank(capture, group)
                capture.write(_RankWriter(writer, group.rank))
                written = group.all_gather("writing", _Written(writer.folder.name, writer.files, manifest))
                if group.rank == 0:
                    _commit(writer, manifest, written)
            if group.rank == 0 and self.recent:
                self.recent.prune_after(target)


def _commit(writer: CheckpointWriter, manifest: Manifest, written: list[_Written]) -> None:
    for other in written[1:]:
        writer.add_files_of_another(other.folder_name, other.files)
    manifests = [each.manifest for each in written]
    manifest.rank_seeds = [each.seed for each in manifests]
    manifest.returned = next((each.returned for each in manifests if each.returned), None)
    manifest.pickled = _distinct(each.pickled for each in manifests)
    manifest.warnings = _distinct(each.warnings for each in manifests)
    writer.commit(manifest)


def _distinct(lists: Iterable[list[str]]) -> list[str]:
    return list(dict.fromkeys(item for items in lists for item in items))


class _RankWriter:
    """Puts the files of a capture in the rank's own folder of the checkpoint."""

    def __init__(self, writer: CheckpointWriter, rank: int) -> None:
        self._writer, self._rank = writer, rank

    def write(self, name: str, chunks: Chunks) -> None:
        self._writer.write(self._moved(name), chunks)

    def write_from_setup(self, name: str, chunks: Chunks, entry: FileEntry, is_input: bool) -> None:
        self._writer.write_from_setup(self._moved(name), chunks, entry, is_input)

    def _moved(self, name: str) -> str:
        return f"{PACKAGE_DIR}/{rank_folder(self._rank)}{name.removeprefix(f'{PACKAGE_DIR}/')}"
