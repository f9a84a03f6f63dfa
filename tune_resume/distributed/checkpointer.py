"""A `TrialCheckpointer` for several ranks. Whatever depends on the folder or the clock, rank 0 decides."""

from tune_resume.checkpoint.history import ensure_identity, read_identity
from tune_resume.checkpoint.manifest import AUTOMATIC, Manifest
from tune_resume.checkpoint.verify import Verified
from tune_resume.distributed import loader
from tune_resume.distributed.ddp_buckets import fix_bucket_layout
from tune_resume.distributed.group import Group
from tune_resume.distributed.saver import DistributedSaver
from tune_resume.distributed.selector import GroupSelector
from tune_resume.errors import CannotResume
from tune_resume.storage.path import StoragePath
from tune_resume.trial.checkpointer import Selector, TrialCheckpointer
from tune_resume.trial.loader import StartingPoint
from tune_resume.trial.progress import Progress
from tune_resume.trial.source import StateSource, TrialInfo


class DistributedCheckpointer(TrialCheckpointer):
    """Every method that saves, loads or looks at the folder is collective."""

    saver: DistributedSaver

    def __init__(self, source: StateSource, trial: TrialInfo, group: Group) -> None:
        folder = trial.folder
        assert folder
        identity = group.from_first_rank(
            "opening the folder", lambda: ensure_identity(folder, trial.trial_id)
        )
        with group.sharing_errors("finding rank 0's folder"):
            if read_identity(folder) != identity:
                raise CannotResume(
                    f"Rank {group.rank} does not see rank 0's files in {folder}. Give every rank the same "
                    "folder, on storage that all machines share."
                )
            super().__init__(source, trial)
        self.saver = DistributedSaver(source, trial, group)
        self._group = group

    # Saving

    def save_if_due(self, progress: Progress, every_s: float | None) -> None:
        own = (self._is_due(every_s), self.saver.has_failed())
        is_due, has_failed = zip(*self._group.all_gather("checking the timer", own), strict=True)
        if any(has_failed):
            self.saver.wait()  # raises on every rank
        if is_due[0] and self.has_unsaved_steps(progress):
            self.save_next(progress, AUTOMATIC, background=True)

    def _prepare_next_target(self, rays_highest_number: int) -> StoragePath:
        assert self.folder
        prepare = super()._prepare_next_target
        return self.folder / self._group.from_first_rank(
            "numbering", lambda: prepare(rays_highest_number).name
        )

    def remove_leftovers(self) -> None:
        if self._group.rank == 0:
            super().remove_leftovers()

    # Restoring

    def likely_seed(self, rays_checkpoint: StoragePath | None) -> int | None:
        manifest = self._selector(rays_checkpoint).likely_manifest()
        return manifest.seed_of(self._group.rank) if manifest else None

    def resume(self, rays_checkpoint: StoragePath | None) -> Progress | None:
        with self._group.sharing_errors("resuming"):
            fix_bucket_layout(self._source.state.walk(self._source.roots()), self._group)
            return super().resume(rays_checkpoint)

    def _selector(self, rays_checkpoint: StoragePath | None) -> Selector:
        assert self.folder
        return GroupSelector(super()._selector(rays_checkpoint), self._group, self.folder, rays_checkpoint)

    def _has_checkpoints(self) -> bool:
        return self._group.from_first_rank("looking for checkpoints", super()._has_checkpoints)

    def _load_all(self, checkpoint: StoragePath) -> Manifest:
        return loader.load_all(checkpoint, self._source, self._trial, self._group)

    def _load_named(self, start: StartingPoint) -> Verified:
        with self._group.sharing_errors("initialize_from"):
            return loader.load_named(start, self._source, self._trial, self._group)
