"""Moves the Trainer's `checkpoint-N` folders between its `output_dir` and this package's checkpoints."""

import os
import shutil
from pathlib import Path

BEST = "best"  # in a checkpoint, beside `checkpoint-N`
_NOT_THE_MODEL = shutil.ignore_patterns("optimizer.*", "scheduler.*", "scaler.*", "rng_state*")


def step_folder(parent: str | Path, step: int) -> Path:
    return Path(parent, f"checkpoint-{step}")


def saved_step_folder(checkpoint: Path) -> Path:
    (folder,) = checkpoint.glob("checkpoint-*")
    return folder


def add_to_checkpoint(written: Path, best: str | None, checkpoint: Path, rank: int) -> None:
    """Each rank adds what it has written, which may be on its own machine's disk."""
    target = checkpoint / written.name
    if rank == 0:
        of_ranks = shutil.ignore_patterns("rng_state_*.pth")
        shutil.copytree(written, target, ignore=of_ranks, copy_function=_link_or_copy)
    if (generators := written / f"rng_state_{rank}.pth").exists():  # only with several ranks
        target.mkdir(exist_ok=True)
        shutil.copyfile(generators, target / generators.name)
    if rank == 0 and best and Path(best).name != written.name:
        # Not links: damage to one file would then spoil the checkpoint to fall back on, too.
        shutil.copytree(best, checkpoint / BEST, ignore=_NOT_THE_MODEL)


def restore_best(checkpoint: Path, target: Path) -> None:
    """Put the best model in today's `output_dir`, since the checkpoint that holds it will be deleted."""
    source = checkpoint / BEST if (checkpoint / BEST).exists() else checkpoint / target.name
    shutil.copytree(source, target, ignore=_NOT_THE_MODEL, copy_function=_replace, dirs_exist_ok=True)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # another file system, or one without hard links
        shutil.copyfile(source, target)


def _replace(source: str, target: str) -> None:
    Path(target).unlink(missing_ok=True)  # it may be a link to a checkpoint's file
    _link_or_copy(source, target)
