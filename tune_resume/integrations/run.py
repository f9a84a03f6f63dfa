"""What the callbacks share: the seed, the choice of a checkpoint, the commit, and the report to Tune."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from tune_resume.checkpoint.history import predates_package
from tune_resume.checkpoint.manifest import ASKED, AUTOMATIC, Manifest
from tune_resume.checkpoint.verify import Verified, open_verified
from tune_resume.distributed.checkpointer import DistributedCheckpointer
from tune_resume.distributed.ddp_buckets import fix_bucket_layout
from tune_resume.distributed.group import Group
from tune_resume.distributed.lease import GroupLease
from tune_resume.errors import CannotResume
from tune_resume.experiment.script_lease import ScriptLease
from tune_resume.integrations.source import FrameworkSource, not_from_callback
from tune_resume.log import logger
from tune_resume.loop import current_tune_trial
from tune_resume.state.rng import end_step, seed_everything
from tune_resume.state.tracker import LiveState
from tune_resume.storage.configs import changed_keys
from tune_resume.storage.path import StoragePath
from tune_resume.trial.checkpointer import TrialCheckpointer
from tune_resume.trial.loop import FolderLease, trial_info
from tune_resume.trial.progress import Progress
from tune_resume.trial.seeds import choose_seed

NO_FOLDER = 'Outside Tune, ResumeCallback needs a folder for its checkpoints, as in ResumeCallback("runs/a").'


class FrameworkRun:
    """Resumes in two steps, since a framework wants its checkpoint's path before it has built everything.

    The constructor picks the checkpoint, and the framework loads its own files from `saved_folder`.
    Then `restore` brings back what the framework leaves out.

    The constructor runs before a launcher has connected its ranks, so each picks alone and changes nothing.
    From `start` on, every method but `end` is collective.

    `name` is stored in each manifest, and tells this callback's checkpoints from any others.
    """

    def __init__(
        self, name: str, folder: str | os.PathLike[str] | None, seed: int | None, source_file: str
    ) -> None:
        tune_trial = current_tune_trial()
        if folder is None and tune_trial is None:
            raise ValueError(NO_FOLDER)
        self.trial_id = tune_trial.trial_id if tune_trial else None  # None outside Tune
        self.is_restored = False
        self.rank = 0
        self._group: Group | None = None  # None in one process
        self._tune_trial = tune_trial
        self._rays_checkpoint = tune_trial.checkpoint if tune_trial else None
        self._trial = replace(trial_info(tune_trial, folder, None, source_file), class_name=name)
        self._source = FrameworkSource()
        self._checkpointer = TrialCheckpointer(self._source, self._trial)
        self._iteration = 0
        self._downloads = ExitStack()  # a remote checkpoint's local copy lasts as long as this object
        self._lease = ExitStack()
        self._saved: Verified | None = None

        outcome = self._checkpointer.preview_resume(self._rays_checkpoint, self._open)
        if self._saved:
            self._source.saved_folder = self._saved.folder
            self._source.seed = self._saved.manifest.seed
        elif outcome.checkpoint:
            raise not_from_callback(outcome.checkpoint)
        else:
            self._source.seed = choose_seed(self._trial.config, seed, self._trial.folder, self.trial_id)
        seed_everything(self.seed)

    def __getstate__(self) -> dict[str, Any]:
        """For a launcher that spawns its ranks. The process that waits for them keeps the download."""
        return {**vars(self), "_downloads": ExitStack()}

    @property
    def seed(self) -> int:
        return self._source.seed

    @property
    def saved_folder(self) -> Path | None:
        """The newest intact checkpoint, on the local disk. It must only be read."""
        return self._source.saved_folder

    def start(self, world_size: int) -> None:
        """Call it once the framework has its process group, and before it loads `saved_folder`."""
        trials_world_size = getattr(self._tune_trial, "world_size", 1)
        if self._tune_trial and trials_world_size != world_size:
            raise CannotResume(
                f"The trainer has a world size of {world_size}, and its Tune trial one of "
                f"{trials_world_size}. Inside Tune, start the ranks with Ray Train and "
                "tune_resume.integrations.ray_train.fit, and give Lightning Ray Train's strategy."
            )
        saved = self._saved.manifest if self._saved else None
        if world_size > 1:
            group = self._group = Group.of_all_ranks()
            self.rank = group.rank
            self._checkpointer = DistributedCheckpointer(self._source, self._trial, group)
            if len(set(group.all_gather("comparing checkpoints", saved and saved.id))) > 1:
                raise CannotResume(
                    f"The ranks picked different checkpoints in {self._trial.folder}. Make sure that no "
                    "other script is saving there, and start all ranks again."
                )
            if len(set(seeds := group.all_gather("comparing seeds", self.seed))) > 1:
                raise CannotResume(
                    f"The ranks gave ResumeCallback different seeds, {seeds}, so they would not agree on the "
                    "order of the data. Give every rank the same seed."
                )
        if saved and saved.world_size != world_size:
            raise CannotResume(
                f"{self.saved_folder} was saved with a world size of {saved.world_size}, and the trainer has "
                f"one of {world_size}, so its place in the data would be another. Start as many processes as "
                "before, or begin a new run from the checkpoint's weights."
            )

    def together(self, what: str) -> AbstractContextManager[None]:
        """No rank leaves the block before all have finished it, and an error on one is raised on all."""
        return self._group.sharing_errors(what) if self._group else nullcontext()

    def fix_order_of_sums(self, model: Any) -> None:
        """For a model under DDP that is not among the objects of `restore`, which does this for those."""
        if self._group:
            fix_bucket_layout(LiveState().walk({"model": model}), self._group)

    def restore(
        self, objects: dict[str, Any], not_saved: Iterable[str], allow_missing: Iterable[str] = ()
    ) -> None:
        """Name the objects to save. If the run resumes, restore them and the global random generators."""
        source, checkpointer = self._source, self._checkpointer
        if self._tune_trial is None and self._trial.folder:
            lease: FolderLease = GroupLease(self._group) if self._group else ScriptLease()
            lease.refuse_if_held(self._trial.folder)
            self._lease.enter_context(lease.hold(self._trial.folder))
        source.objects, source.allow_missing = objects, allow_missing
        source.state = LiveState(not_saved)
        with self.together("checking the state"):
            source.state.note_setup(source.roots())
            source.state.check(source.roots())
        progress = checkpointer.resume(self._rays_checkpoint) or Progress()
        self._iteration = progress.iteration
        self.is_restored = True
        if self._tune_trial is None:
            checkpointer.expect_to_be_the_only_writer()
        picked = self._saved.manifest if self._saved else None
        if checkpointer.resumed_from != picked:
            raise CannotResume(
                f"The newest intact checkpoint in {self._trial.folder} is no longer the one that the trainer "
                "was given: that one is damaged, or another script has saved since. Run it again."
            )
        if picked is None:
            return
        self._warn_if_config_changed(picked)
        if self._tune_trial and (unreported := checkpointer.unreported_result):
            result = checkpointer.add_result_keys(unreported.result, redelivered=True)
            self._tune_trial.report(result, unreported.checkpoint)

    def commit(self, write_files: Callable[[Path], None], metrics: Mapping[str, Any] | None) -> None:
        """Save a checkpoint, in whose folder `write_files` writes. With `metrics`, it ends an iteration."""
        end_step()
        self._source.write_files = write_files
        result = None
        if metrics is not None:
            self._iteration += 1
            result = self._checkpointer.add_result_keys({**metrics, "training_iteration": self._iteration})
        progress = Progress(self._iteration, result=result)
        if self._tune_trial and result:
            checkpoint = self._checkpointer.save_next(
                progress, ASKED, self._tune_trial.highest_checkpoint_number
            )
            self._tune_trial.report(result, checkpoint)
        else:
            self._checkpointer.save_next(progress, AUTOMATIC)

    def end(self) -> None:
        """Let another script train in the folder."""
        self._lease.close()

    def _open(self, checkpoint: StoragePath) -> Manifest | None:
        if checkpoint.parent != self._trial.folder and predates_package(checkpoint):
            return None
        # `restore` can rebuild a damaged array that training never changed.
        opening = open_verified(checkpoint, can_do_without=lambda name, entry: entry.from_setup)
        self._saved = self._downloads.enter_context(opening)
        if self._saved.manifest.class_name != self._trial.class_name:
            raise not_from_callback(checkpoint)
        return self._saved.manifest

    def _warn_if_config_changed(self, manifest: Manifest) -> None:
        if changed := changed_keys(manifest.config, self._trial.config):
            logger.warning(
                "Trial %s: the config has changed (%s), but the trainer takes the optimizer's settings, such "
                "as the learning rate, from the checkpoint. Set them again in a callback of your own.",
                self._trial.trial_id,
                ", ".join(changed),
            )
