"""Read a stream that can seek: torchdata's `StatefulDataLoader` over a dataset with a `state_dict`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from tune_resume.data.cursor import Cursor
from tune_resume.data.reader import Reader, set_epoch, worker_options
from tune_resume.data.seeding import call_seeded, derive_seed, seed_globals
from tune_resume.errors import CannotResume


class StatefulStreamReader(Reader):
    """The loader's own state has the place in the stream. This adds the global generators of its workers."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._fetcher: Any = None

    def read_epoch(self, cursor: Cursor) -> Iterator[Any]:
        workers = self.loader.num_workers
        if cursor.position == 0:
            set_epoch(self.loader.dataset, cursor.epoch)
            cursor.notes = {"batches_by_worker": [0] * workers, "ended_workers": []}
        cursor.notes = self.notes_to_save(cursor)
        counts, ended_workers = cursor.notes["batches_by_worker"], cursor.notes["ended_workers"]
        if len(counts) != workers:
            raise CannotResume(
                f"The stream was saved with num_workers={len(counts)}, and now has {workers}. Resume with "
                "the same number. To start the stream again, list the iterator in not_saved."
            )
        iterator = self._start(cursor)
        while True:
            try:
                if workers:
                    worker, batch = next(iterator)
                    if worker in ended_workers:
                        continue
                    counts[worker] += 1
                else:
                    batch = call_seeded(cursor.seed_for(cursor.position), iterator.__next__)
            except StopIteration:
                self._fetcher = None
                return
            cursor.position += 1
            yield batch

    def abandon_epoch(self, cursor: Cursor) -> None:
        self._fetcher = None

    def notes_to_save(self, cursor: Cursor) -> dict[str, Any]:
        if self._fetcher is None or cursor.position == 0:
            return cursor.notes
        state = self._fetcher.state_dict()
        ended_workers = sorted({*cursor.notes["ended_workers"], *_ended_workers(state)})
        return cursor.notes | {"loader": state, "ended_workers": ended_workers}

    def _start(self, cursor: Cursor) -> Iterator[Any]:
        from torchdata.stateful_dataloader import StatefulDataLoader

        loader, options = self.loader, worker_options(self.loader)
        options["generator"].manual_seed(cursor.seed_for("workers"))
        if loader.num_workers:
            hooks = _WorkerHooks(loader, cursor.seed_for("workers"), list(cursor.notes["batches_by_worker"]))
            options |= {"worker_init_fn": hooks.start, "collate_fn": hooks.collate}
        fetcher = StatefulDataLoader(loader.dataset, loader.batch_size, drop_last=loader.drop_last, **options)
        if cursor.position:
            fetcher.load_state_dict(cursor.notes["loader"])
        iterator = call_seeded(cursor.seed_for("start"), partial(iter, fetcher))
        self._fetcher = fetcher
        return iterator


def _ended_workers(state: dict[str, Any]) -> list[int]:
    """torchdata restarts these too, and a dataset that rewinds at its end would then repeat its rows."""
    snapshots = state.get("_snapshot", {}).get("_worker_snapshots", {}).values()
    return [snapshot["worker_id"] for snapshot in snapshots if snapshot["fetcher_state"]["fetcher_ended"]]


class _WorkerHooks:
    """Seeds a worker before each of its batches, by their number. Each worker has its own copy of this."""

    def __init__(self, loader: Any, seed: int, batches_by_worker: list[int]) -> None:
        self._users_start: Callable[[int], Any] | None = loader.worker_init_fn
        self._users_collate = loader.collate_fn
        self._seed, self._batches_by_worker = seed, batches_by_worker

    def start(self, worker: int) -> None:
        self._worker, self._batches = worker, self._batches_by_worker[worker]
        if self._users_start:
            self._users_start(worker)
        self._seed_next_batch()

    def collate(self, rows: Any) -> tuple[int, Any]:
        batch = self._users_collate(rows)
        self._batches += 1
        self._seed_next_batch()
        return self._worker, batch

    def _seed_next_batch(self) -> None:
        seed_globals(derive_seed(self._seed, self._worker, self._batches))
