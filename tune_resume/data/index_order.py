"""The order in which a map-style loader reads its dataset, from any batch of an epoch on."""

import copy
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

from tune_resume.data.cursor import Cursor
from tune_resume.data.reader import set_epoch
from tune_resume.data.seeding import call_seeded
from tune_resume.errors import UnsavableState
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

    def indices(self, cursor: Cursor, first_batch: int) -> Iterator[Any]:
        import torch

        rows, size = len(self._batch_sampler.sampler), self._batch_sampler.batch_size
        starts = range(first_batch * size, len(self._batch_sampler) * size, size)
        if not self._shuffle:
            return (list(range(start, min(start + size, rows))) for start in starts)
        generator = torch.Generator().manual_seed(cursor.seed_for("order"))
        order = torch.randperm(rows, generator=generator, device="cpu").numpy()
        return (order[start : start + size].tolist() for start in starts)

    def end_epoch(self, cursor: Cursor) -> None:
        pass


class SamplerOrder:
    """The order of any other sampler, which may have state of its own and may never end.

    Workers draw from a sampler ahead of training, so its state at a save says little. An epoch therefore
    runs on a copy of the sampler as it was when the epoch began, and that copy is saved. A resume draws the
    earlier indices from it again, but loads none of their rows.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler

    def indices(self, cursor: Cursor, first_batch: int) -> Iterator[Any]:
        if "sampler" not in cursor.notes:
            set_epoch(self._sampler, cursor.epoch)
            cursor.notes["sampler"] = self._copy(self._sampler)
        return islice(self._draw(self._copy(cursor.notes["sampler"]), cursor), first_batch, None)

    def end_epoch(self, cursor: Cursor) -> None:
        """Run the user's own sampler through the epoch, so that its generator or counter moves on."""
        for _ in self._draw(self._sampler, cursor):
            pass
        del cursor.notes["sampler"]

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
        shared = _copies_of_generators(sampler)  # `deepcopy` takes these for copies that it has made already
        dataset = self._loader.dataset
        while dataset is not None and id(dataset) not in shared:
            shared[id(dataset)] = dataset
            dataset = getattr(dataset, "dataset", None)
        try:
            return copy.deepcopy(sampler, shared)
        except (TypeError, RuntimeError) as error:
            raise UnsavableState(
                f"batches() needs a copy of the loader's {type(sampler).__qualname__} at each epoch, but "
                f"copy.deepcopy failed ({error}). Make iterators and open files inside its __iter__."
            ) from error


def _copies_of_generators(sampler: Any) -> dict[int, Any]:
    """By the original's id. torch 2.3 cannot copy a generator itself."""
    import torch

    copies = {}
    for holder in (sampler, getattr(sampler, "sampler", None)):
        for value in getattr(holder, "__dict__", {}).values():
            if type(value) is torch.Generator:
                copies[id(value)] = torch.Generator(value.device).set_state(value.get_state())
    return copies


def _iterate(sampler: Any) -> Iterator[Any]:
    for indices in sampler:
        yield indices.copy() if type(indices) is list else indices  # a sampler may refill one list
