"""The public `DistributedLoop`."""

import inspect
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tune_resume.checkpoint.manifest import AUTOMATIC
from tune_resume.distributed.checkpointer import DistributedCheckpointer
from tune_resume.distributed.group import Group
from tune_resume.distributed.lease import GroupLease
from tune_resume.errors import CannotResume, UnsavableState
from tune_resume.loop import current_tune_trial, warn_about_misspelt_options
from tune_resume.state.sharded import ShardedState
from tune_resume.trial.loop import BaseLoop
from tune_resume.trial.progress import Progress
from tune_resume.tune.worker.child_actors import ChildActors


class DistributedLoop(BaseLoop):
    """A `Loop` for several `torch.distributed` ranks, with DDP or FSDP2. Use it on every rank.

    Create it after `init_process_group` and before your models. All ranks save one checkpoint together,
    and after a crash all go on from the same one. Without a process group it runs as the only rank.

    It has the methods of `Loop`. The constructor, `initialize_from`, `restore`, `steps` and the end of each
    step are collective: every rank must reach them. An error on one rank is raised on all. `track` and
    `report` may differ between ranks, and the result that is kept is rank 0's.

    Args:
        folder: Where the checkpoints go, as a path or a URI. All ranks must see the same files there.
        seed: This rank's seed, unless `config["seed"]` is an integer. Ranks with the same seed draw the
            same numbers, for dropout too. A resumed run uses the seeds in its checkpoint.
        config: The run's settings, recorded in each checkpoint.
        not_saved: Parts of the tracked objects to leave out, such as `"agent.cache"`.
        allow_missing: Names that a checkpoint may lack. They keep the values that they were built with.
        save_every_s: Save this often by rank 0's clock, in the background, instead of after every step.
        **objects: Objects to save, as for `track`.

    Raises:
        ValueError: There is no `folder`, and this is not a Tune trial.
        CannotResume: The ranks do not share the folder, or a launcher started several ranks and there is
            no process group yet.

    Example:
        >>> from tune_resume import DistributedLoop
        >>> def train(epochs, rank=0):  # under torchrun, the rank is torch.distributed.get_rank()
        ...     loop = DistributedLoop("runs/ranks", seed=rank)
        ...     losses = []
        ...     loop.track(losses=losses)
        ...     for epoch in loop.steps(epochs):
        ...         print("epoch", epoch)
        ...         losses.append(1 / (epoch + 1))
        ...     return losses
        >>> train(1)
        epoch 0
        [1.0]
        >>> train(2)
        epoch 1
        [1.0, 0.5]
    """

    _state_class = ShardedState

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        seed: int | None = None,
        config: Mapping[str, Any] | None = None,
        not_saved: Iterable[str] = (),
        allow_missing: Iterable[str] = (),
        save_every_s: float | None = None,
        **objects: Any,
    ) -> None:
        caller = inspect.stack(context=0)[1]
        self._group = Group.of_all_ranks()
        self._refusal: Exception | None = None  # that the other ranks have yet to hear of
        self._any_rank_reported_folder = False
        with self._together("making the loop"):
            super().__init__(
                folder,
                seed=seed,
                config=config,
                not_saved=not_saved,
                allow_missing=allow_missing,
                save_every_s=self._group.all_gather("making the loop", save_every_s)[0],
                source_file=caller.filename,
                tune_trial=current_tune_trial(),
                actors=ChildActors(),
                lease=GroupLease(self._group),
            )
            warn_about_misspelt_options(objects)
            super().track(**objects)

    def track(self, **objects: Any) -> None:
        """As `Loop.track`. With several ranks, a refusal is raised by the next collective call, on all."""
        with self._putting_off(UnsavableState):
            super().track(**objects)

    def restore(self) -> Path | None:
        """As `Loop.restore`, on every rank."""
        with self._together("restore"):
            return super().restore()

    def steps(self, count: int | None = None) -> Iterator[int]:
        """As `Loop.steps`, on every rank and with the same `count`."""
        with self._together("steps"):
            counts = self._group.all_gather("steps", count)
            if len(set(counts)) > 1:
                raise CannotResume(
                    f"The ranks ask for different numbers of steps, {counts}, and every rank must end every "
                    "step. Give them the same count."
                )
        return super().steps(count)

    def _new_checkpointer(self) -> DistributedCheckpointer:
        return DistributedCheckpointer(self._source, self._trial, self._group)

    def _on_any_rank(self, is_true_here: bool) -> bool:
        return any(self._group.all_gather("a retry", is_true_here))

    def _report_folder(self, folder: str | os.PathLike[str]) -> None:
        with self._putting_off(ValueError):
            super()._report_folder(folder)

    def _end_step(self) -> None:
        what = f"the end of step {self.iteration}"
        with self._together(what):
            # What a step reported decides how it is saved, so all ranks must go by the same.
            own = (self._step_metrics is not None, self._source.reported_folder is not None)
            has_metrics, has_folder = zip(*self._group.all_gather(what, own), strict=True)
            self._step_metrics = (self._step_metrics or {}) if has_metrics[0] else None
            self._any_rank_reported_folder = any(has_folder)
            super()._end_step()

    def _save_and_report(self, progress: Progress) -> None:
        is_reported_to_tune = self._tune_trial and progress.result is not None
        if self._any_rank_reported_folder and not is_reported_to_tune:
            self._checkpointer.save_next(progress, AUTOMATIC)
        else:
            super()._save_and_report(progress)

    @contextmanager
    def _together(self, what: str) -> Iterator[None]:
        with self._group.sharing_errors(what):
            refusal, self._refusal = self._refusal, None
            if refusal:
                raise refusal
            yield

    @contextmanager
    def _putting_off(self, error_class: type[Exception]) -> Iterator[None]:
        """For a call that other ranks may not make. Raised here, it would leave them with no cause."""
        try:
            yield
        except error_class as error:
            if self._group.size == 1:
                raise
            self._refusal = self._refusal or error
