"""The public `batches`, and the iterator that it returns."""

import random
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tune_resume.data.cursor import Cursor
from tune_resume.data.dataset_state import reachable
from tune_resume.data.index_order import is_default_shuffle
from tune_resume.data.map_style import MapStyleReader
from tune_resume.data.reader import Reader
from tune_resume.data.replayed_stream import IterableDatasetReader, ReplayedStreamReader
from tune_resume.data.stateful_stream import StatefulStreamReader
from tune_resume.state.handlers.data_loaders import READ_BY_BATCHES
from tune_resume.state.loader_iterators import REPLAYED_BY_BATCHES
from tune_resume.state.names import class_name

_TORCH_LOADER = "torch.utils.data.dataloader:DataLoader"
_STATEFUL_LOADER = "torchdata.stateful_dataloader.stateful_dataloader:StatefulDataLoader"


def batches(loader: Iterable[Any]) -> "Batches":
    """An endless iterator over a data loader, which resumes in the middle of an epoch.

    Keep it on `self`, or give it to `loop.track`, and call `next` on it. A resumed run gets the batches of
    an unbroken one, with the same shuffling and random augmentation. Its attribute `epoch` counts from 0,
    and `set_epoch` is called for you on a sampler or dataset that has it.

    It takes one seed, now, from the loader's generator or else from torch's global one. Reading and
    resuming then leave the global generators alone.

    A map-style dataset resumes at once, and so does a `StatefulDataLoader` over an iterable dataset that
    has a `state_dict`. Any other stream is read again from the start of its epoch, with a warning.

    Args:
        loader: A `DataLoader`, also one from torchdata, accelerate or Fabric, or anything else that can be
            iterated more than once.

    Raises:
        TypeError: `loader` is an iterator, or cannot be iterated.
        ValueError: From `next`, if an epoch has no batches.
        CannotResume: From `next`, if a stream that is read again gives other data than before.

    Example:
        >>> import tune_resume
        >>> def train(steps):
        ...     loop = tune_resume.Loop("runs/by_steps")
        ...     batches = tune_resume.batches(["a", "b", "c"])
        ...     loop.track(batches=batches)
        ...     return [next(batches) for step in loop.steps(steps)]
        >>> train(2)
        ['a', 'b']
        >>> train(5)
        ['c', 'a', 'b']
    """
    can_be_iterated = isinstance(loader, Iterable) or hasattr(loader, "__getitem__")
    if isinstance(loader, Iterator) or not can_be_iterated:
        raise TypeError(
            f"batches() got a {type(loader).__qualname__}, but needs something that can be iterated once "
            "for each epoch. Pass the DataLoader itself, not iter(loader)."
        )
    return Batches(loader)


class Batches:
    _rest_of_epoch: Any = None  # a generator
    _finalizer: Any = None

    def __init__(self, loader: Any) -> None:
        self._set_loader(loader)
        self._seed = _draw_seed(self._reader.loader)
        self._cursor: Cursor | None = None  # until the first batch

    @property
    def epoch(self) -> int:
        """The epoch of the latest batch, counted from 0."""
        return self._cursor.epoch if self._cursor else 0

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> Any:
        if self._cursor is None:
            self._cursor = Cursor(self._seed)
        cursor = self._cursor
        while True:
            if self._rest_of_epoch is None:
                self._start_reading(cursor)
            try:
                batch = next(self._rest_of_epoch)
            except StopIteration:
                self._stop_reading()
                if cursor.position == 0:
                    raise ValueError(
                        f"The loader gave no batches in epoch {cursor.epoch}. Its dataset is empty, is "
                        "smaller than one batch with drop_last=True, or can be read only once."
                    ) from None
                cursor.epoch, cursor.position = cursor.epoch + 1, 0
            except BaseException:
                self._stop_reading()  # or the next call would take the error for the epoch's end
                raise
            else:
                return self._to_device(batch) if self._to_device else batch

    def restart_epoch(self) -> None:
        """Go back to the start of the current epoch, and ask the loader's sampler anew."""
        self._stop_reading()
        self._cursor = self._cursor and Cursor(self._seed, self._cursor.epoch)

    def __getstate__(self) -> dict[str, Any]:
        """The keys are stored in checkpoints. The loader is there for its dataset, sampler and generators."""
        cursor = self._cursor and vars(self._cursor) | {"notes": self._reader.notes_to_save(self._cursor)}
        return {"loader": self._loader, "seed": self._seed, "cursor": cursor}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._set_loader(state["loader"])
        self._seed = state["seed"]
        self._cursor = state["cursor"] and Cursor(**state["cursor"])

    def _set_loader(self, loader: Any) -> None:
        self._loader = loader
        inner, self._to_device = unwrap(loader)
        self._reader = choose_reader(inner)
        self._stop_reading()

    def _start_reading(self, cursor: Cursor) -> None:
        self._rest_of_epoch = self._reader.read_epoch(cursor)
        # If the garbage collector freed the workers' queues together with this object, they could not be
        # told to stop, and torch would wait five seconds for each. This keeps them until then.
        self._finalizer = weakref.finalize(self, self._rest_of_epoch.close)
        self._finalizer.atexit = False

    def _stop_reading(self) -> None:
        if self._finalizer:
            self._finalizer()
        self._rest_of_epoch = self._finalizer = None


def unwrap(loader: Any) -> tuple[Any, Callable[[Any], Any] | None]:
    """The loader inside Fabric's or accelerate's wrapper, and how the wrapper moves a batch to a device."""
    name = class_name(type(loader))
    if name.endswith(".wrappers:_FabricDataLoader"):
        move = sys.modules[type(loader).__module__].move_data_to_device
        return loader._dataloader, loader.device and (lambda batch: move(batch, loader.device))
    if name in ("accelerate.data_loader:DataLoaderShard", "accelerate.data_loader:DataLoaderDispatcher"):
        from accelerate import PartialState
        from accelerate.utils import send_to_device

        # With several processes the wrapper keeps them in step, so it must do the reading.
        if PartialState().num_processes == 1 and not loader.skip_batches:
            device = PartialState().device if name.endswith("Dispatcher") else loader.device
            return loader.base_dataloader, device and (lambda batch: send_to_device(batch, device))
    return loader, None


def choose_reader(loader: Any) -> Reader:
    # A subclass with an `__iter__` of its own may do anything, so it is only iterated.
    iterating_class = next((cls for cls in type(loader).__mro__ if "__iter__" in vars(cls)), object)
    if class_name(iterating_class) not in (_TORCH_LOADER, _STATEFUL_LOADER):
        if getattr(loader, "persistent_workers", False):
            raise ValueError(
                f"batches() cannot reach the persistent workers of a {type(loader).__qualname__}, which has "
                "its own __iter__. Set persistent_workers=False."
            )
        REPLAYED_BY_BATCHES.update(filter(_is_torch_loader, reachable({"loader": loader}).values()))
        return ReplayedStreamReader(loader)

    from torch.utils.data import IterableDataset

    READ_BY_BATCHES.add(loader)
    if not isinstance(loader.dataset, IterableDataset):
        return MapStyleReader(loader)
    if class_name(iterating_class) == _STATEFUL_LOADER and hasattr(loader.dataset, "load_state_dict"):
        return StatefulStreamReader(loader)
    return IterableDatasetReader(loader)


def _is_torch_loader(obj: Any) -> bool:
    return _TORCH_LOADER in map(class_name, type(obj).__mro__)


def _draw_seed(loader: Any) -> int:
    torch = sys.modules.get("torch")
    if torch is None:
        return random.getrandbits(62)
    generator = None
    if _is_torch_loader(loader):
        generator = loader.generator
        if is_default_shuffle(loader):  # then its sampler is not run, and this seed decides the order
            generator = loader.batch_sampler.sampler.generator
    return int(torch.randint(2**62, (), generator=generator, device=generator.device if generator else "cpu"))
