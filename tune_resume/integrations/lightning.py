"""`ResumeCallback` for Lightning, whether it is imported as `lightning` or as `pytorch_lightning`.

Lightning's own checkpoint holds the weights, the optimizers, the schedulers, the callbacks and the counters.
This adds the random generators, the place in the data, the model's other attributes and the best model.
"""

import inspect
import os
import sys
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from tune_resume.data.seeding import derive_seed
from tune_resume.errors import CannotResume
from tune_resume.integrations.lightning_best import restore_best_models, save_best_models
from tune_resume.integrations.lightning_loaders import TrainingLoader, ValidationLoader
from tune_resume.integrations.lightning_metrics import EpochAverages
from tune_resume.integrations.loader import EpochLoader, different_split
from tune_resume.integrations.run import FrameworkRun
from tune_resume.log import logger
from tune_resume.state.paths import as_names

if "pytorch_lightning" in sys.modules or not find_spec("lightning"):
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback

CHECKPOINT_FILE = "last.ckpt"
# A LightningModule's attributes that belong to the running trainer.
_TRAINERS_ATTRIBUTES = ("_trainer", "_current_fx_name", "_metric_attributes")
_TUNER_CALLBACKS = {"LearningRateFinder", "BatchSizeFinder"}


class ResumeCallback(Callback):
    """Saves a `Trainer.fit` after each epoch and each validation, and resumes it exactly.

    Create it before your model and data, since it seeds Python, NumPy and torch. Inside Tune it reports the
    logged metrics after each validation, or after each epoch if there is no validation. Under DDP, every
    rank must see the same folder.

    Args:
        folder: Where the checkpoints go, as a local path or a URI. Inside Tune, the trial's folder is used.
        seed: The seed, as for `Loop`.
        not_saved: Parts of the model or the training loaders to leave out, such as `"model.cache"`.

    Raises:
        ValueError: There is no `folder`, and this is not a Tune trial.
        CannotResume: The folder's checkpoints are not this callback's. From `fit`: it was not given
            `checkpoint`, the data is split differently than before, the strategy shards the model, or the
            number of processes has changed.
        UnsavableState: From `fit`: an attribute of the model cannot be saved.

    Example:
        >>> resume = ResumeCallback("runs/a")
        >>> trainer = lightning.Trainer(max_epochs=10, callbacks=[resume])
        >>> trainer.fit(Model(), datamodule=Data(), ckpt_path=resume.checkpoint)
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        seed: int | None = None,
        not_saved: Iterable[str] = (),
    ) -> None:
        caller = inspect.stack(context=0)[1]
        self._run = FrameworkRun("lightning.ResumeCallback", folder, seed, caller.filename)
        self._not_saved = as_names(not_saved)
        self._trainer: Any = None  # set while it fits
        self._loaders: list[TrainingLoader] = []
        self._validation_loaders: list[EpochLoader] = []  # those that are being read
        self._cursors: dict[int, Any] = {}  # of the loaders, as of the last commit
        self._has_validated = False  # since the last commit
        self._has_unsaved_epoch = False
        self._is_committing = False
        self._is_mid_epoch = False  # whether this epoch has had a batch
        # For a resume
        self._saved: dict[str, Any] = {}
        self._was_given_checkpoint = False
        self._limits: tuple[int, int] | None = None  # max_epochs and max_steps
        self._paused_val_limit: float | None = None

    @property
    def checkpoint(self) -> str | None:
        """The file to pass to `fit` as `ckpt_path`. None on the first run."""
        folder = self._run.saved_folder
        return str(folder / CHECKPOINT_FILE) if folder else None

    # Starting

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        _check_strategy(trainer)
        if self._run.is_restored:
            raise CannotResume(
                "This ResumeCallback has served a fit() already. Make a new one for each call to fit()."
            )
        self._run.start(trainer.world_size)
        if folder := self._run.saved_folder:
            self._saved = torch.load(_progress_file(folder, self._run.rank), "cpu", weights_only=False)
            self._is_mid_epoch = self._saved["is_mid_epoch"]
        self._averages = EpochAverages(self._saved.get("averages", ()), self._run.trial_id is not None)
        # Early, because `trainer.estimated_stepping_batches` makes the loaders. A tuner trains first, though.
        class_names = {cls.__name__ for callback in trainer.callbacks for cls in type(callback).__mro__}
        if not class_names & _TUNER_CALLBACKS:
            self._attach(trainer)

    def _attach(self, trainer: Any) -> None:
        if self._trainer is None:
            self._trainer = trainer
            process = trainer.strategy.process_dataloader
            trainer.strategy.process_dataloader = lambda loader: self._wrap_loader(process(loader))

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        folder = self._run.saved_folder
        if folder and trainer.state.fn == "fit" and str(trainer.ckpt_path) == self.checkpoint:
            self._was_given_checkpoint = True
            states = checkpoint["callbacks"]
            with self._run.together("restoring the best model"):
                if trainer.is_global_zero:
                    restore_best_models(trainer, folder, states)
            # Rank 0 alone knows which files exist. A callback's other state may differ between ranks.
            keys = [callback.state_key for callback in trainer.checkpoint_callbacks]
            states.update(trainer.strategy.broadcast({key: states[key] for key in keys if key in states}))

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._saved and not self._was_given_checkpoint:
            raise CannotResume(
                f"fit() was given ckpt_path={trainer.ckpt_path!r}, so it would not resume from "
                f"{self.checkpoint}. Pass ckpt_path=resume.checkpoint, or use a new folder."
            )
        self._attach(trainer)
        # An epoch is saved when the next one starts, which must be before any other callback acts on that.
        trainer.callbacks = [self, *(callback for callback in trainer.callbacks if callback is not self)]
        if self._saved:
            self._raise_reached_limits()
            self._warn_of_inexact_resume()

    def _raise_reached_limits(self) -> None:
        """Until `on_train_start`. Lightning would skip that hook and `on_train_end` for a finished run."""
        trainer = self._trainer
        self._limits = trainer.max_epochs, trainer.max_steps
        if trainer.max_epochs == self._saved["epoch"]:
            trainer.fit_loop.max_epochs += 1
        if trainer.max_steps == self._saved["global_step"]:
            trainer.fit_loop.epoch_loop.max_steps += 1

    def _warn_of_inexact_resume(self) -> None:
        if self._saved["was_told_to_stop"] and not self._saved["stopped_early"]:
            logger.warning(
                "The run had ended because trainer.should_stop was set, and not by EarlyStopping. "
                "It continues with the next epoch."
            )
        if self._trainer.reload_dataloaders_every_n_epochs:
            logger.warning(
                "With reload_dataloaders_every_n_epochs, the training loaders are not saved. The resume is "
                "exact only if train_dataloader() returns the same data as before, and the dataset and "
                "sampler have no generator or other state of their own."
            )

    def _wrap_loader(self, loader: Any) -> EpochLoader:
        trainer, run = self._trainer, self._run
        if not trainer.training:
            return ValidationLoader(
                loader, derive_seed(run.seed, "validation"), trainer, self._validation_loaders
            )
        # With reload_dataloaders_every_n_epochs, new loaders replace those that have been read.
        self._loaders = [earlier for earlier in self._loaders if earlier.first_epoch == trainer.current_epoch]
        seed = derive_seed(run.seed, "training", len(self._loaders))
        wrapped = TrainingLoader(loader, seed, trainer, self._before_batch)
        self._loaders.append(wrapped)
        if len(self._loaders) > 1 and not all(each.has_length() for each in self._loaders):
            raise CannotResume(
                "There are several training loaders, and one has no length, so ResumeCallback cannot tell "
                "where the epoch ends. Give its dataset a __len__, or combine them in one dataset."
            )
        wrapped.is_closed = self._has_unsaved_epoch or bool(self._saved and not self._is_mid_epoch)
        if self._saved and self._is_mid_epoch:
            wrapped.batch_in_hand = self._saved["batch_in_hand"]
        return wrapped

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not self._loaders:
            raise CannotResume(
                "The training loader was made before ResumeCallback could wrap it. Do not read "
                "trainer.estimated_stepping_batches in a DataModule's setup(), or together with a tuner."
            )
        if self._limits is None:
            return
        fit_loop = trainer.fit_loop
        fit_loop.max_epochs, fit_loop.epoch_loop.max_steps = self._limits
        trainer.should_stop = trainer.should_stop or self._saved["stopped_early"]
        if self._is_mid_epoch:
            # Lightning would pass through the end of the validation again, and step a plateau scheduler
            # twice. So there is no validation until the next batch is fetched.
            self._paused_val_limit, trainer.limit_val_batches = trainer.limit_val_batches, 0
        else:
            # The checkpoint is between two epochs, so there is nothing for Lightning's restart to make up.
            for loop in (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
                loop.on_iteration_done()

    def _restore(self) -> None:
        """Runs as late as it can, so that `setup`, the sanity check and `on_train_start` undo nothing."""
        if self._run.is_restored:
            return
        trainer = self._trainer
        model = trainer.lightning_module
        objects = {"model": model, "cursors": self._cursors}
        if not trainer.reload_dataloaders_every_n_epochs:
            objects["loaders"] = [loader.inner_loader for loader in self._loaders]
            with self._run.together("comparing the split"):
                if self._saved and self._saved["splits"] != [each.split_checksum() for each in self._loaders]:
                    raise different_split(self.checkpoint)
        # Lightning has filled the model by now, so it may have parts that it lacked when the run began.
        self._run.restore(objects, [*self._not_saved, *_trainers_parts(model)], allow_missing=["model"])
        for number, cursor in self._cursors.items():
            self._loaders[number].set_cursor(cursor)
        if self._saved:
            trainer.callback_metrics.update(self._saved["metrics"])
            if self._is_mid_epoch:  # a callback may have set it when the epoch started
                trainer.accumulate_grad_batches = self._saved["accumulate_grad_batches"]

    # Training

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._restore()
        if self._has_unsaved_epoch:
            self._commit()
        for loader in self._loaders:
            loader.is_closed = False

    def _before_batch(self) -> None:
        """The only moment inside an epoch at which every hook has run, and the next batch has not begun."""
        trainer = self._trainer
        if self._paused_val_limit is not None:
            trainer.limit_val_batches, self._paused_val_limit = self._paused_val_limit, None
            trainer.fit_loop.on_iteration_done()  # or it would skip this epoch's plateau schedulers
            self._restore()
            self._averages.watch_epoch(trainer, was_resumed=True)
        elif self._has_validated and self._is_mid_epoch:
            self._averages.watch_epoch(trainer)
            self._commit()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, index: int) -> None:
        self._is_mid_epoch = True

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        while self._validation_loaders:
            self._validation_loaders.pop().end_epoch()
        if self._trainer and not trainer.sanity_checking:
            self._has_validated = True

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        # Not yet: EarlyStopping, ModelCheckpoint and plateau schedulers all act after this hook.
        self._is_mid_epoch = False
        for loader in self._loaders:
            loader.end_epoch()
        self._has_unsaved_epoch = True
        self._averages.end_epoch(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._restore()  # for a run that had finished
        if self._has_unsaved_epoch:
            self._commit()

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._detach()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._detach()

    def _detach(self) -> None:
        if self._trainer:
            del self._trainer.strategy.process_dataloader
            self._trainer = None
            self._run.end()

    # Saving

    def _commit(self) -> None:
        trainer = self._trainer
        if trainer.fast_dev_run:  # or the real run would resume from it
            return
        metrics = None
        if self._has_validated or not trainer.enable_validation:
            metrics = {name: value.tolist() for name, value in self._averages.exact_metrics(trainer).items()}
        self._has_validated = self._has_unsaved_epoch = False
        self._cursors.update(enumerate(loader.get_cursor() for loader in self._loaders))
        self._run.commit(self._write_files, metrics)

    def _write_files(self, folder: Path) -> None:
        trainer = self._trainer
        self._is_committing = True
        try:
            trainer.save_checkpoint(folder / CHECKPOINT_FILE, weights_only=False)
        except Exception:
            trainer.strategy.barrier()  # the one that the other ranks wait in, at the end of that call
            raise
        finally:
            self._is_committing = False
        if trainer.is_global_zero:
            save_best_models(trainer, folder)
        progress = {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "is_mid_epoch": self._is_mid_epoch,
            "batch_in_hand": self._loaders[0].batch_in_hand,
            "splits": [loader.split_checksum() for loader in self._loaders],
            "metrics": self._averages.exact_metrics(trainer),
            "averages": self._averages.names,
            "accumulate_grad_batches": trainer.accumulate_grad_batches,
            "was_told_to_stop": trainer.should_stop,
            "stopped_early": any(each.stopping_reason_message for each in trainer.early_stopping_callbacks),
        }
        torch.save(progress, _progress_file(folder, self._run.rank))

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._is_committing:
            # Lightning has counted the next epoch as ready before it calls `on_train_epoch_start`.
            for counts in checkpoint["loops"]["fit_loop"]["epoch_progress"].values():
                counts["ready"] = counts["started"]


def _check_strategy(trainer: Any) -> None:
    names = {cls.__name__ for cls in type(trainer.strategy).__mro__}
    if trainer.world_size > 1 and ("DDPStrategy" not in names or "DeepSpeedStrategy" in names):
        raise CannotResume(
            f"ResumeCallback can resume several processes only under DDP, and this trainer has a "
            f'{type(trainer.strategy).__name__}. Pass strategy="ddp", or use DistributedLoop for FSDP2.'
        )


def _progress_file(folder: Path, rank: int) -> Path:
    """It holds what is needed before Lightning has loaded its own file."""
    return folder / (f"progress-{rank}.pt" if rank else "progress.pt")


def _trainers_parts(model: Any) -> list[str]:
    """The paths of the model's attributes that belong to the trainer, or that the trainer saves."""
    trainer = model.trainer
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    saved_by_trainer = set(map(id, [*trainer.optimizers, *schedulers]))
    return [
        f"{path}.{name}"
        for path, module in model.named_modules(prefix="model")
        for name, value in vars(module).items()
        if name in _TRAINERS_ATTRIBUTES or id(value) in saved_by_trainer
    ]
