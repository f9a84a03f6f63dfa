"""The order in which a map-style loader reads its dataset, from any batch of an epoch on."""

import copy
from collections.abc import Iterator, Sized
from contextlib import suppress
from itertools import count, islice
from typing import Any

from tune_resume.data.cursor import Cursor
from tune_resume.data.reader import set_epoch
from tune_resume.data.seeding import call_seeded
from tune_resume.errors import UnsavableState
from tune_resume.log import logger
from tune_resume.state.handlers.attributes import get_attributes
from tune_resume.state.names import class_name

BLOCK = 512  # batches that are drawn at a time, to spread the cost of seeding

_BATCH_SAMPLERS = {
    "torch.utils.data.sampler:BatchSampler",
    "torchdata.stateful_dataloader.sampler:BatchSampler",
}
_RANDOM_SAMPLERS = {
    "torch.utils.data.sampler:RandomSampler",
    "torchdata.stateful_dataloader.sampler:RandomSampler",
}
_SEQUENTIAL_SAMPLER = "torch.utils.data.sampler:SequentialSampler"


def is_default_shuffle(loader: Any) -> bool:
    if _default_batch_sampler_over(loader) not in _RANDOM_SAMPLERS:
        return False
    sampler = loader.batch_sampler.sampler
    return not sampler.replacement and sampler.num_samples == len(sampler.data_source)


def order_of(loader: Any) -> "DefaultOrder | SamplerOrder":
    shuffle = is_default_shuffle(loader)
    if shuffle or _default_batch_sampler_over(loader) == _SEQUENTIAL_SAMPLER:
        return DefaultOrder(loader.batch_sampler, shuffle)
    return SamplerOrder(loader)


def _default_batch_sampler_over(loader: Any) -> str | None:
    """The class of the sampler inside, if the batch sampler is the usual one."""
    is_default = class_name(type(loader.batch_sampler)) in _BATCH_SAMPLERS
    return class_name(type(loader.batch_sampler.sampler)) if is_default else None


class DefaultOrder:
    """The order of `shuffle=True` or `shuffle=False`, in which any batch can be looked up directly."""

    def __init__(self, batch_sampler: Any, shuffle: bool) -> None:
        self._batch_sampler, self._shuffle = batch_sampler, shuffle
        self._rows_when_made = len(batch_sampler.sampler)  # a restore makes a new order

    def indices(self, cursor: Cursor, first_batch: int) -> Iterator[Any]:
        import torch

        rows, size = self._rows_of_epoch(cursor), self._batch_sampler.batch_size
        starts = range(
            first_batch * size, rows - rows % size if self._batch_sampler.drop_last else rows, size
        )
        if not self._shuffle:
            return (list(range(start, min(start + size, rows))) for start in starts)
        generator = torch.Generator().manual_seed(cursor.seed_for("order"))
        order = torch.randperm(rows, generator=generator, device="cpu").numpy()
        return (order[start : start + size].tolist() for start in starts)

    def end_epoch(self, cursor: Cursor) -> None:
        cursor.notes.pop("rows", None)

    def notes_to_save(self, cursor: Cursor) -> dict[str, Any]:
        return {"rows_at_save": len(self._batch_sampler.sampler)} if "rows" in cursor.notes else {}

    def _rows_of_epoch(self, cursor: Cursor) -> int:
        """The dataset's length when the epoch began, unless `setup` now makes too few rows for that."""
        rows = len(self._batch_sampler.sampler)
        has_less_data = self._rows_when_made < cursor.notes.pop("rows_at_save", 0)
        if "rows" not in cursor.notes or (has_less_data and rows < cursor.notes["rows"]):
            cursor.notes["rows"] = rows
        return int(cursor.notes["rows"])


class SamplerOrder:
    """The order of any other sampler, which may have state of its own and may never end.

    Workers draw from a sampler ahead of training, so its state at a save says little. An epoch therefore
    runs on a copy of the sampler as it was when the epoch began, and that copy is saved. A resume draws the
    earlier indices from it again, but loads none of their rows.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._rows_when_made = self._rows()  # a restore makes a new order

    def indices(self, cursor: Cursor, first_batch: int) -> Iterator[Any]:
        has_less_data = max(self._rows_when_made, self._rows()) < cursor.notes.pop("rows_at_save", 0)
        # A sampler that holds the dataset itself, and so has `lengths`, sees the new one by itself.
        if "sampler" not in cursor.notes or (has_less_data and not cursor.notes.get("lengths")):
            set_epoch(self._sampler, cursor.epoch)
            cursor.notes["sampler"] = self._copy(self._sampler)
            _fix_length(cursor.notes["sampler"])
            cursor.notes["lengths"] = self._lengths(cursor.notes["sampler"])
        elif (lengths := self._lengths(cursor.notes["sampler"])) != cursor.notes.get("lengths", lengths):
            logger.warning(
                "The dataset's length has changed since this epoch began, and the loader's sampler holds the "
                "dataset, so the rest of the epoch may have other rows than before. Change the length "
                "between epochs, or give the sampler a number of rows."
            )
        return islice(self._draw(self._copy(cursor.notes["sampler"]), cursor), first_batch, None)

    def end_epoch(self, cursor: Cursor) -> None:
        """Run the user's own sampler through the epoch, so that its generator or counter moves on."""
        for _ in self._draw(self._sampler, cursor):
            pass
        del cursor.notes["sampler"]
        cursor.notes.pop("lengths", None)

    def notes_to_save(self, cursor: Cursor) -> dict[str, Any]:
        return {"rows_at_save": self._rows()} if "sampler" in cursor.notes else {}

    def _rows(self) -> int:
        with suppress(TypeError, NotImplementedError):  # with a sampler, a dataset needs no length
            return len(self._loader.dataset)
        return 0

    def _lengths(self, sampler: Any) -> tuple[int, ...]:
        """Of the datasets that a copy of the sampler shares with the loader."""
        held = {id(value) for holder in _with_inner(sampler) for value in get_attributes(holder).values()}
        return tuple(
            len(data) for key, data in self._datasets().items() if key in held and isinstance(data, Sized)
        )

    def _datasets(self) -> dict[int, Any]:
        """The loader's dataset and those inside it, by id."""
        found: dict[int, Any] = {}
        dataset = self._loader.dataset
        while dataset is not None and id(dataset) not in found:
            found[id(dataset)] = dataset
            dataset = getattr(dataset, "dataset", None)
        return found

    def _draw(self, sampler: Any, cursor: Cursor) -> Iterator[Any]:
        iterator = _iterate(sampler)

        def draw_block() -> list[Any]:
            return list(islice(iterator, BLOCK))

        for number in count():
            block = call_seeded(cursor.seed_for("order", number), draw_block)
            yield from block
            if len(block) < BLOCK:
                return

    def _copy(self, sampler: Any) -> Any:
        # `deepcopy` takes these for copies that it has made already.
        shared = _copies_of_generators(sampler) | self._datasets()
        try:
            return copy.deepcopy(sampler, shared)
        except (TypeError, RuntimeError) as error:
            raise UnsavableState(
                f"batches() needs a copy of the loader's {type(sampler).__qualname__} at each epoch, but "
                f"copy.deepcopy failed ({error}). Make iterators and open files inside its __iter__."
            ) from error


def _with_inner(sampler: Any) -> tuple[Any, Any]:
    return sampler, getattr(sampler, "sampler", None)


def _fix_length(sampler: Any) -> None:
    """torch's samplers ask a dataset only for its length, which may be another by the time of a resume."""
    for holder in _with_inner(sampler):
        if class_name(type(holder)) in (*_RANDOM_SAMPLERS, _SEQUENTIAL_SAMPLER):
            holder.data_source = range(len(holder.data_source))


def _copies_of_generators(sampler: Any) -> dict[int, Any]:
    """By the original's id. torch 2.3 cannot copy a generator itself."""
    import torch

    copies = {}
    for holder in _with_inner(sampler):
        for value in getattr(holder, "__dict__", {}).values():
            if type(value) is torch.Generator:
                copies[id(value)] = torch.Generator(value.device).set_state(value.get_state())
    return copies


def _iterate(sampler: Any) -> Iterator[Any]:
    for indices in sampler:
        yield indices.copy() if type(indices) is list else indices  # a sampler may refill one list
