"""The loaders that the Trainer iterates while a `ResumeCallback` is attached."""

from collections.abc import Callable, Iterator
from itertools import chain, pairwise
from typing import Any

from accelerate.data_loader import DataLoaderShard
from accelerate.utils import send_to_device, synchronize_rng_states

from tune_resume.integrations.loader import EpochLoader, EvaluationLoader
from tune_resume.state.rng import set_rng_state

_END = object()


class _RanksLoader(EpochLoader):
    """Reads the loader inside accelerate's, which holds this rank's share of the batches.

    A stream that rank 0 reads for all is left in its wrapper, which sends the batches out.
    """

    def _unwrap(self, loader: Any) -> tuple[Any, Callable[[Any], Any] | None]:
        if type(loader) is not DataLoaderShard or loader.skip_batches:
            return super()._unwrap(loader)
        if loader.synchronized_generator is not None:  # the sampler's; it then moves alike on all ranks
            synchronize_rng_states(["generator"], loader.synchronized_generator)
        return loader.base_dataloader, loader.device and (lambda batch: send_to_device(batch, loader.device))


class TrainingLoader(_RanksLoader):
    rng_state_at_start: dict[str, Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        if self.rng_state_at_start:
            set_rng_state(self.rng_state_at_start)
            self.rng_state_at_start = None
        return super().__iter__()


class GatheredLoader(_RanksLoader, EvaluationLoader):
    """Tells accelerate which batch is the last, so that it drops the rows that pad it to all ranks."""

    def __iter__(self) -> Iterator[Any]:
        wrapper = self._loader
        if type(wrapper) is not DataLoaderShard or wrapper is self.inner_loader:
            yield from super().__iter__()
            return
        wrapper.begin()
        try:
            for batch, following in pairwise(chain(super().__iter__(), [_END])):
                wrapper.end_of_dataloader = following is _END
                yield batch
        finally:
            wrapper.end()
