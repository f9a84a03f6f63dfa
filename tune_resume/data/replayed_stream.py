"""Read a stream that cannot seek. A resume reads its epoch again up to the saved batch, and checks it."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import xxhash

from tune_resume.data.cursor import Cursor
from tune_resume.data.dataset_state import Snapshot, changed_since, take_snapshot, wound_back
from tune_resume.data.reader import Reader, set_epoch, worker_options
from tune_resume.data.seeding import call_seeded
from tune_resume.errors import CannotResume
from tune_resume.log import logger
from tune_resume.state.registry import handler_for_type

CHECKSUM_EVERY = 16  # batches, after the first so many of an epoch
MAX_CHECKED_VALUES = 256  # of one array or list
_END = object()


class ReplayedStreamReader(Reader):
    """For any iterable. `loader` is iterated as it is."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._inputs = {"loader": loader}
        self._inputs_at_epoch_start: Snapshot | None = None

    def read_epoch(self, cursor: Cursor) -> Iterator[Any]:
        batch_size = getattr(self.loader, "batch_size", None)
        if cursor.position and cursor.notes["batch_size"] != batch_size:
            logger.warning("The loader's batch size has changed, so its stream continues with a new epoch.")
            return
        if cursor.position:
            iterator = self._replay(cursor)
        else:
            set_epoch(getattr(self.loader, "dataset", None), cursor.epoch)
            set_epoch(self.loader, cursor.epoch)
            cursor.notes = {"batch_size": batch_size, "checksum": 0}
            self._inputs_at_epoch_start = take_snapshot(self._inputs)
            iterator = self._start(cursor)
        while (batch := self._next(iterator, cursor, cursor.position)) is not _END:
            cursor.notes["checksum"] = _add_to_checksum(cursor.notes["checksum"], batch, cursor.position)
            cursor.position += 1
            yield batch

    def notes_to_save(self, cursor: Cursor) -> dict[str, Any]:
        if self._inputs_at_epoch_start is None:
            return cursor.notes
        return cursor.notes | {"earlier": changed_since(self._inputs_at_epoch_start, self._inputs)}

    def _start(self, cursor: Cursor) -> Iterator[Any]:
        return call_seeded(cursor.seed_for("start"), partial(iter, self.loader))

    def _next(self, iterator: Iterator[Any], cursor: Cursor, position: int) -> Any:
        return call_seeded(cursor.seed_for(position), partial(next, iterator, _END))

    def _replay(self, cursor: Cursor) -> Iterator[Any]:
        logger.warning(
            "Reading %d batches again, since this stream cannot seek. To resume at once, use a map-style "
            "dataset, or a StatefulDataLoader over a dataset with state_dict and load_state_dict.",
            cursor.position,
        )
        dataset = getattr(self.loader, "dataset", None)
        if handler_for_type(type(dataset)).stateless:  # such as a Hugging Face one: its epoch was not saved
            set_epoch(dataset, cursor.epoch)
        checksum, batch = 0, None
        earlier = self.notes_to_save(cursor)["earlier"]
        with wound_back(self._inputs, earlier) as self._inputs_at_epoch_start:
            iterator = self._start(cursor)
            for position in range(cursor.position):
                if (batch := self._next(iterator, cursor, position)) is _END:
                    break
                checksum = _add_to_checksum(checksum, batch, position)
        if batch is _END or checksum != cursor.notes["checksum"]:
            raise CannotResume(
                f"The stream's first {cursor.position} batches of epoch {cursor.epoch} are not those that "
                "were trained on, so its place is lost. Resume with the same data and num_workers, and seed "
                "the stream's randomness. To start the stream again, list the iterator in not_saved."
            )
        return iterator


class IterableDatasetReader(ReplayedStreamReader):
    """For a `DataLoader` over an iterable dataset.

    Each epoch gets new workers, since what persistent ones hold could be rebuilt only by reading every
    earlier epoch again.
    """

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._inputs = {"dataset": loader.dataset, "collate_fn": loader.collate_fn}

    def _start(self, cursor: Cursor) -> Iterator[Any]:
        from torch.utils.data import DataLoader

        loader, options = self.loader, worker_options(self.loader)
        options["generator"].manual_seed(cursor.seed_for("workers"))
        fetcher = DataLoader(loader.dataset, loader.batch_size, drop_last=loader.drop_last, **options)
        return call_seeded(cursor.seed_for("start"), partial(iter, fetcher))

    def _next(self, iterator: Iterator[Any], cursor: Cursor, position: int) -> Any:
        if self.loader.num_workers:  # they have generators of their own
            return next(iterator, _END)
        return super()._next(iterator, cursor, position)


def _add_to_checksum(checksum: int, batch: Any, position: int) -> int:
    if position >= CHECKSUM_EVERY and position % CHECKSUM_EVERY:
        return checksum
    return xxhash.xxh32_intdigest(_sample(batch), checksum)


def _sample(batch: Any) -> bytes:
    """Some of the batch's values. Objects of other types count as equal."""
    if isinstance(batch, Mapping):
        return b"".join(sorted(map(_sample, batch.values())))
    if isinstance(batch, list | tuple):
        return b"".join(map(_sample, batch[:: len(batch) // MAX_CHECKED_VALUES + 1]))
    if isinstance(batch, str | bytes | int | float | np.number):
        return repr(batch).encode()
    is_array = isinstance(batch, np.ndarray) and not batch.dtype.hasobject
    is_dense_tensor = str(getattr(batch, "layout", "")) == "torch.strided" and not batch.is_nested
    if is_array or is_dense_tensor:
        flat = batch.reshape(-1)
        return repr(flat[:: len(flat) // MAX_CHECKED_VALUES + 1].tolist()).encode()
    return b""
