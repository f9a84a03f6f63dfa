"""Stands in for the data loader that a framework iterates, and reads it as `tune_resume.batches` does."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset, SubsetRandomSampler

from tune_resume.data.cursor import Cursor
from tune_resume.data.dataset_state import keeping_generators
from tune_resume.data.endless import choose_reader, unwrap
from tune_resume.errors import CannotResume


class EpochLoader:
    """Iterating it gives the rest of the current epoch. Any other attribute is that of the user's loader."""

    def __init__(self, loader: Any, seed: int, epoch: int = 0, rank: int = 0) -> None:
        self._loader = loader
        self.inner_loader, self._to_device = self._unwrap(loader)  # saved, for its dataset and generators
        self._reader = choose_reader(self.inner_loader)
        self._reader.rank = rank
        self._cursor = Cursor(seed, epoch)
        self.is_closed = False  # if so, it gives no batches

    def _unwrap(self, loader: Any) -> tuple[Any, Callable[[Any], Any] | None]:
        return unwrap(loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        if self.is_closed:
            return
        for batch in self._reader.read_epoch(self._cursor):
            yield self._to_device(batch) if self._to_device else batch
        self._cursor = Cursor(self._cursor.seed, self._cursor.epoch + 1)

    def has_length(self) -> bool:
        try:
            len(self)
        except (TypeError, NotImplementedError):
            return False
        return True

    def is_at_last_batch(self) -> bool:
        return self.has_length() and self._cursor.position == len(self)

    def end_epoch(self) -> None:
        """Frameworks count batches, and so do not read on until the loader itself ends."""
        if self._cursor.position:
            self._reader.abandon_epoch(self._cursor)
            self._cursor = Cursor(self._cursor.seed, self._cursor.epoch + 1)

    def get_cursor(self) -> dict[str, Any]:
        return vars(self._cursor) | {"notes": self._reader.notes_to_save(self._cursor)}

    def set_cursor(self, saved: dict[str, Any]) -> None:
        self._cursor = Cursor(**saved)

    def split_checksum(self) -> int:
        """Of the rows that `random_split` or a `SubsetRandomSampler` gave this loader."""
        checksum = 0
        holders = [getattr(self._loader, "sampler", None), getattr(self._loader, "dataset", None)]
        for holder in holders:  # the loop extends it
            if isinstance(holder, Subset | SubsetRandomSampler):
                checksum = zlib.crc32(np.asarray(holder.indices, np.int64).tobytes(), checksum)
            if isinstance(holder, Subset):
                holders.append(holder.dataset)
            elif isinstance(holder, ConcatDataset):
                holders += holder.datasets
        return checksum


class EvaluationLoader(EpochLoader):
    """It is not saved, so reading it must leave no trace: the generators in its dataset are put back."""

    def __init__(self, loader: Any, seed: int, rank: int) -> None:
        super().__init__(loader, seed, rank=rank)
        self._put_back = ExitStack()

    def __iter__(self) -> Iterator[Any]:
        inputs = {
            name: getattr(self.inner_loader, name, None) for name in ("dataset", "collate_fn", "sampler")
        }
        self._put_back.enter_context(keeping_generators(inputs))
        yield from super().__iter__()
        self.end_epoch()

    def end_epoch(self) -> None:
        super().end_epoch()
        self._put_back.close()


def different_split(checkpoint: object) -> CannotResume:
    """Only the training rows could be restored, and the validation and test rows would then overlap them."""
    return CannotResume(
        f"The data is split differently than in {checkpoint}, so rows that were trained on would be "
        "validated on. Create ResumeCallback before the split, or give random_split a seeded generator."
    )
