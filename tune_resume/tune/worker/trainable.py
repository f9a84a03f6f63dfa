"""`ResumableTrainable`: Ray's class API, with state that is saved, verified and restored automatically."""

import functools
import inspect
import os
import tempfile
from collections.abc import Iterable
from typing import Any

from ray import tune

from tune_resume.checkpoint.manifest import ASKED
from tune_resume.errors import SaveFailed
from tune_resume.state.rng import end_step
from tune_resume.state.save.last_setup import free_last_weights
from tune_resume.storage.path import StoragePath
from tune_resume.trial.results import convert_jax_arrays
from tune_resume.tune.private import worker
from tune_resume.tune.private.checkpoints import is_training_result, path_of, training_result
from tune_resume.tune.worker.child_actors import DEFAULT_TIMEOUT_S
from tune_resume.tune.worker.trainable_source import TrainableSource

# The methods that a subclass wrote for Ray 0.8, and their names today.
_RENAMED = {"_setup": "setup", "_train": "step", "_save": "save_checkpoint", "_restore": "load_checkpoint"}


class ResumableTrainable(tune.Trainable):
    """A `tune.Trainable` that saves and restores itself. Write `setup` and `step`.

    Everything on `self` is saved, with the state of the random number generators. What cannot be saved
    is refused by name after the first step. In Tune, a trial resumes from its newest intact checkpoint.

    Args:
        config: The trial's config. Tune passes it, and any further arguments of `tune.Trainable`.

    Attributes:
        not_saved: Attributes to leave out, such as `"env"` or `"agent.cache"`. `setup` must rebuild them.
        allow_missing: Attributes that a checkpoint may lack. They keep what `setup` gave them.
        seed: The seed for `setup`, unless `config["seed"]` is an integer. By default, the trial's number
            in the search, or 0 outside Tune.
        save_every_s: How often to save between steps, in the background. None turns the timer off.
        actor_timeout_s: How long a Ray actor held on `self` may take to answer a save or a restore.

    Raises:
        TypeError: The class has Ray 0.8's `_setup`, `_train`, `_save` or `_restore` instead of today's.

    Example:
        >>> from tune_resume import ResumableTrainable
        >>> class Counter(ResumableTrainable):
        ...     save_every_s = 60
        ...
        ...     def setup(self, config):
        ...         self.total = 0
        ...
        ...     def step(self):
        ...         self.total += self.config["amount"]
        ...         return {"total": self.total}
        >>> Counter({"amount": 2}).train()["total"]
        2
    """

    not_saved: Iterable[str] = ()
    allow_missing: Iterable[str] = ()
    seed: Any = None
    save_every_s: float | None = 300.0
    actor_timeout_s: float = DEFAULT_TIMEOUT_S

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _refuse_methods_of_ray_0_8(self)
        set_by_subclass = set(vars(self))

        def set_up_resumably(config: dict[str, Any]) -> None:
            del self.setup  # from here on, `self.setup` is the user's method again
            present = set(vars(self))
            set_by_ray = present - set_by_subclass
            set_by_ray_after_setup = worker.constructor_attributes() - present
            not_state = set_by_ray | set_by_ray_after_setup | {"_resumable"}
            self._resumable = TrainableSource(self, not_state, functools.partial(_overrides, self))
            self._resumable.set_up()

        # Ray's constructor calls `self.setup`, and we must run code before and after the user's. An
        # attribute of the instance does that for any subclass, also the one `tune.with_parameters` makes.
        self.setup = set_up_resumably
        super().__init__(*args, **kwargs)

    def initialize_from(self, path: str | os.PathLike[str], only: Iterable[str] | None = None) -> None:
        """Start a new trial, at iteration 0, from an earlier run's attributes. Call it last in `setup`.

        It does nothing when this trial resumes from a checkpoint of its own. A plain value that the
        earlier run never changed, such as a learning rate, stays as this trial built it, unless `only`
        names it.

        Args:
            path: A checkpoint's folder, or a trial's for its newest checkpoint, as a local path, a URI or
                a `tune.Checkpoint`.
            only: The attributes to load. By default, all that `setup` has made so far.

        Raises:
            CheckpointDamaged: The checkpoint is missing or damaged.
            StateMismatch: The checkpoint does not fit those attributes.

        Example:
            >>> from tune_resume import ResumableTrainable
            >>> class FineTune(ResumableTrainable):
            ...     def setup(self, config):
            ...         self.weights = [0.0]
            ...         if "start" in config:
            ...             self.initialize_from(config["start"], only=["weights"])
            >>> earlier = FineTune()
            >>> earlier.weights[0] += 0.5
            >>> saved = earlier.save("pretrained")
            >>> FineTune({"start": "pretrained"}).weights
            [0.5]
        """
        self._resumable.initialize_from(path_of(path), only)

    def save_checkpoint(self, checkpoint_dir: str) -> Any:
        """Optional. Override it to add files of your own to each checkpoint. They are hashed too.

        In a class that overrides it, an attribute that cannot be saved is a warning instead of an error.

        Args:
            checkpoint_dir: The local folder to write in.

        Returns:
            None, a dict, or a path inside the folder. `load_checkpoint` gets it back.

        Raises:
            SaveFailed: From `save`, if this method raises or returns anything else.

        Example:
            >>> from pathlib import Path
            >>> from tune_resume import ResumableTrainable
            >>> class WithNotes(ResumableTrainable):
            ...     def save_checkpoint(self, checkpoint_dir):
            ...         Path(checkpoint_dir, "notes.txt").write_text("warm-up is done")
            >>> saved = WithNotes().save("with_notes")
            >>> Path("with_notes/notes.txt").read_text()
            'warm-up is done'
        """

    def load_checkpoint(self, checkpoint: Any) -> None:
        """Optional. Override it to read what `save_checkpoint` wrote. The attributes are restored first.

        Args:
            checkpoint: What `save_checkpoint` returned, with a path changed to where the checkpoint is
                now. If it returned None, the checkpoint's folder.

        Raises:
            Exception: Whatever your method raises is passed on by `restore`. A `CheckpointDamaged`, which
                is about some other checkpoint, becomes a `CannotResume`.

        Example:
            >>> from tune_resume import ResumableTrainable
            >>> class WithPhase(ResumableTrainable):
            ...     def save_checkpoint(self, checkpoint_dir):
            ...         return {"phase": "warm-up"}
            ...
            ...     def load_checkpoint(self, checkpoint):
            ...         print(checkpoint["phase"])
            >>> saved = WithPhase().save("with_phase")
            >>> WithPhase().restore("with_phase")
            warm-up
        """

    def train(self) -> dict[str, Any]:
        """Run one `step`. Tune calls this. Override `step`, not this method.

        Returns:
            The step's result, with Ray's keys and `experiment_id`, `redelivered`, `resume_note` and
            `restored_from`. Right after a resume it may instead be the checkpoint's last result, with
            `redelivered` set, if the driver may have missed it.

        Raises:
            UnsavableState: An attribute cannot be saved, or the step changed `self.config`.
            SaveFailed: A save by the timer failed.

        Example:
            >>> from tune_resume import ResumableTrainable
            >>> class Constant(ResumableTrainable):
            ...     def step(self):
            ...         return {"loss": 1.0}
            >>> Constant().train()["training_iteration"]
            1
        """
        source = self._resumable
        checkpointer = source.checkpointer
        source.ensure_resumed()
        if unreported := checkpointer.unreported_result:
            checkpointer.unreported_result = None
            result = worker.set_last_result(self, unreported.result)
            return checkpointer.add_result_keys(result, redelivered=True)
        # Before the step, not after: by now Ray has had its chance to ask for a save of its own.
        checkpointer.save_if_due(worker.progress_of(self), self.save_every_s)
        result = checkpointer.add_result_keys(super().train())
        checkpointer.announce_timer(result, self.save_every_s)
        convert_jax_arrays(result)
        end_step()
        source.check_after_step()
        return result

    def save(self, checkpoint_dir: str | os.PathLike[str] | None = None) -> Any:
        """Write a checkpoint. Tune calls this, and it also works with no cluster.

        Args:
            checkpoint_dir: A new or empty folder, as a local path or a URI. By default, the trial's next
                checkpoint folder, or a temporary folder outside Tune.

        Returns:
            Ray's record of the save. Its `checkpoint` attribute is a `tune.Checkpoint`.

        Raises:
            SaveFailed: The folder is not empty, or the checkpoint could not be written.
            UnsavableState: An attribute cannot be saved.

        Example:
            >>> from tune_resume import ResumableTrainable
            >>> class Model(ResumableTrainable):
            ...     def setup(self, config):
            ...         self.weights = [0.5]
            >>> saved = Model().save("first")
            >>> saved.checkpoint.get_metadata()["training_iteration"]
            0
        """
        checkpointer = self._resumable.checkpointer
        self._resumable.ensure_resumed()
        progress = worker.progress_of(self)
        if checkpoint_dir is None and checkpointer.folder:
            target = checkpointer.save_next(progress, ASKED, worker.highest_checkpoint_number(self))
            worker.persist_artifacts(self)
        else:
            target = StoragePath.at(checkpoint_dir or tempfile.mkdtemp(prefix="checkpoint_"))
            if existing := target.names():
                raise SaveFailed(
                    f"{target} already holds {', '.join(existing[:3])}; a checkpoint needs a new or empty "
                    "folder, since it is never written over. Nothing was changed. Pass another folder."
                )
            checkpointer.save(target, progress)
        return training_result(target, dict(progress.result or {}))

    def restore(self, checkpoint_path: Any) -> None:
        """Verify a checkpoint, then load it. It works with no cluster.

        When you call it, it loads that checkpoint or raises. When Tune calls it, it loads the trial's
        newest intact checkpoint, since Tune's records can be stale.

        Args:
            checkpoint_path: A local path, a URI, a `tune.Checkpoint`, or what `save` returned.

        Raises:
            CheckpointDamaged: The checkpoint is missing or damaged. Nothing was loaded.
            StateMismatch: It does not fit what `setup` builds now. Nothing was loaded.
            UnsupportedVersion: A newer release wrote it.

        Example:
            >>> from tune_resume import ResumableTrainable
            >>> class Model(ResumableTrainable):
            ...     def setup(self, config):
            ...         self.losses = []
            >>> first, second = Model(), Model()
            >>> first.losses.append(0.25)
            >>> second.restore(first.save("trained"))
            >>> second.losses
            [0.25]
        """
        source = self._resumable
        is_called_by_tune = source.checkpointer.folder and is_training_result(checkpoint_path)
        if is_called_by_tune:
            source.resume(checkpoint_path)
        else:
            source.restore(checkpoint_path)

    def reset(self, new_config: dict[str, Any], *args: Any, **kwargs: Any) -> bool:
        """Start a new trial in this object. Tune calls this under `reuse_actors=True`.

        It stops the trainable, drops every attribute and runs the constructor again, so that nothing
        leaks from one trial to the next. `reset_config` is not called.

        Args:
            new_config: The new trial's config. Further arguments go to the constructor.

        Returns:
            Always True.

        Raises:
            Exception: Whatever your `cleanup` or `setup` raises.

        Example:
            >>> from tune_resume import ResumableTrainable
            >>> class Model(ResumableTrainable):
            ...     def setup(self, config):
            ...         self.rate = config["rate"]
            >>> model = Model({"rate": 0.1})
            >>> model.reset({"rate": 0.2}), model.rate
            (True, 0.2)
        """
        self.stop()
        if "_resumable" in vars(self):
            self._resumable.forget_state()
        self.__dict__.clear()
        free_last_weights()
        type(self).__init__(self, new_config, *args, **kwargs)
        return True

    def stop(self) -> None:
        """Wait for a background save, run `cleanup`, and kill the Ray actors that this trial created.

        Raises:
            Exception: Whatever your `cleanup` raises. The actors are killed all the same.

        Example:
            >>> from tune_resume import ResumableTrainable
            >>> class Model(ResumableTrainable):
            ...     def cleanup(self):
            ...         print("closed")
            >>> Model().stop()
            closed
        """
        source = vars(self).get("_resumable")
        if source is None:  # a `reset` failed before it reached `setup`
            return
        try:
            source.checkpointer.saver.wait_without_raising()
            super().stop()
        finally:
            source.kill_child_actors()


def _overrides(trainable: ResumableTrainable, method: str) -> bool:
    # Unwrapped, because Ray wraps every method of an actor's class.
    own = inspect.unwrap(getattr(type(trainable), method))
    inherited = inspect.unwrap(getattr(ResumableTrainable, method))
    return own is not inherited


def _refuse_methods_of_ray_0_8(trainable: ResumableTrainable) -> None:
    # A helper named `_train` is fine in a class that also has `step`.
    outdated = [
        old for old, new in _RENAMED.items() if hasattr(trainable, old) and not _overrides(trainable, new)
    ]
    if outdated:
        renames = ", ".join(f"{old} to {_RENAMED[old]}" for old in outdated)
        raise TypeError(
            f"{type(trainable).__name__} defines Ray 0.8's {', '.join(outdated)}, which Ray no longer calls. "
            f"Rename {renames}."
        )
