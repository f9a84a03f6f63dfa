"""Rank 0 picks the checkpoint to resume from, and all ranks load it, or fall back, together."""

from contextlib import suppress
from dataclasses import replace

from tune_resume.checkpoint.fallback import Load, RestoreOutcome
from tune_resume.checkpoint.manifest import Manifest
from tune_resume.distributed.group import Group
from tune_resume.errors import CheckpointDamaged
from tune_resume.storage.path import StoragePath
from tune_resume.trial.checkpointer import Selector

_CHOOSING = "choosing a checkpoint"
_ANOTHER_TRIALS = ""  # in place of a name, for the checkpoint that Ray's records name


class GroupSelector:
    """Checkpoints go between ranks by name, since machines may mount the folder at different paths."""

    def __init__(
        self,
        selector: Selector,
        group: Group,
        folder: StoragePath,
        rays_checkpoint: StoragePath | None,
    ) -> None:
        self._selector, self._group = selector, group
        self._folder, self._rays_checkpoint = folder, rays_checkpoint
        self.unfinished = selector.unfinished  # only rank 0's is filled

    def likely_manifest(self) -> Manifest | None:
        return self._group.from_first_rank("reading the seeds", self._selector.likely_manifest)

    def load_newest_intact(self, load: Load) -> RestoreOutcome:
        with self._group.sharing_errors("resuming"):
            return self._lead(load) if self._group.rank == 0 else self._follow(load)

    def _lead(self, load: Load) -> RestoreOutcome:
        def load_on_all_ranks(checkpoint: StoragePath) -> Manifest | None:
            self._group.all_gather(_CHOOSING, (self._name_of(checkpoint), None))
            try:
                return self._load(load, checkpoint)
            except CheckpointDamaged as error:
                # A new error: if the selector gives up with it, the other ranks have yet to hear of that.
                raise CheckpointDamaged(str(error)) from None

        outcome = self._selector.load_newest_intact(load_on_all_ranks)
        name = self._name_of(outcome.checkpoint) if outcome.checkpoint else None
        self._group.all_gather(_CHOOSING, (name, replace(outcome, checkpoint=None)))
        return outcome

    def _follow(self, load: Load) -> RestoreOutcome:
        while True:
            name, outcome = self._group.all_gather(_CHOOSING)[0]
            if outcome:
                return replace(outcome, checkpoint=None if name is None else self._checkpoint(name))
            with suppress(CheckpointDamaged):
                self._load(load, self._checkpoint(name))

    def _load(self, load: Load, checkpoint: StoragePath) -> Manifest | None:
        with self._group.sharing_errors(f"loading {checkpoint.name}"):
            return load(checkpoint)

    def _name_of(self, checkpoint: StoragePath) -> str:
        return checkpoint.name if checkpoint.parent.path == self._folder.path else _ANOTHER_TRIALS

    def _checkpoint(self, name: str) -> StoragePath:
        if name != _ANOTHER_TRIALS:
            return self._folder / name
        assert self._rays_checkpoint
        return self._rays_checkpoint
