"""All of `Loop` that needs no Ray. `tune_resume/loop.py` connects it to Ray."""

import functools
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from tune_resume.checkpoint.manifest import ASKED, AUTOMATIC
from tune_resume.errors import CannotResume, UnsavableState
from tune_resume.log import logger
from tune_resume.state.paths import as_names
from tune_resume.state.registry import can_restore_in_place
from tune_resume.state.remote import Remote
from tune_resume.state.rng import end_step, seed_everything
from tune_resume.state.save.walk import Walk
from tune_resume.state.tracker import LiveState
from tune_resume.storage.layout import POOL
from tune_resume.storage.path import StoragePath
from tune_resume.trial import frames, provenance
from tune_resume.trial.carried_variables import CarriedVariables
from tune_resume.trial.checkpointer import TrialCheckpointer
from tune_resume.trial.loader import StartingPoint
from tune_resume.trial.loop_source import LoopSource
from tune_resume.trial.outside_steps import ChangesAfterRestore, early_batch_warnings, values_by_path
from tune_resume.trial.progress import Progress
from tune_resume.trial.results import with_plain_numbers
from tune_resume.trial.seeds import choose_seed, requested_seed
from tune_resume.trial.source import TrialInfo
from tune_resume.trial.untracked import ReboundVariables, UntrackedOptimizers
from tune_resume.trial.untracked_changes import UntrackedChanges

SAVE_EVERY_S_WITHOUT_REPORTS = 300.0  # inside Tune, for steps that report nothing
MAX_UNDOS = 10  # of one step, by `steps`


class TuneTrial(Protocol):
    """The Tune trial that a loop runs in."""

    trial_id: str
    config: Mapping[str, Any]
    folder: StoragePath | None
    pool: StoragePath | None
    checkpoint: StoragePath | None  # the one that Ray's records name
    highest_checkpoint_number: int  # in Ray's records

    def report(self, result: dict[str, Any], checkpoint: StoragePath | None) -> None:
        """Send a result to the driver, with a checkpoint that is in storage already."""

    def report_later(self, result: dict[str, Any]) -> None:
        """Send a result just before the function's next one, or when it returns. Not if it raises."""


class FolderLease(Protocol):
    """Keeps other processes out of a plain script's folder."""

    def refuse_if_held(self, folder: StoragePath) -> None: ...

    def hold(self, folder: StoragePath) -> AbstractContextManager[None]: ...


@dataclass
class OpenStep:
    """A step that has begun and has not reached the end of the loop's body."""

    asked_at: frames.Position | None
    is_running: bool = True
    state_at_exception: dict[str, Any] | None = None  # a copy of `loop.state`, if an exception ended it
    values_at_exception: dict[str, Any] | None = None  # of the tracked objects, if it has raised before


class BaseLoop:
    state: dict[str, Any]
    """Numbers and other plain values to save. A restore fills it before the first step."""

    _state_class = LiveState

    def __init__(
        self,
        folder: str | os.PathLike[str] | None,
        *,
        seed: int | None,
        config: Mapping[str, Any] | None,
        not_saved: Iterable[str],
        allow_missing: Iterable[str],
        save_every_s: float | None,
        source_file: str,
        tune_trial: TuneTrial | None,
        actors: Remote,
        lease: FolderLease,
    ) -> None:
        trial = trial_info(tune_trial, folder, config, source_file)
        self.state = {}
        self._tune_trial = tune_trial
        self._rays_checkpoint = tune_trial.checkpoint if tune_trial else None
        self._save_every_s = save_every_s
        self._trial = trial
        self._lease = lease
        self._not_saved = as_names(not_saved)
        self._source = LoopSource(self, self._state_class(self._not_saved, True, actors, self), allow_missing)
        self._checkpointer = self._new_checkpointer()
        self._progress = Progress()
        self._step_metrics: dict[str, Any] | None = None  # what the current step has reported
        self._open_step: OpenStep | None = None
        self._undos: Counter[int] = Counter()  # how often each step has raised and been undone
        self._has_checked_state = False
        self._rebound = ReboundVariables()
        self._carried = CarriedVariables()
        self._untracked = (UntrackedOptimizers(), UntrackedChanges())
        self._after_restore = ChangesAfterRestore(self._walk)
        self._requested_seed = requested_seed(trial.config, seed)

        chosen_seed = self._checkpointer.likely_seed(self._rays_checkpoint)
        if chosen_seed is None:
            tune_trial_id = tune_trial.trial_id if tune_trial else None
            chosen_seed = choose_seed(trial.config, seed, trial.folder, tune_trial_id)
        self._source.seed = chosen_seed
        seed_everything(chosen_seed)

    def _new_checkpointer(self) -> TrialCheckpointer:
        return TrialCheckpointer(self._source, self._trial)

    def _walk(self) -> Walk:
        return self._source.state.walk(self._source.roots())

    @property
    def iteration(self) -> int:
        """How many steps are done, counting those before a resume."""
        return self._progress.iteration

    def track(self, **objects: Any) -> None:
        """Name the objects to save. They are restored in place, so call this before `steps`.

        Args:
            **objects: Models, optimizers, arrays, lists and so on, each under the name to save it by.

        Raises:
            UnsavableState: A value cannot be changed in place (a number or a string belongs in
                `loop.state`), its name is `state`, or the restore has already happened.

        Example:
            >>> from tune_resume import Loop
            >>> loop = Loop("runs/track")
            >>> losses = []
            >>> loop.track(losses=losses)
        """
        advice = (
            "Track every object before loop.steps(), under a name of its own; keep objects that are made "
            "later in loop.state."
        )
        for name, value in objects.items():
            if not can_restore_in_place(value):
                raise UnsavableState(
                    f"{name}={value!r:.60} is a plain value, which cannot be restored in place. "
                    f"Keep it in loop.state[{name!r}] instead."
                )
            if name == "state":
                raise UnsavableState(f"track({name}=...) is the name of loop.state. {advice}")
            if self._source.is_restored:
                raise UnsavableState(f"track({name}=...) comes after the restore. {advice}")
        self._source.objects.update(objects)
        self._rebound.watch(objects)

    def initialize_from(self, path: str | os.PathLike[str], only: Iterable[str] | None = None) -> None:
        """Start a new run, at step 0, from an earlier run's objects. Call it after `track`.

        It does nothing when this run resumes from a checkpoint of its own. A plain value that the
        earlier run never changed, such as a learning rate, stays as this run built it, unless `only`
        names it.

        Args:
            path: A checkpoint's folder, or a run's for its newest checkpoint, as a local path or a URI.
            only: The names to load. By default, every tracked object, but not `loop.state`.

        Raises:
            CheckpointDamaged: The checkpoint is missing or damaged.
            StateMismatch: The checkpoint does not fit the tracked objects.

        Example:
            >>> from tune_resume import Loop
            >>> trained = [0.0, 0.0]
            >>> for step in Loop("runs/earlier", weights=trained).steps(1):
            ...     trained[:] = [0.5, 2.0]
            >>> weights = [0.0, 0.0]
            >>> loop = Loop("runs/later", weights=weights)
            >>> loop.initialize_from("runs/earlier/checkpoint_000000")
            >>> weights
            [0.5, 2.0]
        """
        self._checkpointer.initialize_from(StartingPoint.of(StoragePath.at(path), only, self._source.objects))

    def restore(self) -> Path | None:
        """Load the newest intact checkpoint, if there is one. Only the first call loads anything.

        The exception is a call after a step of `steps` has raised: it undoes that step.

        `steps` calls this itself. Call it when a framework runs the training loop.

        Returns:
            A temporary copy of the folder that `report(folder=...)` saved with the checkpoint, or None.

        Raises:
            StateMismatch: The checkpoint does not fit the tracked objects.
            UnsavableState: A tracked object cannot be restored in place.
            CannotResume: The checkpoint was not made by `Loop`, or was made with another seed.

        Example:
            >>> from tune_resume import Loop
            >>> loop = Loop("runs/restore")
            >>> loop.restore() is None  # this is the first run
            True
        """
        source = self._source
        checkpointer = self._checkpointer
        if source.is_restored:
            self._undo_step_that_raised()
            return source.restored_folder
        source.state.note_setup(source.roots())
        early_batches = early_batch_warnings(source.objects)
        self._progress = checkpointer.resume(self._rays_checkpoint) or Progress()
        if deferred := checkpointer.deferred_initialize:
            checkpointer.initialize_from(deferred)
        source.is_restored = True
        if not self._tune_trial:
            checkpointer.expect_to_be_the_only_writer()
        self._warn_about_checkpoint()
        self._rebound.watch(source.objects)
        self._carried.on_restore()
        saved_ids = functools.cache(lambda: self._walk().numbers)
        for untracked in self._untracked:
            untracked.watch(saved_ids, self._not_saved)
        if self.iteration:
            self._after_restore.on_resumed()
            for warning in early_batches:
                logger.warning("%s", warning)
        unreported = checkpointer.unreported_result
        if self._tune_trial and unreported:
            result = checkpointer.add_result_keys(unreported.result, redelivered=True)
            self._tune_trial.report(result, unreported.checkpoint)
        return source.restored_folder

    def steps(self, count: int | None = None) -> Iterator[int]:
        """Restore, then yield the numbers of the steps that are left. Use it in place of `range`.

        A step is saved when the body of the `for` loop ends. One that ends in `break` or an exception
        is not saved. After an exception, calling this again goes back to the newest checkpoint,
        unless the step keeps raising.

        Args:
            count: The total number of steps, counting those before a resume. None means no limit.

        Yields:
            The step's number, counted from 0.

        Raises:
            UnsavableState: Something that is tracked cannot be saved.
            SaveFailed: A checkpoint could not be written.
            CannotResume: Another script is training in the folder.
            StateMismatch: The checkpoint does not fit the tracked objects. See also `restore`.

        Example:
            >>> from tune_resume import Loop
            >>> list(Loop("runs/steps").steps(2))
            [0, 1]
            >>> list(Loop("runs/steps").steps(5))
            [2, 3, 4]
        """
        own_folder = None if self._tune_trial else self._trial.folder
        if own_folder:
            self._lease.refuse_if_held(own_folder)
        if not self._needs_retry_without_undo():
            self.restore()
        self._checkpointer.remove_leftovers()
        if count is not None and self.iteration > count:
            self._after_restore.on_earlier_phase()
        elif warning := self._after_restore.warning(self.iteration):
            logger.warning("%s", warning)
        if count is not None and self.iteration >= count:
            if self._open_step is None:  # a half-done step must not be saved
                self._save_unsaved_steps()
            return  # before the lease, so that a finished run opens in a folder that cannot be written
        if self._open_step:
            logger.warning(
                "Step %d did not reach the end of the loop's body. It runs again, on top of what it has "
                "changed already, so a resumed run may give other numbers. After a break, call "
                "loop.report(...) to count the step as done. After an exception, call loop.restore(), or "
                "build the objects and the Loop anew if there is no checkpoint yet.",
                self.iteration,
            )
        self._carried.watch(self._source.objects, self._walk, self._not_saved)
        with ExitStack() as stack:
            if own_folder:
                stack.enter_context(self._lease.hold(own_folder))
            while count is None or self.iteration < count:
                step = self._open_step = OpenStep(frames.callers_position())
                self._step_metrics = self._source.reported_folder = None
                try:
                    yield self.iteration
                except GeneratorExit:
                    if self._open_step is step:  # a later call of `steps` has not taken over
                        self._leave_step(step)
                    raise
                self._end_step()
            self._save_unsaved_steps()

    def _save_unsaved_steps(self) -> None:
        self._checkpointer.saver.wait()
        if self._checkpointer.has_unsaved_steps(self._progress):
            self._checkpointer.save_next(self._progress, AUTOMATIC)

    def report(self, metrics: Mapping[str, Any], folder: str | os.PathLike[str] | None = None) -> None:
        """Report the step's result. Use it in place of `tune.report`.

        Inside `steps`, the result is sent when the step ends, and several calls are merged. Outside
        `steps`, each call ends a step.

        Args:
            metrics: The result, such as `{"loss": 0.3}`.
            folder: A framework's own checkpoint folder. It is copied into this step's checkpoint, and
                `restore` gives it back.

        Raises:
            CannotResume: Neither `steps` nor `restore` has been called yet.
            ValueError: `folder` is not a folder.
            SaveFailed: The call ended a step, and its checkpoint could not be written.

        Example:
            >>> from tune_resume import Loop
            >>> loop = Loop("runs/report")
            >>> for step in loop.steps(3):
            ...     loop.report({"loss": 1 / (step + 1)})
        """
        if not self._source.is_restored:
            raise CannotResume(
                "loop.report() came before the restore, so a resumed run would start again. "
                "Train inside `for step in loop.steps(...)`, or call loop.restore() first."
            )
        if folder is not None:
            self._report_folder(folder)
        if self._step_metrics is None:
            self._step_metrics = {}
        self._step_metrics.update(metrics)
        if self._open_step is None or not self._open_step.is_running:
            self._end_step()

    def _report_folder(self, folder: str | os.PathLike[str]) -> None:
        if not os.path.isdir(folder):
            raise ValueError(f"report(folder={os.fspath(folder)!r}) is not a folder. Pass the one to save.")
        self._source.reported_folder = folder

    def _leave_step(self, step: OpenStep) -> None:
        """The loop's body ended early. The step may be half done, so it is not saved."""
        step.is_running = False
        if frames.ended_by_exception(step.asked_at, frames.callers_position()):
            step.state_at_exception = dict(self.state)
            if self._undos[self.iteration]:  # it reads all the arrays, so not at every Ctrl-C
                step.values_at_exception = self._tracked_values()
        self._checkpointer.saver.wait_without_raising()
        if self._tune_trial and self._step_metrics is not None:
            self._tune_trial.report_later(self._take_result(self.iteration + 1))
        if not self._tune_trial and self._checkpointer.has_unsaved_steps(self._progress):
            logger.warning(
                "Step %d ended in break or an exception, so nothing after the timer's last save is in %s. "
                "A rerun repeats the steps from %d on. To save every step, leave out save_every_s.",
                self.iteration,
                self._trial.folder,
                self._checkpointer.saved_iteration,
            )

    def _tracked_values(self) -> dict[str, Any] | None:
        try:
            return values_by_path(self._source.state.walk(dict(self._source.objects)))
        except Exception:  # such as the device's error that has just ended the step
            return None

    def _needs_retry_without_undo(self) -> bool:
        """Undoing a step for ever would also undo what gets past it: a smaller batch, or other draws."""
        step, undos = self._open_step, self._undos[self.iteration]
        if step is None or step.state_at_exception is None or not undos:
            return False
        return self._on_any_rank(undos >= MAX_UNDOS or step.values_at_exception != self._tracked_values())

    def _on_any_rank(self, is_true_here: bool) -> bool:
        return is_true_here

    def _undo_step_that_raised(self) -> None:
        step = self._open_step
        if step is None or step.state_at_exception is None or not self._checkpointer.saved_iteration:
            return
        # What the code that caught the exception has set, such as a smaller batch size, must outlast this.
        set_since = {
            key: value
            for key, value in self.state.items()
            if step.state_at_exception.get(key, frames.MISSING) is not value
        }
        raised_in = self.iteration
        progress = self._checkpointer.resume(self._rays_checkpoint)
        if progress is None:  # none is intact
            return
        self._progress, self._open_step = progress, None
        self._undos[raised_in] += 1
        self.state.update(set_since)
        if not self._tune_trial:
            self._checkpointer.expect_to_be_the_only_writer()
        logger.warning(
            "Step %d ended in an exception, so the tracked objects go back to the checkpoint before step "
            "%d. To change them after an exception, call loop.restore() first.",
            raised_in,
            self.iteration,
        )

    def _warn_about_checkpoint(self) -> None:
        manifest = self._checkpointer.resumed_from
        if manifest is None:
            return
        for warning in manifest.warnings:
            logger.warning("When this checkpoint was saved: %s", warning)
        if self._tune_trial:
            return  # there, another seed or config is the scheduler's doing
        changes = provenance.config_changes(manifest, self._trial)
        if self._requested_seed not in (None, self._source.seed):
            changes.append(f"seed {self._source.seed} -> {self._requested_seed}, which is ignored")
        if changes:
            logger.warning(
                "%s holds a run with other settings (%s). It continues after that run's %d steps. "
                "To start a new run, give Loop another folder.",
                self._trial.folder,
                "; ".join(changes),
                self.iteration,
            )

    def _warn_about_untracked(self) -> None:
        warnings = self._rebound.new_warnings(self._source.objects)
        if self._source.reported_folder is None:  # a framework's own checkpoint holds its optimizers
            for untracked in (*self._untracked, self._carried):
                warnings += untracked.new_warnings()
        for warning in warnings:
            if warning not in self._checkpointer.warnings:
                logger.warning("%s", warning)
                self._checkpointer.warnings.append(warning)

    def _end_step(self) -> None:
        end_step()
        self._after_restore.forget()
        iteration = self.iteration + 1
        result = None if self._step_metrics is None else self._take_result(iteration)
        self._progress = Progress(iteration, result=result)
        self._open_step = None
        self._warn_about_untracked()
        if not self._has_checked_state:
            # Refuse what cannot be saved now, since the timer's first save may be far off.
            variables = frames.callers_variables() if self._not_saved else []
            self._source.state.check(self._source.roots(), [str(variable) for variable, _ in variables])
            self._has_checked_state = True
        self._save_and_report(self._progress)
        self._source.reported_folder = None

    def _save_and_report(self, progress: Progress) -> None:
        checkpointer = self._checkpointer
        tune_trial = self._tune_trial
        if tune_trial and progress.result is not None:
            # Ray pauses a function at its last reported checkpoint, so every result needs one.
            checkpoint = checkpointer.save_next(progress, ASKED, tune_trial.highest_checkpoint_number)
            tune_trial.report(progress.result, checkpoint)
        elif tune_trial:
            checkpointer.save_if_due(progress, SAVE_EVERY_S_WITHOUT_REPORTS)
        elif self._save_every_s is not None and self._source.reported_folder is None:
            checkpointer.save_if_due(progress, self._save_every_s)
        else:
            checkpointer.save_next(progress, AUTOMATIC)

    def _take_result(self, iteration: int) -> dict[str, Any]:
        """Turn what the step has reported into a result, and clear it for the next step."""
        result = with_plain_numbers(self._step_metrics or {})
        result["training_iteration"] = iteration
        self._step_metrics = None
        return self._checkpointer.add_result_keys(result)


def trial_info(
    tune_trial: TuneTrial | None,
    folder: str | os.PathLike[str] | None,
    config: Mapping[str, Any] | None,
    source_file: str,
) -> TrialInfo:
    if tune_trial:
        return TrialInfo(
            tune_trial.trial_id, tune_trial.folder, tune_trial.pool, tune_trial.config, "Loop", source_file
        )
    if folder is None:
        raise ValueError('Outside Tune, Loop needs a folder for its checkpoints, as in Loop("runs/a").')
    path = StoragePath.at(folder)
    return TrialInfo("default", path, path / POOL, config or {}, "Loop", source_file)
