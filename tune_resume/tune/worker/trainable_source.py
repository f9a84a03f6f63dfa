"""A `ResumableTrainable`'s attributes and hooks as a `StateSource`, and its `setup` under the right seed."""

import copy
import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ray import tune

from tune_resume.errors import CheckpointDamaged
from tune_resume.state.rng import seed_everything
from tune_resume.state.save.last_setup import free_last_weights
from tune_resume.state.tracker import LiveState
from tune_resume.storage.configs import ConfigSnapshot
from tune_resume.storage.path import StoragePath
from tune_resume.trial import user_files
from tune_resume.trial.checkpointer import TrialCheckpointer
from tune_resume.trial.loader import StartingPoint
from tune_resume.trial.progress import Progress
from tune_resume.trial.seeds import choose_seed
from tune_resume.trial.source import TrialInfo
from tune_resume.tune.private import worker
from tune_resume.tune.private.checkpoints import path_of
from tune_resume.tune.worker.child_actors import ChildActors

SETTINGS = {"not_saved", "allow_missing", "save_every_s", "actor_timeout_s"}  # not state, even on an instance


class TrainableSource:
    """A separate object, so that its attributes cannot clash with those of the user's subclass."""

    def __init__(self, trainable: Any, not_state: set[str], overrides: Callable[[str], bool]) -> None:
        """`not_state` names attributes that are not the user's. `overrides` tells if they wrote a method."""
        self._trainable = trainable
        self._not_state = not_state
        self._overrides = overrides
        self._made_by_setup: set[str] = set()
        self._has_resumed = False
        self._has_checked_state = False
        self._recorded_progress = Progress()  # what Ray's records say of the checkpoint that it named
        folder, pool = worker.trial_folder_and_pool(trainable)
        self._trial = TrialInfo(
            trial_id=trainable.trial_id,
            folder=folder,
            pool=pool,
            config=copy.deepcopy(trainable.config),
            class_name=type(trainable).__name__,
            source_file=inspect.getfile(inspect.unwrap(type(trainable).step)),
        )
        self.allow_missing = trainable.allow_missing
        self._actors = ChildActors(lambda: trainable.actor_timeout_s)  # `setup` may change it
        self.checkpointer = TrialCheckpointer(self, self._trial)
        self._seed_at_step_0 = choose_seed(self._trial.config, trainable.seed, folder, trainable.trial_id)
        self.seed = self._seed_at_step_0

    # Called by the trainable

    def set_up(self) -> None:
        """Run the user's `setup`, with the seed of the checkpoint that the trial will probably load."""
        likely_seed = self.checkpointer.likely_seed(None)
        self._run_setup(self.seed if likely_seed is None else likely_seed)

    def ensure_resumed(self) -> None:
        """Ray calls `restore` only if its records list a checkpoint, and those records can be stale."""
        if self.checkpointer.folder and not self._has_resumed:
            self.resume(None)

    def resume(self, rays_record: Any) -> None:
        """Load the newest intact checkpoint. `rays_record` is what Ray passed to `restore`, or None."""
        self._recorded_progress = worker.recorded_progress(rays_record)
        progress = self.checkpointer.resume(path_of(rays_record) if rays_record else None)
        self._has_resumed = True
        if progress is not None:
            worker.set_progress(self._trainable, progress)
        elif self.checkpointer.deferred_initialize or self.seed != self._seed_at_step_0:
            # `setup` expected a checkpoint, and none was intact.
            self.set_up_again(self._seed_at_step_0)

    def restore(self, checkpoint: Any) -> None:
        """Load exactly this checkpoint, or raise."""
        self._recorded_progress = worker.recorded_progress(checkpoint)
        progress = self.checkpointer.restore(path_of(checkpoint))
        worker.set_progress(self._trainable, progress)

    def initialize_from(self, checkpoint: StoragePath, only: Iterable[str] | None) -> None:
        all_names = [name for name in self.roots() if name not in SETTINGS]
        self.checkpointer.initialize_from(StartingPoint.of(checkpoint, only, all_names))

    def check_after_step(self) -> None:
        """Refuse what a checkpoint would lose now, since the first save may be far off."""
        if changed := self._config_after_setup.changed_keys(self._trainable.config):
            why = f"had {min(changed)!r} changed after setup, and Ray's config is not saved"
            self.state.refuse({"config": f"{why}. Keep that value in an attribute of its own"})
        if not self._has_checked_state:
            self.state.check(self.roots())
            self._has_checked_state = True

    def forget_state(self) -> None:
        """Let go of what `setup` built. This object is in a cycle with its checkpointer, and lives on."""
        self.state = LiveState()

    def kill_child_actors(self) -> None:
        self._actors.kill_all(self.roots())

    # Called by the checkpointer: see `StateSource`

    def roots(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self._trainable).items() if name not in self._not_state}

    def set_roots(self, roots: dict[str, Any]) -> None:
        attributes = vars(self._trainable)
        for name in self.roots().keys() - roots.keys():
            del attributes[name]
        attributes.update(roots)

    def save_user_files(self, folder: Path) -> dict[str, str] | None:
        if not self._overrides("save_checkpoint"):
            return None
        returned = self._trainable.save_checkpoint(str(folder))
        return user_files.record_returned(returned, folder)

    def load_user_files(self, folder: Path, returned: dict[str, str]) -> None:
        self._trainable.load_checkpoint(user_files.rebuild_returned(returned, folder))

    def load_unverified(self, checkpoint: StoragePath) -> Progress:
        if not self._overrides("load_checkpoint"):
            raise CheckpointDamaged(
                f"{checkpoint} has no manifest, and {self._trial.class_name} has no load_checkpoint that "
                "could read it. If it is from before tune_resume, keep the old load_checkpoint in the class."
            )
        with tune.Checkpoint(checkpoint.path, checkpoint.fs).as_directory() as local_path:
            folder = Path(local_path)
            self.load_user_files(folder, user_files.infer_returned(folder))
        return self._recorded_progress

    def set_up_again(self, seed: int) -> None:
        self._trainable.cleanup()
        self.kill_child_actors()
        kept = {name: value for name, value in self.roots().items() if name not in self._made_by_setup}
        self.set_roots(kept)
        self.forget_state()
        free_last_weights()
        self._run_setup(seed)

    def _run_setup(self, seed: int) -> None:
        trainable = self._trainable
        names_before = set(self.roots())
        self.seed = seed
        self.state = self._new_live_state()  # before `setup`, which may call `initialize_from`
        seed_everything(seed)
        trainable.setup(copy.deepcopy(self._trial.config))
        self._config_after_setup = ConfigSnapshot(trainable.config)
        self._made_by_setup = self.roots().keys() - names_before

        # `setup` may have changed the settings on the instance.
        self.allow_missing = trainable.allow_missing
        if trainable.not_saved is not type(trainable).not_saved:
            self.state = self._new_live_state()
        self._not_state |= SETTINGS
        self.state.note_setup(self.roots())

    def _new_live_state(self) -> LiveState:
        # The user's own `save_checkpoint` may cover what cannot be saved, so with one that is only a warning.
        strict = not self._overrides("save_checkpoint")
        return LiveState(self._trainable.not_saved, strict, self._actors, self._trainable)
