"""Notice a torch data loader that is in the middle of an epoch when the state is saved.

A loader does not know its iterators, so the first time that a loader is saved, a process-wide hook starts
to list them.
"""

import functools
import gc
import inspect
import sys
import types
import weakref
from dataclasses import dataclass, field
from typing import Any

# What the next step does with a half-read iterator. These words are stored in checkpoints.
CONTINUES = "continues"
RESTARTS = "restarts"
UNKNOWN = "unknown"


@dataclass
class _Sighting:
    iterator: weakref.ref
    attributes: dict[str, Any]  # these outlive the iterator, and show whether it was read any further
    batches_read: int
    guess: str | None  # None unless it is half read


@dataclass
class _History:
    sightings: list[_Sighting] = field(default_factory=list)
    habit: str | None = None  # what a step has been seen to do


REPLAYED_BY_BATCHES: weakref.WeakSet[Any] = weakref.WeakSet()  # it finds its place in these again
_iterators: weakref.WeakSet[Any] = weakref.WeakSet()
_histories: weakref.WeakKeyDictionary[Any, _History] = weakref.WeakKeyDictionary()


def observe(loader: Any, at_setup: bool) -> str | None:
    """Call this at every save. None if the program is not in the middle of reading the loader."""
    if loader in REPLAYED_BY_BATCHES:
        return None
    _install_hook()
    history = _histories.setdefault(loader, _History())
    for earlier in history.sightings:
        if earlier.attributes["_num_yielded"] != earlier.batches_read:
            history.habit = CONTINUES
        elif earlier.guess and earlier.iterator() is None and history.habit is None:
            history.habit = RESTARTS

    guesses = {
        earlier.iterator: earlier.guess for earlier in history.sightings if earlier.iterator() is not None
    }
    history.sightings = []
    for reference in _held_iterators(loader):
        if reference in guesses:
            guess = guesses[reference]
        elif at_setup or _is_exhausted(reference()):  # `setup` may only have looked at one batch
            guess = None
        else:
            guess = history.habit or (CONTINUES if _is_inside_generator(reference()) else UNKNOWN)
        attributes = vars(reference())
        history.sightings.append(_Sighting(reference, attributes, attributes["_num_yielded"], guess))

    if history.sightings and history.habit == CONTINUES:
        return CONTINUES
    return next((history.habit or seen.guess for seen in history.sightings if seen.guess), None)


def note_restore(loader: Any, reading: str | None) -> None:
    """A restore moves iterators, which says nothing about what steps do."""
    history = _histories[loader] = _History(habit=None if reading == UNKNOWN else reading)
    for reference in _held_iterators(loader):
        attributes = vars(reference())
        guess = reading if reference() is loader._iterator else None
        history.sightings.append(_Sighting(reference, attributes, attributes["_num_yielded"], guess))


def loader_of(iterator: Any) -> Any:
    """The `StatefulDataLoader` whose latest iterator this is, among those that are saved. Or None."""
    return next((loader for loader in _histories if loader._iterator is iterator), None)


def is_latest_iterator_held(loader: Any) -> bool:
    """Whether anything but the loader itself refers to the iterator that it keeps."""
    return loader._iterator is not None and sys.getrefcount(loader._iterator) > 2  # one is the argument


def _held_iterators(loader: Any) -> list[weakref.ref]:
    references = [weakref.ref(it) for it in _iterators if it._index_sampler is loader._index_sampler]
    if is_latest_iterator_held(loader):
        return references
    return [reference for reference in references if reference() is not loader._iterator]


def _is_exhausted(iterator: Any) -> bool:
    if hasattr(iterator, "_finished"):  # torchdata's
        return bool(iterator._finished)
    try:
        return iterator._num_yielded >= len(iterator)
    except TypeError:  # a stream has no length
        return False


def _is_inside_generator(iterator: Any) -> bool:
    """As with `while True: yield from loader`. It searches all objects, so it is called only at first."""
    for holder in gc.get_referrers(iterator):
        is_frame = isinstance(holder, types.FrameType)  # in Python 3.10
        if inspect.isgenerator(holder) or (is_frame and holder.f_code.co_flags & inspect.CO_GENERATOR):
            return True
    return False


@functools.cache
def _install_hook() -> None:
    from torch.utils.data.dataloader import _BaseDataLoaderIter

    initialize = _BaseDataLoaderIter.__init__

    @functools.wraps(initialize)
    def initialize_and_list(iterator: Any, *arguments: Any, **keywords: Any) -> None:
        initialize(iterator, *arguments, **keywords)
        _iterators.add(iterator)

    _BaseDataLoaderIter.__init__ = initialize_and_list
    for obj in gc.get_objects():  # those that exist already
        if issubclass(type(obj), _BaseDataLoaderIter) and "_num_yielded" in vars(obj):
            _iterators.add(obj)
