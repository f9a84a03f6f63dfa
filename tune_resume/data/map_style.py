"""Read a map-style dataset. A batch depends only on its indices and its seed, so a resume jumps to it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from tune_resume.data.cursor import Cursor
from tune_resume.data.dataset_state import Snapshot, changed_since, generators_in, wound_back
from tune_resume.data.index_order import order_of
from tune_resume.data.reader import Reader, set_epoch, worker_options
from tune_resume.data.seeding import call_and_find_draws, call_seeded, derive_seed, reseed, seed_globals

CHECK_DRAWS_EVERY = 256  # batches


class MapStyleReader(Reader):
    def __init__(self, loader: Any) -> None:
        from torch.utils.data import DataLoader

        super().__init__(loader)
        self._order = order_of(loader)
        self._tasks = _Tasks()
        self._worker_inputs = {"dataset": loader.dataset, "collate_fn": loader.collate_fn}
        self._inputs_at_worker_start: Snapshot | None = None

        options = worker_options(loader) | {"persistent_workers": loader.persistent_workers}
        if loader.num_workers:
            options["worker_init_fn"] = partial(_start_worker, loader.worker_init_fn, loader.collate_fn)
        if loader.batch_sampler is None:
            self._fetcher = DataLoader(loader.dataset, batch_size=None, sampler=self._tasks, **options)
        else:
            self._fetcher = DataLoader(loader.dataset, batch_sampler=self._tasks, **options)

    def read_epoch(self, cursor: Cursor) -> Iterator[Any]:
        set_epoch(self.loader.dataset, cursor.epoch)
        if self.loader.num_workers:
            yield from self._read_with_workers(cursor)
        else:
            yield from self._read_in_process(cursor)
        self._order.end_epoch(cursor)

    def abandon_epoch(self, cursor: Cursor) -> None:
        if not self.loader.persistent_workers:
            self._inputs_at_worker_start = None
        self._order.end_epoch(cursor)

    def notes_to_save(self, cursor: Cursor) -> dict[str, Any]:
        notes = cursor.notes | self._order.notes_to_save(cursor)
        if self._inputs_at_worker_start is None:
            return notes
        return notes | {"earlier": changed_since(self._inputs_at_worker_start, self._worker_inputs)}

    def _batch_seed(self, cursor: Cursor, position: int) -> int:
        return cursor.seed_for(position, self.rank) if self.rank else cursor.seed_for(position)

    def _read_in_process(self, cursor: Cursor) -> Iterator[Any]:
        """Seeding costs as much as a small batch, so only the generators that the dataset uses are seeded.

        If it draws too rarely to be noticed, it draws from the global generator. That is saved too.
        """
        order = self._order.indices(cursor, cursor.position)
        fetch = partial(next, iter(self._fetcher))
        for indices in order:
            self._tasks.pending = iter([indices])
            libraries = cursor.notes.get("libraries")
            is_check_due = libraries is None or cursor.position % CHECK_DRAWS_EVERY == CHECK_DRAWS_EVERY - 1
            position = cursor.position
            cursor.position += 1  # as in a DataLoader, a batch that raises is skipped
            if is_check_due:
                batch, used = call_and_find_draws(self._batch_seed(cursor, position), fetch)
                cursor.notes["libraries"] = sorted({*used, *(libraries or ())})
                yield batch
            elif libraries:
                yield call_seeded(self._batch_seed(cursor, position), fetch, libraries)
            else:
                yield fetch()

    def _read_with_workers(self, cursor: Cursor) -> Iterator[Any]:
        # Workers take turns. Starting on a whole round gives each batch to the worker that it had before.
        already_read = cursor.position % self.loader.num_workers
        first = cursor.position - already_read
        self._tasks.pending = (
            _WorkerTask(indices, cursor.epoch, self._batch_seed(cursor, position))
            for position, indices in enumerate(self._order.indices(cursor, first), first)
        )
        iterator = self._start_workers(cursor)
        for _ in range(already_read):
            with suppress(Exception):  # if it raises, it did so before, and was skipped
                next(iterator)
        while True:
            cursor.position += 1
            try:
                batch = next(iterator)
            except StopIteration:
                cursor.position -= 1
                break
            yield batch
        if not self.loader.persistent_workers:
            self._inputs_at_worker_start = None

    def _start_workers(self, cursor: Cursor) -> Iterator[Any]:
        is_persistent = self.loader.persistent_workers
        if is_persistent and self._inputs_at_worker_start is not None:
            return iter(self._fetcher)
        self._fetcher.generator.manual_seed(cursor.seed if is_persistent else cursor.seed_for("workers"))
        earlier = self.notes_to_save(cursor).get("earlier", {})
        cursor.notes.pop("earlier", None)
        with wound_back(self._worker_inputs, earlier) as self._inputs_at_worker_start:
            return iter(self._fetcher)


class _Tasks:
    """The sampler of the loader that does the fetching. It hands on whatever is pending."""

    def __init__(self) -> None:
        self.pending: Iterator[Any] = iter(())

    def __iter__(self) -> "_Tasks":
        return self

    def __next__(self) -> Any:
        return next(self.pending)


class _WorkerTask:
    """One batch's indices, on their way to a worker.

    A worker has no hook for the start of a batch, and wrapping the dataset would hide it from
    `get_worker_info()`. But a worker unpickles each task just before it fetches it, so that is the hook.
    """

    def __init__(self, indices: Any, epoch: int, seed: int) -> None:
        self._arguments = (indices, epoch, seed)

    def __reduce__(self) -> tuple[Any, ...]:
        return _begin_batch, self._arguments


# These two are set in worker processes only.
_worker_generators: list[Any] = []
_worker_epoch: int | None = None


def _start_worker(users_function: Callable[[int], Any] | None, collate_fn: Any, worker_id: int) -> None:
    if users_function:
        users_function(worker_id)
    _worker_generators[:] = generators_in({"dataset": _worker_dataset(), "collate_fn": collate_fn})


def _begin_batch(indices: Any, epoch: int, seed: int) -> Any:
    global _worker_epoch
    if epoch != _worker_epoch:  # a persistent worker would not hear of it otherwise
        set_epoch(_worker_dataset(), epoch)
        _worker_epoch = epoch
    seed_globals(seed)
    for number, generator in enumerate(_worker_generators):
        reseed(generator, derive_seed(seed, number))
    return indices


def _worker_dataset() -> Any:
    from torch.utils.data import get_worker_info

    return get_worker_info().dataset
