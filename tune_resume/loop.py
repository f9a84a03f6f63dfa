"""The public `Loop`: the Ray-free loop of `trial/loop.py`, connected to Tune when it runs in a trial."""

import difflib
import inspect
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from tune_resume.errors import CannotResume
from tune_resume.experiment.script_lease import ScriptLease
from tune_resume.log import logger
from tune_resume.state.save.last_setup import free_last_weights
from tune_resume.trial.loop import BaseLoop, TuneTrial
from tune_resume.trial.rank import current_rank
from tune_resume.tune.worker.child_actors import ChildActors

_OPTIONS = ("folder", "seed", "config", "not_saved", "allow_missing", "save_every_s")


class Loop(BaseLoop):
    """Saves and resumes the training loop of a function trainable or a plain script.

    Create it before your models, since it seeds Python, NumPy and torch. Name what to save with `track`,
    keep plain numbers in the dict `loop.state`, and train in `for step in loop.steps(...)`. After a crash,
    the same code continues from the newest intact checkpoint.

    Args:
        folder: Where the checkpoints go, as a local path or a URI. Inside Tune, the trial's folder is used.
        seed: The seed, unless `config["seed"]` is an integer. By default, the trial's number in the
            search, or 0 outside Tune. A resumed run uses its checkpoint's seed.
        config: The run's settings, recorded in each checkpoint. Inside Tune, the trial's config is used.
        not_saved: Parts of the tracked objects to leave out, such as `"agent.cache"`, and untracked
            variables not to warn about.
        allow_missing: Names that a checkpoint may lack. They keep the values that they were built with.
        save_every_s: Outside Tune, save this often, in the background, instead of after every step.
        **objects: Objects to save, as for `track`.

    Raises:
        ValueError: There is no `folder`, and this is not a Tune trial.
        UnsavableState: One of `objects` cannot be restored in place.

    Example:
        >>> import numpy as np
        >>> from tune_resume import Loop
        >>> def train(epochs):
        ...     loop = Loop("runs/example")
        ...     weights = np.zeros(2)
        ...     loop.track(weights=weights)
        ...     for epoch in loop.steps(epochs):
        ...         print("epoch", epoch)
        ...         weights += 1
        ...         loop.report({"total": weights.sum()})
        ...     return weights.tolist()
        >>> train(1)
        epoch 0
        [1.0, 1.0]
        >>> train(2)
        epoch 1
        [2.0, 2.0]
    """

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
        tune_trial = current_tune_trial()
        if (workers := getattr(tune_trial, "world_size", 1)) > 1:
            raise CannotResume(
                f"This trial runs on {workers} Ray Train workers, and a Loop does not keep them in step. "
                "Use DistributedLoop on every worker."
            )
        if tune_trial:  # under `reuse_actors`, this process may have run another trial
            free_last_weights()
        super().__init__(
            folder,
            seed=seed,
            config=config,
            not_saved=not_saved,
            allow_missing=allow_missing,
            save_every_s=save_every_s,
            source_file=caller.filename,
            tune_trial=tune_trial,
            actors=ChildActors(),
            lease=ScriptLease(),
        )
        warn_about_misspelt_options(objects)
        _warn_if_not_first_rank()
        self.track(**objects)


def _warn_if_not_first_rank() -> None:
    """A `Loop` on rank 0 alone is fine. One on another rank suggests that each has its own."""
    rank, world_size = current_rank() or (0, 1)
    if rank:
        logger.warning(
            "This Loop is on rank %d of %d, and does not keep in step with the other ranks: after a kill, "
            "they may resume from different steps and train on with different weights. Use DistributedLoop "
            "on every rank, with one folder.",
            rank,
            world_size,
        )


def warn_about_misspelt_options(names: Iterable[str]) -> None:
    for name in names:
        for option in difflib.get_close_matches(name, _OPTIONS, n=1, cutoff=0.85):
            if name != f"{option}s":  # `seeds` and `configs` are likely names for objects
                logger.warning(
                    "Loop has no option %s, so it is taken as an object to track. Did you mean %s? If not, "
                    "pass it to loop.track().",
                    name,
                    option,
                )


def current_tune_trial() -> TuneTrial | None:
    train_ranks = sys.modules.get("tune_resume.tune.worker.train_ranks")  # in a worker of Ray Train's
    if train_ranks and train_ranks.RankTrial.current:
        return train_ranks.RankTrial.current
    if "ray.tune" not in sys.modules:  # a plain script need not wait for Ray to be imported
        return None
    from tune_resume.tune.private.worker import FunctionTrial

    return FunctionTrial.current()
