"""`ResumableTrainable`: Ray's class API, with the checkpoint contract and automatic state."""

import copy
import inspect
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ray import tune

from tune_resume.checkpoint.manifest import Manifest
from tune_resume.errors import SaveFailed
from tune_resume.state.rng import end_step, seed_everything
from tune_resume.state.tracker import LiveState
from tune_resume.storage.path import StoragePath
from tune_resume.storage.records import to_json
from tune_resume.trial import user_files
from tune_resume.trial.checkpointer import Progress, TrialCheckpointer
from tune_resume.trial.seeds import choose_seed
from tune_resume.tune.private import worker
from tune_resume.tune.private.checkpoints import is_training_result, path_of, training_result
from tune_resume.tune.worker.child_actors import ChildActors

_RENAMED = {"_setup": "setup", "_train": "step", "_save": "save_checkpoint", "_restore": "load_checkpoint"}


class ResumableTrainable(tune.Trainable):
    """Write `setup` and `step`. Everything on `self` is saved and restored, or refused by name."""

    not_saved: Iterable[str] = ()
    """Attributes to leave out, such as `"env"` or `"agent.cache"`. `setup` must rebuild them."""
    allow_missing: Iterable[str] = ()
    """Attributes that a checkpoint may lack. They keep what `setup` gave them."""
    seed: Any = None
    """The seed for `setup`, unless `config["seed"]` gives one. By default, the trial's number."""
    save_every_s: float | None = 300.0
    """The most training time that a crash may cost. None turns the timer off."""
    actor_timeout_s: float = 60.0
    """How long an actor held on `self` may take to answer a save or a restore."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Helpers named like Ray 0.8's hooks are fine beside the method that replaced them.
        stale = [old for old, new in _RENAMED.items() if hasattr(self, old) and not _overrides(self, new)]
        if stale:
            raise TypeError(
                f"{type(self).__name__} defines Ray 0.8's {', '.join(stale)}, which Ray no longer calls. "
                f"Rename {', '.join(f'{old} to {_RENAMED[old]}' for old in stale)}."
            )
        users = set(vars(self))

        def set_up(_: dict[str, Any]) -> None:
            del self.setup
            self._resumable = _Trial(self, not_state=set(vars(self)) - users)
            self._resumable.begin()

        # Ray calls `setup` from its constructor, and `tune.with_parameters` overrides it in a subclass.
        self.setup = set_up
        super().__init__(*args, **kwargs)

    def initialize_from(self, path: str | os.PathLike[str], only: Iterable[str] | None = None) -> None:
        """Call at the end of `setup` to start from an earlier run. Does nothing when this trial resumes."""
        self._resumable.keeper.initialize_from(path_of(path), only)

    def save_checkpoint(self, checkpoint_dir: str) -> Any:
        """Optional. Write more files in the folder; return None, a dict or a path inside it."""

    def load_checkpoint(self, checkpoint: Any) -> None:
        """Optional. Gets what `save_checkpoint` returned, after the automatic state is back."""

    def train(self) -> dict[str, Any]:
        trial, keeper = self._resumable, self._resumable.keeper
        trial.resume_once()
        if keeper.undelivered:
            (missed, _), keeper.undelivered = keeper.undelivered, None
            return keeper.stamp(worker.reissue(self, missed), redelivered=True)
        # Before the step, not after: by now Ray has had its chance to ask for a save of its own.
        keeper.save_if_due(worker.progress_of(self), self.save_every_s)
        result = keeper.stamp(super().train())
        end_step()
        trial.check()
        return result

    def save(self, checkpoint_dir: str | os.PathLike[str] | None = None) -> Any:
        trial, keeper = self._resumable, self._resumable.keeper
        trial.resume_once()
        progress = worker.progress_of(self)
        if checkpoint_dir is None and keeper.folder:
            target = keeper.save_next(progress, "asked", worker.highest_number(self))
            worker.persist_artifacts(self)
        else:
            target = StoragePath.at(checkpoint_dir or tempfile.mkdtemp(prefix="checkpoint_"))
            if found := target.names():
                raise SaveFailed(
                    f"{target} already holds {', '.join(found[:3])}; a checkpoint needs a new or empty "
                    "folder, since it is never written over. Nothing was changed. Pass another folder."
                )
            keeper.save(target, progress)
        return training_result(target, dict(progress.result or {}))

    def restore(self, checkpoint_path: Any) -> None:
        trial = self._resumable
        if trial.keeper.folder and is_training_result(checkpoint_path):
            trial.resume(checkpoint_path)
        else:
            trial.recorded = worker.progress_in(checkpoint_path)
            worker.set_progress(self, trial.keeper.restore(path_of(checkpoint_path)))

    def reset(self, new_config: dict[str, Any], *args: Any, **kwargs: Any) -> bool:
        """A reused actor starts as a new one would, so nothing leaks from one trial to the next."""
        self.stop()
        self.__dict__.clear()
        type(self).__init__(self, new_config, *args, **kwargs)
        return True

    def stop(self) -> None:
        if trial := vars(self).get("_resumable"):  # absent after a reset that failed early
            try:
                trial.keeper.finish()
                super().stop()
            finally:
                trial.actors.kill_all(trial.roots())


def _overrides(trainable: ResumableTrainable, name: str) -> bool:
    # Ray wraps every method of an actor's class.
    own, base = (inspect.unwrap(getattr(cls, name)) for cls in (type(trainable), ResumableTrainable))
    return own is not base


class _Trial:
    """The trainable as its `TrialCheckpointer` sees it. Apart, so that these names stay free for the user."""

    def __init__(self, trainable: ResumableTrainable, not_state: set[str]) -> None:
        self._trainable = trainable
        self._not_state = not_state | worker.LATE_TRAINABLE_ATTRIBUTES | {"_resumable"}
        self._made_by_setup: set[str] = set()
        self._resumed = self._checked = False
        self.name = type(trainable).__name__
        self.source_file = inspect.getfile(inspect.unwrap(type(trainable).step))
        self.config = copy.deepcopy(trainable.config)
        self.allow_missing = trainable.allow_missing
        self.actors = ChildActors(trainable.actor_timeout_s)
        self.recorded = Progress()  # what Ray's records say of the checkpoint that it named
        folder, pool = worker.trial_places(trainable)
        self.keeper = TrialCheckpointer(self, folder, trainable.trial_id, pool)
        self.seed = self._own_seed = choose_seed(self.config, trainable.seed, folder, trainable.trial_id)

    def begin(self) -> None:
        likely = self.keeper.ladder(None).likely_seed() if self.keeper.folder else None
        self._set_up(self.seed if likely is None else likely)

    def resume_once(self) -> None:
        """Ray calls `restore` only if its records list a checkpoint, and they can be stale."""
        if self.keeper.folder and not self._resumed:
            self.resume(None)

    def resume(self, pointer: Any) -> None:
        self.recorded = worker.progress_in(pointer)
        progress = self.keeper.resume(path_of(pointer) if pointer else None)
        self._resumed = True
        if progress is not None:
            worker.set_progress(self._trainable, progress)
        elif self.keeper.skipped_start or self.seed != self._own_seed:
            self.set_up_again(self._own_seed)

    def check(self) -> None:
        now, then = to_json(self._trainable.config), self._config_at_setup
        if changed := [key for key in now.keys() | then.keys() if repr(now.get(key)) != repr(then.get(key))]:
            why = f"had {min(changed)!r} changed after setup, and Ray's config is not saved"
            self.state.refuse({"config": f"{why}. Keep that value in an attribute of its own"})
        if not self._checked:
            self.state.check(self.roots())
            self._checked = True

    def roots(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self._trainable).items() if name not in self._not_state}

    def put(self, roots: dict[str, Any]) -> None:
        for name in self.roots().keys() - roots.keys():
            del self._trainable.__dict__[name]
        self._trainable.__dict__.update(roots)

    def write_own(self, folder: Path) -> dict[str, str] | None:
        if not _overrides(self._trainable, "save_checkpoint"):
            return None
        return user_files.record(self._trainable.save_checkpoint(str(folder)), folder)

    def read_own(self, folder: Path, manifest: Manifest) -> None:
        if manifest.returned:
            self._trainable.load_checkpoint(user_files.replay(manifest.returned, folder))

    def read_unverified(self, checkpoint: StoragePath) -> Progress | None:
        if not _overrides(self._trainable, "load_checkpoint"):
            return None
        with tune.Checkpoint(checkpoint.path, checkpoint.fs).as_directory() as folder:
            self._trainable.load_checkpoint(user_files.replay(user_files.guess(Path(folder)), Path(folder)))
        return self.recorded

    def set_up_again(self, seed: int) -> None:
        self._trainable.cleanup()
        self.actors.kill_all(self.roots())
        self.put({name: value for name, value in self.roots().items() if name not in self._made_by_setup})
        self._set_up(seed)

    def _set_up(self, seed: int) -> None:
        trainable, before = self._trainable, set(self.roots())
        strict = not _overrides(trainable, "save_checkpoint")
        self.seed, self.state = seed, LiveState(trainable.not_saved, strict, self.actors, trainable)
        seed_everything(seed)
        trainable.setup(copy.deepcopy(self.config))
        self._config_at_setup = to_json(trainable.config)
        self._made_by_setup = self.roots().keys() - before
        # `setup` may have set these on the instance.
        self.allow_missing = trainable.allow_missing
        if trainable.not_saved is not type(trainable).not_saved:
            self.state = LiveState(trainable.not_saved, strict, self.actors, trainable)
        self._not_state |= {"not_saved", "allow_missing", "save_every_s", "actor_timeout_s"}
        self.state.note_setup(self.roots())
