"""torch's and torchdata's data loaders, and the iterator that `tune_resume.batches` returns."""

import weakref
from typing import Any

import numpy as np

from tune_resume.log import logger
from tune_resume.state import loader_iterators, rng
from tune_resume.state.arrays.base import Array
from tune_resume.state.format.document import Node
from tune_resume.state.handlers.attributes import get_attributes
from tune_resume.state.handlers.base import (
    BuildContext,
    CannotSave,
    Handler,
    Parts,
    PrepareContext,
    Registration,
    SaveContext,
    from_parts,
    to_parts,
)
from tune_resume.state.handlers.objects import (
    PICKLE,
    STATE_DICT,
    ObjectHandler,
    StateMethodsHandler,
)
from tune_resume.state.handlers.sampling import MAX_QUEUED, SAMPLES_PER_OBJECT, children
from tune_resume.state.loader_iterators import CONTINUES, UNKNOWN
from tune_resume.state.names import ABSENT

USE_BATCHES = "Read it through tune_resume.batches(loader), and save that"

READ_BY_BATCHES: weakref.WeakSet[Any] = weakref.WeakSet()  # it takes their settings, and never iterates them
_warned: weakref.WeakSet[Any] = weakref.WeakSet()


def note_reading(loader: Any, node: Node, context: SaveContext) -> None:
    """Record in the node if the loader is in the middle of an epoch."""
    if reading := loader_iterators.observe(loader, context.at_setup):
        node["reading"] = reading


def warn_if_half_read(loader: Any, node: Node) -> None:
    """Tell the user at the first such save, and not days later at the resume."""
    if node.get("reading") == CONTINUES and loader not in _warned:
        _warned.add(loader)
        logger.warning("This run will not be able to resume: %s.", _half_read(node))


def refuse_if_half_read(context: PrepareContext) -> None:
    if context.node.get("reading") == CONTINUES and not context.mode.is_partial:
        context.add_problem(f"half read: {_half_read(context.node)}")
    _warn_if_unknown(context, "starts a new epoch")


def _half_read(node: Node) -> str:
    return f"{node['path']} was saved in the middle of an epoch, and its place is not saved. {USE_BATCHES}"


def _warn_if_unknown(context: PrepareContext, outcome: str) -> None:
    if context.node.get("reading") == UNKNOWN and not context.mode.is_partial:
        context.add_warning(
            f"{context.node['path']} was saved in the middle of an epoch, too early to see whether the next "
            f"step continues that epoch. It {outcome}, which may not be what an unbroken run does. "
            f"{USE_BATCHES}."
        )


class DataLoaderHandler(ObjectHandler):
    older_kinds = ("object",)
    is_generic = False
    may_use_state_dict = False

    def refine(self, obj: Any, from_setup: bool, context: SaveContext) -> Handler:
        if obj in READ_BY_BATCHES and obj._iterator is None:
            return self
        if hasattr(obj, "next_iter_state"):
            return STATEFUL_LOADER if from_setup else PICKLE
        if hasattr(obj, "load_state_dict"):
            return STATE_DICT.refine(obj, from_setup, context)
        if obj.persistent_workers:
            raise CannotSave(
                "has persistent_workers=True, and the random generators inside its workers cannot be saved. "
                f"{USE_BATCHES}. Or set persistent_workers=False"
            )
        return self

    def column_key(self, obj: Any, context: SaveContext) -> None:
        return None

    def children(self, obj: Any) -> list[Any]:
        return []

    def describe(self, obj: Any, node: Node, context: SaveContext) -> tuple[Parts, list[Array]]:
        note_reading(obj, node, context)
        warn_if_half_read(obj, node)
        return super().describe(obj, node, context)

    def prepare(self, context: PrepareContext) -> None:
        super().prepare(context)
        refuse_if_half_read(context)

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        super().fill(obj, parts, node)
        loader_iterators.note_restore(obj, node.get("reading"))


class StatefulLoaderHandler(Handler):
    """torchdata's `load_state_dict` only takes effect at the next `iter`, which draws a seed as well.

    So the iterator is made during the restore, before the global generators are set.
    """

    older_kinds = ("state_dict", "loader")

    def parts(self, obj: Any) -> Parts:
        inputs = {"dataset": obj.dataset, "collate_fn": obj.collate_fn, "generator": obj.generator}
        return to_parts(obj.state_dict()) | to_parts(inputs, ":")

    def describe(self, obj: Any, node: Node, context: SaveContext) -> tuple[Parts, list[Array]]:
        parts = self.parts(obj)  # first, since `state_dict` makes an iterator if there is none
        note_reading(obj, node, context)
        node["is_unread"] = obj._initial_iter_for_state_dict
        workers_go_on = obj.persistent_workers or node.get("reading") in (CONTINUES, UNKNOWN)
        if obj.num_workers and workers_go_on and not context.at_setup:
            node["workers_have_generators"] = _holds_generator([obj.dataset, obj.collate_fn], context)
        return parts, []

    def prepare(self, context: PrepareContext) -> None:
        node = context.node
        if context.live is ABSENT:
            context.add_problem(f"unexpected: {node['path']} needs a StatefulDataLoader to be restored into")
            return
        _warn_if_unknown(context, "continues")
        if "workers_have_generators" not in node or context.mode.is_partial:
            return
        is_random = node["workers_have_generators"] or _draws_random_numbers(context.live)
        lost = f"the random generators inside the workers of {node['path']} are not saved"
        if is_random:
            context.add_problem(f"half read: {lost}, and its dataset uses them. {USE_BATCHES}")
        elif is_random is None:
            context.add_warning(
                f"If its dataset draws random numbers, they will differ: {lost}. {USE_BATCHES}."
            )

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        continues = node.get("reading") in (CONTINUES, UNKNOWN)
        users_iterator = (
            obj._iterator if continues and loader_iterators.is_latest_iterator_held(obj) else None
        )
        generator_state = obj.generator and obj.generator.get_state()

        obj.load_state_dict(from_parts(parts))
        if users_iterator is None:
            obj.state_dict()  # makes the iterator
            # True makes the next `iter` return this iterator, instead of starting an epoch.
            obj._initial_iter_for_state_dict = continues or node["is_unread"]
        else:
            if obj.num_workers:
                users_iterator._shutdown_workers()
            users_iterator.__init__(obj, obj.next_iter_state)
            obj._iterator, obj.next_iter_state = users_iterator, None

        if obj.generator:
            obj.generator.set_state(generator_state)
        loader_iterators.note_restore(obj, node.get("reading"))


def _holds_generator(objects: list[Any], context: SaveContext) -> bool:
    for obj in objects:  # the loop extends it
        handler = context.handler_for(obj)
        if handler.is_rng:
            return True
        if len(objects) < MAX_QUEUED:
            held = list(get_attributes(obj).values()) if handler.is_dataset else children(obj, context)
            objects += held[:SAMPLES_PER_OBJECT]
    return False


def _draws_random_numbers(loader: Any) -> bool | None:
    """Whether loading the first row uses a global generator. None if that cannot be tried here."""
    import torch

    if isinstance(loader.dataset, torch.utils.data.IterableDataset) or loader.worker_init_fn:
        return None
    before = rng.get_rng_state()
    try:
        row = loader.dataset[0]
        loader.collate_fn(row if loader.batch_sampler is None else [row])
        after = rng.get_rng_state()
    except (LookupError, TypeError):  # its keys are not numbers
        return None
    finally:
        rng.set_rng_state(before)
    return not (
        np.array_equal(before["python"][1], after["python"][1])
        and before["numpy"]["state"]["pos"] == after["numpy"]["state"]["pos"]
        and torch.equal(before["torch"], after["torch"])
    )


class StatefulIteratorHandler(Handler):
    """The iterator of a `StatefulDataLoader`. The loader's handler restores it."""

    stores_class = False
    built_from_parts = True
    match_priority = 3  # above the refusal of torch's iterators

    def parts(self, obj: Any) -> Parts:
        loader = loader_iterators.loader_of(obj)
        if loader is None:
            raise CannotSave(f"is an iterator whose loader is not saved, or has a newer one. {USE_BATCHES}")
        return {":loader": loader}

    def construct(self, parts: Parts, context: BuildContext) -> Any:
        loader = parts[":loader"]
        loader._initial_iter_for_state_dict = False
        return loader._iterator


class BatchesHandler(StateMethodsHandler):
    releasable = True  # so that its workers end
    never_pickled = True


STATEFUL_LOADER = StatefulLoaderHandler("stateful_loader")

REGISTRATIONS = [
    Registration(DataLoaderHandler("loader"), class_names=["torch.DataLoader"]),
    Registration(STATEFUL_LOADER),
    Registration(
        StatefulIteratorHandler("stateful_iterator"), class_names=["torchdata._StatefulBaseDataLoaderIter"]
    ),
    Registration(
        BatchesHandler("batches", "__getstate__", "__setstate__"), class_names=["tune_resume.Batches"]
    ),
]
