"""What the three ways of reading a loader have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from tune_resume.data.cursor import Cursor


class Reader(ABC):
    """Reads one loader, an epoch at a time."""

    # Ranks that share a seed agree on the order of the rows, but each has its own augmentation.
    rank = 0

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    @abstractmethod
    def read_epoch(self, cursor: Cursor) -> Iterator[Any]:
        """The batches that are left in the cursor's epoch. Advances `cursor.position` before each."""

    def abandon_epoch(self, cursor: Cursor) -> None:  # noqa: B027
        """Call this in place of reading `read_epoch` to its end, before the next epoch begins."""

    def notes_to_save(self, cursor: Cursor) -> dict[str, Any]:
        return cursor.notes


def set_epoch(obj: Any, epoch: int) -> None:
    """Tell a dataset or a sampler, and the samplers inside it, as `DistributedSampler` asks."""
    if hasattr(obj, "set_epoch"):
        obj.set_epoch(epoch)
    for name in ("sampler", "batch_sampler"):
        if (inner := getattr(obj, name, None)) is not None:
            set_epoch(inner, epoch)


def worker_options(loader: Any) -> dict[str, Any]:
    """The arguments for a new loader that runs like this one, with a generator of its own."""
    import torch

    names = "num_workers collate_fn pin_memory timeout worker_init_fn multiprocessing_context prefetch_factor"
    return {name: getattr(loader, name) for name in names.split()} | {"generator": torch.Generator()}
