"""`ResumeCallback` for the `Trainer` of Hugging Face transformers.

The Trainer's own checkpoint holds the weights, the optimizer, the scheduler and the random generators.
This adds the randomness of the data, the callbacks' state, a decision to stop, and the best model.
"""

import inspect
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import EarlyStoppingCallback, Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState

from tune_resume.data.seeding import derive_seed
from tune_resume.errors import CannotResume
from tune_resume.integrations import transformers_files as files
from tune_resume.integrations.loader import EpochLoader, different_split
from tune_resume.integrations.run import FrameworkRun
from tune_resume.integrations.transformers_loaders import GatheredLoader, TrainingLoader
from tune_resume.integrations.transformers_weights import WeightsCheck
from tune_resume.log import logger
from tune_resume.loop import current_tune_trial
from tune_resume.state.paths import as_names
from tune_resume.state.rng import get_rng_state

# Settings of `TrainingArguments` that must be off.
_REFUSED_SETTINGS = ("save_only_model", "ignore_data_skip", "auto_find_batch_size", "deepspeed", "fsdp")
_COLUMN_NAMES = "loader.collate_fn.signature_columns"  # from a set, so each process has another order


class ResumeCallback(TrainerCallback):
    """Commits each checkpoint that a `Trainer` saves, and resumes `train` exactly.

    Create it before your model and data, since it seeds Python, NumPy and torch. Inside Tune, which includes
    `Trainer.hyperparameter_search(backend="ray")`, it saves and reports at each evaluation. Under DDP, every
    rank must see the same folder.

    Args:
        folder: Where the checkpoints go, as a local path or a URI. Inside Tune, the trial's folder is used.
        seed: The seed, as for `Loop`, for what is built before the Trainer applies its own.
        not_saved: Parts of the training loader to leave out, such as `"loader.dataset.cache"`.

    Raises:
        ValueError: From `train`: there is no `folder`, and this is not a Tune trial.
        CannotResume: The folder's checkpoints are not this callback's. From `train`: a setting rules out an
            exact resume, the data is split differently than before, or the number of processes has changed.
        StateMismatch: From `train`: the weights are not those of the saved run, as with another base model.
        UnsavableState: From `train`: a part of the training loader cannot be saved.

    Example:
        >>> resume = ResumeCallback("runs/a")
        >>> trainer = Trainer(model, args, train_dataset=rows, callbacks=[resume])
        >>> trainer.train(resume_from_checkpoint=resume.checkpoint)
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        seed: int | None = None,
        not_saved: Iterable[str] = (),
    ) -> None:
        self._not_saved = (*as_names(not_saved), _COLUMN_NAMES)
        self._run_arguments = (folder, seed, inspect.stack(context=0)[1].filename)
        self._run: FrameworkRun | None = None
        if folder is not None or current_tune_trial():  # else it is for the trials of a search
            self._started_run()
        self._trainer: Any = None
        self._is_training = False
        self._is_search = False
        self._is_in_epoch = False
        self._had_ended = False  # before the resume
        self._saves_at_epoch_end = False
        self._metrics: dict[str, Any] | None = None  # to report with the next checkpoint
        self._resumes_between_epochs = False
        self._loader: Any = None
        self._weights_check = WeightsCheck()
        self._last_logged_step = 0
        self._state: dict[str, Any] = {}  # what `on_save` adds to the Trainer's checkpoint

    def __getstate__(self) -> dict[str, Any]:
        """`hyperparameter_search` sends a copy to each trial, which starts a run of its own."""
        return {**vars(self), "_run": None}

    def _started_run(self) -> FrameworkRun:
        if self._run is None:
            self._run = FrameworkRun("transformers.ResumeCallback", *self._run_arguments)
        return self._run

    @property
    def checkpoint(self) -> str | None:
        """The folder to pass to `train` as `resume_from_checkpoint`. None on the first run."""
        folder = self._started_run().saved_folder
        return str(files.saved_step_folder(folder)) if folder else None

    # Starting

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # No hook is given the Trainer, and none is called before a trial of a search loads its checkpoint.
        callers = (caller.frame.f_locals.get("self") for caller in inspect.stack(context=0))
        self._trainer = next(caller for caller in callers if isinstance(caller, Trainer))
        self._trainer.train = self._train

    def _train(self, resume_from_checkpoint: Any = None, trial: Any = None, *more: Any, **named: Any) -> Any:
        """Stands in for `Trainer.train`."""
        trainer, run = self._trainer, self._started_run()
        if run.is_restored:
            raise CannotResume(
                "This ResumeCallback has served a train() already. Make a new one for each call to train(). "
                'In hyperparameter_search, it works only with backend="ray".'
            )
        _check_settings(trainer, is_in_tune=run.trial_id is not None)
        run.start(trainer.args.world_size)
        self._is_search = trial is not None and trainer.hp_search_backend is not None
        # In a search, the argument is the checkpoint in Ray's records, which may be stale or damaged.
        if self.checkpoint or self._is_search:
            resume_from_checkpoint = self.checkpoint
        with self._attached():
            return type(trainer).train(trainer, resume_from_checkpoint, trial, *more, **named)

    @contextmanager
    def _attached(self) -> Iterator[None]:
        trainer, args = self._trainer, self._trainer.args
        before = args.output_dir, args.eval_on_start, trainer.hp_search_backend
        if trial_id := self._started_run().trial_id:  # trials may share an `output_dir`
            args.output_dir = os.path.join(args.output_dir, f"run-{trial_id}")
        if self.checkpoint:
            args.eval_on_start = False
        # Last, to see what the other callbacks have decided.
        trainer.remove_callback(self)
        trainer.add_callback(self)
        trainer.get_train_dataloader = self._get_train_dataloader
        trainer.get_resumed_dataloader = lambda loader, batches: loader  # it skips them itself
        trainer.get_eval_dataloader = self._get_eval_dataloader
        self._is_training = True
        try:
            yield
        finally:
            self._is_training = False
            self._started_run().end()
            for method in ("get_train_dataloader", "get_resumed_dataloader", "get_eval_dataloader"):
                vars(trainer).pop(method, None)
            args.output_dir, args.eval_on_start, trainer.hp_search_backend = before

    def _get_train_dataloader(self) -> EpochLoader:
        trainer = self._trainer
        loader = type(trainer).get_train_dataloader(trainer)
        seed = trainer.args.seed if trainer.args.data_seed is None else trainer.args.data_seed
        self._loader = TrainingLoader(loader, derive_seed(seed, "training"), rank=trainer.args.process_index)
        return self._loader

    def _get_eval_dataloader(self, eval_dataset: Any = None) -> EpochLoader:
        trainer = self._trainer
        loader = type(trainer).get_eval_dataloader(trainer, eval_dataset)
        return GatheredLoader(
            loader, derive_seed(trainer.args.seed, "evaluation"), trainer.args.process_index
        )

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._is_training:
            raise CannotResume(
                "ResumeCallback was added after the Trainer was made. Pass it as Trainer(callbacks=[resume])."
            )
        run = self._started_run()
        # The Trainer would report a checkpoint of its own, which lacks the generators and the best model.
        self._trainer.hp_search_backend = None
        split = self._loader.split_checksum()
        run.fix_order_of_sums(self._trainer.model)
        run.restore({"state": self._state, "loader": self._loader.inner_loader}, self._not_saved)
        if run.saved_folder:
            with run.together("resuming the Trainer"):
                if self._state["split"] != split:
                    raise different_split(run.saved_folder)
                self._resume(run.saved_folder, state, control)

    def _resume(self, saved_folder: Path, state: Any, control: Any) -> None:
        trainer, saved = self._trainer, self._state
        self._weights_check.restore(trainer.model, saved["weights"], saved_folder)
        self._loader.set_cursor(saved["cursor"])
        self._resumes_between_epochs = saved["cursor"]["position"] == 0
        self._last_logged_step = saved["last_logged_step"]
        for name, callback in self._stateful_callbacks().items():
            for attribute, value in saved["callbacks"].get(name, {}).items():
                setattr(callback, attribute, value)
        if saved["best"]:
            best = Path(trainer.args.output_dir, saved["best"])
            if trainer.args.should_save:
                files.restore_best(saved_folder, best)
            state.best_model_checkpoint = str(best)
        control.should_training_stop = saved["stopped_early"] or state.global_step >= state.max_steps
        unlogged_steps = state.global_step - self._last_logged_step
        if unlogged_steps and trainer.args.logging_strategy != "no" and not control.should_training_stop:
            logger.info(
                "The next `loss` that the Trainer logs leaves out the %d steps before the resume. "
                "Training is not affected.",
                unlogged_steps,
            )

    def _stateful_callbacks(self) -> dict[str, Any]:
        """The Trainer saves their state, but by default it does not load it."""
        stateful = [
            each for each in self._trainer.callback_handler.callbacks if isinstance(each, ExportableState)
        ]
        return {f"{type(callback).__name__} {number}": callback for number, callback in enumerate(stateful)}

    # Training

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._is_in_epoch = True
        self._had_ended = control.should_training_stop
        if self._had_ended:
            self._loader.is_closed = True  # the Trainer looks at the flag only after it has taken a step
        if self._resumes_between_epochs:
            # The Trainer is about to set the generators, which undoes what other callbacks have just drawn.
            self._loader.rng_state_at_start, self._resumes_between_epochs = get_rng_state(), False

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._prepare_save(state, control)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._is_training and "loss" in kwargs["logs"]:
            self._last_logged_step = state.global_step
            if args.eval_strategy == "no":
                self._metrics = dict(kwargs["logs"])

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._is_training or state.global_step == 0:
            return
        self._metrics = {**(self._metrics or {}), **kwargs["metrics"]}  # once for each evaluation set
        if self._started_run().trial_id:
            control.should_save = True  # Ray pauses a trial at its last reported checkpoint
        self._prepare_save(state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._is_in_epoch = False
        if self._had_ended:
            control.should_log = control.should_evaluate = control.should_save = False
            return
        if not control.should_training_stop or self._loader.is_at_last_batch():
            self._loader.end_epoch()
        control.should_save = control.should_save or self._saves_at_epoch_end
        self._saves_at_epoch_end = False
        self._prepare_save(state, control)

    # Saving

    def _prepare_save(self, state: Any, control: Any) -> None:
        is_last_step = control.should_training_stop or self._loader.is_at_last_batch()
        if control.should_save and self._is_in_epoch and is_last_step:
            # A resume from here would skip what happens at the end of the epoch, such as an evaluation.
            control.should_save, self._saves_at_epoch_end = False, True
        # The Trainer writes over the files of an earlier attempt, which a checkpoint may have links to.
        args = self._trainer.args
        if control.should_save or (control.should_evaluate and args.save_strategy == "best"):
            with self._started_run().together("clearing the Trainer's folder"):
                if args.should_save:
                    shutil.rmtree(files.step_folder(args.output_dir, state.global_step), ignore_errors=True)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        if self._loader.is_at_last_batch():  # only with save_strategy="best"
            self._loader.end_epoch()
        best = state.best_model_checkpoint
        stateful = self._stateful_callbacks()
        self._state.update(
            cursor=self._loader.get_cursor(),
            split=self._loader.split_checksum(),
            weights=self._weights_check.describe(trainer.model, args.world_size),
            callbacks={name: callback.state()["attributes"] for name, callback in stateful.items()},
            stopped_early=control.should_training_stop and any(map(_is_out_of_patience, stateful.values())),
            best=best and Path(best).name,
            last_logged_step=self._last_logged_step,
        )
        metrics, self._metrics = self._metrics, None
        if metrics is not None and self._is_search:
            metrics["objective"] = trainer.objective = trainer.compute_objective(dict(metrics))
        written = files.step_folder(args.output_dir, state.global_step)
        run = self._started_run()
        run.commit(lambda folder: files.add_to_checkpoint(written, best, folder, run.rank), metrics)


def _is_out_of_patience(callback: Any) -> bool:
    if not isinstance(callback, EarlyStoppingCallback):
        return False
    return bool(callback.early_stopping_patience_counter >= callback.early_stopping_patience)


def _check_settings(trainer: Any, is_in_tune: bool) -> None:
    args = trainer.args
    # `accelerate launch` can turn these on without the Trainer's arguments.
    is_sharded = (
        trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or trainer.accelerator.parallelism_config
    )
    if args.world_size > 1 and (is_sharded or args.parallel_mode.name != "DISTRIBUTED"):
        raise CannotResume(
            "ResumeCallback can resume several processes only under DDP, and this Trainer splits the model "
            "or runs on XLA. Launch it without FSDP, DeepSpeed or tensor parallelism, or use DistributedLoop "
            "for FSDP2."
        )
    for name in _REFUSED_SETTINGS:
        if getattr(args, name):
            raise CannotResume(f"ResumeCallback cannot resume exactly with {name}. Turn that setting off.")
    if is_in_tune and args.save_strategy == "best":
        raise CannotResume(
            'Tune needs a checkpoint with every evaluation, which save_strategy="best" prevents. Use "epoch" '
            'or "steps", with load_best_model_at_end=True.'
        )
    if args.save_strategy == "no" and not (is_in_tune and args.eval_strategy != "no"):
        raise CannotResume(
            'With save_strategy="no" there would be nothing to resume from. Use "epoch" or "steps".'
        )
