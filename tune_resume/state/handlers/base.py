"""The interface between the save and restore code and the handler of one type of object.

A handler imports its library inside its methods only, so that every handler loads without it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from tune_resume.state.arrays.base import Array, ArrayLibrary
from tune_resume.state.format.document import Node
from tune_resume.state.gradients import Leftovers
from tune_resume.state.names import ABSENT, class_name

# What an object holds, by label. A label is the end of a path: ".name" for an attribute or a string key,
# "[3]" for an item, or ":maxlen" for something that has no name of its own.
Parts = dict[str, Any]
Columns = Sequence[list[Any]]  # a container's items; for a dict, its keys and then its values


class CannotSave(Exception):
    """Its message completes the sentence "<attribute> ...": why it cannot be saved, and what to do."""


class SaveContext(Protocol):
    """What a handler may ask during a save."""

    at_setup: bool  # this is the walk right after `setup`
    memo: dict[int, Any]  # a handler's own notes by object id, kept from one walk to the next
    leftovers: Leftovers  # decides which used gradients to save, once the walk has met everything
    kept_out_of_pickles: set[int]  # ids of objects that need a node of their own, to be restored in place

    def handler_for(self, obj: Any) -> Handler:
        """By type alone, before `refine`."""

    def is_from_setup(self, obj: Any) -> bool: ...

    def setup_handler(self, obj: Any) -> Handler | None:
        """The handler that saved the object right after `setup`, if one did."""

    def is_known(self, obj: Any) -> bool:
        """Whether the object has a node of its own, in this walk or in the one after `setup`."""

    def is_in_column(self, obj: Any) -> bool:
        """Whether the object was stored as an item of a long container."""

    def shares_storage(self, array: Array) -> bool:
        """Whether an array that is already being saved uses the same allocation."""

    def is_saved(self, node: Node, label: str) -> bool:
        """False if the user listed this part in `not_saved`."""

    def owns_actor(self, handle: Any) -> bool: ...


class RestoreMode(Protocol):
    """How resuming and `load` differ, as far as a handler has to know."""

    is_partial: bool  # only some of the saved objects are restored
    keeps_live_arrays: bool  # a live array keeps its dtype and its memory, and only its values change
    expects_same_setup: bool  # `setup` should have built what it built before the save


class RestoreContext(Protocol):
    """One saved node during a restore."""

    node: Node
    mode: RestoreMode

    @property
    def live(self) -> Any:
        """The object to restore in place, or `ABSENT`."""

    def keeps_class(self) -> bool:
        """Whether there is a live object, and training did not change its class."""


class PrepareContext(RestoreContext, Protocol):
    """What a handler may do before any object is changed."""

    def other(self, number: int) -> PrepareContext:
        """The context of another saved node."""

    def restore_into(self, obj: Any) -> None:
        """Make `obj` the live object, unless there is one already."""

    def setup_nodes(self) -> tuple[Node, Node]:
        """The object as `setup` built it before the save, and as it builds it now."""

    def require_name(self, name: str) -> Any:
        """Look up a class or function. If that fails, report it and return `ABSENT`."""

    def require_trust(self, reason: str) -> bool:
        """Report a problem, and return False, unless the checkpoint may run code."""

    def add_problem(self, text: str) -> None:
        """The restore will fail with a `StateMismatch` that lists this."""

    def add_unmatched(self, path: str, how: str, description: str) -> None:
        """Report a part as "missing" or "unexpected", unless it is in `allow_missing`."""

    def add_warning(self, text: str) -> None: ...


class BuildContext(RestoreContext, Protocol):
    """What a handler may use to create an object."""

    owner: Any  # the trainable, loop or actor whose state this is
    memo: dict[int, Any]  # as in `SaveContext`

    def saved_class(self) -> Any: ...

    def resolved(self, name: str) -> Any:
        """What `require_name` found."""

    def read(self, into: np.ndarray | None = None) -> np.ndarray:
        """The bytes of the node's array. `into` is flat bytes, or has the array's shape, with any strides."""

    def read_later(self, into: np.ndarray) -> None:
        """Faster than `read`. The bytes arrive before any `fill` is called."""

    def read_array(self, index: int, into: np.ndarray) -> None:
        """For a node that has several arrays."""

    def live_object(self, number: int) -> Any:
        """What another saved node is restored into, or `ABSENT`."""

    def view_base(self) -> Array:
        """The restored array that this one is a view of. Only for a node that has "view"."""

    def columns(self) -> Columns:
        """Empty unless the node is a long container."""

    def stopped_being_view(self) -> bool:
        """Whether the live array shares memory with another, but the saved one no longer did."""

    def device_for(self, saved_device: str) -> str:
        """Where a tensor of this node belongs now. This machine may lack that device."""

    def changed_device(self) -> bool:
        """Whether training moved the array to another device. `describe` must have set `node["device"]`."""


class Handler:
    """Saves and restores one type of object.

    A save calls `refine` and `describe`. A restore calls `prepare` on every node, then `create`, then
    `fill`. Since all objects exist before any is filled, cycles need no special care. An object that
    needs its parts in order to exist sets `built_from_parts`, and gets `construct` in place of the last two.
    """

    # Traits. The save and restore code asks these, and never compares `kind` with a name.
    stores_class = True  # the node records the class, which `prepare` looks up and old checkpoints match by
    built_from_parts = False
    restores_in_place = True  # if False, `load` and `Loop` take it only inside a container
    restore_order = 0  # `prepare` is called on lower numbers first
    match_priority = 0  # the highest wins when several of a class's bases are registered by name
    is_stored = True  # its kind appears in checkpoints; not if `refine` always picks another
    array_library: ArrayLibrary | None = None  # set if the object is itself an array
    stateless = False  # it is found again in the new process, and not saved
    holds_weights = False  # it is an error if only the checkpoint, or only the code, has it
    releasable = False  # once training drops setup's object, stop holding it in memory
    is_model = False  # arrays are named after it, and it is compared by its parts and not by its class
    is_container = False
    is_mapping = False
    is_tuple = False
    is_plain_object = False
    is_pickle = False
    is_actor = False
    is_code = False
    is_rng = False
    is_dataset = False
    hashes_items = False  # its items must be complete before it is filled
    never_pickled = False  # inside a pickled object, it is stored as a reference to its own node
    tied_to_device = False  # its own pickle would open only on the same device
    converts_dtype = False  # `load` may convert it to the live array's dtype
    builds_lazily = False  # it may lack its weights until `prepare` has built it
    matched_by_owner = False  # `load` leaves it to the `prepare` of the object that holds it
    has_settings = False  # under `load`, plain values that training did not change stay the caller's
    code_defines_parts = False  # the code decides which parts it has, and their order
    is_generic = False  # it assumes nothing of the class, so it can stand in for the class's usual handler
    may_use_state_dict = False  # if a part cannot be saved, the class's `state_dict` is used instead
    needs_registration = False  # only a process that has called `register` can restore it
    older_kinds: tuple[str, ...] = ()  # what earlier releases stored the same objects as
    class_may_change = False  # training may assign to its `__class__`

    def __init__(self, kind: str) -> None:
        self.kind = kind  # stored in checkpoints, so it can never change

    def for_class(self, cls: type, matched: type) -> Handler:
        """The handler for `cls`, whose base `matched` is registered to this one by name."""
        return self

    # Saving

    def refine(self, obj: Any, from_setup: bool, context: SaveContext) -> Handler:
        """The handler to use, where the type alone does not decide. May raise `CannotSave`."""
        return self

    def parts(self, obj: Any) -> Parts:
        return {}

    def describe(self, obj: Any, node: Node, context: SaveContext) -> tuple[Parts, list[Array]]:
        """Add to the node what `create` needs. Returns the object's parts and its own arrays."""
        return self.parts(obj), []

    def optional_labels(self, node: Node) -> list[str]:
        """The parts that are left out, and not refused, if they cannot be saved."""
        return []

    def children(self, obj: Any) -> list[Any]:
        """What to look at inside an object that is not saved. See `sampling.py`."""
        return []

    def column_key(self, obj: Any, context: SaveContext) -> tuple[Any, ...] | None:
        """Equal for items of a long container that can share a column. It starts with the column's form."""
        return None

    def pickle_by_reference(self, obj: Any, context: SaveContext) -> bool:
        """Whether a pickle that contains `obj` must refer to it, and not hold a copy."""
        is_held_elsewhere = context.is_known(obj) or context.is_in_column(obj)
        return self.never_pickled or is_held_elsewhere or id(obj) in context.kept_out_of_pickles

    # Matching saved objects with live ones

    def can_pair(self, saved: Node, live: Node) -> bool:
        return True

    def wrapped_model(self, node: Node) -> int | None:
        """The node of the model inside, if this object only wraps one."""
        return None

    def is_weight(self, node: Node) -> bool:
        """A weight comes from the checkpoint even if a new config initializes it differently.

        This is about one array, such as a model's parameter. `holds_weights` is true of every array.
        """
        return False

    def load_skips(self, label: str) -> bool:
        """Whether `load` leaves this part as the caller has it."""
        return False

    def safe_classes(self) -> Iterable[type]:
        """Classes that even an untrusted checkpoint may create."""
        return ()

    def safe_name(self, obj: Any, node: Node) -> tuple[str, Any] | None:
        """The name and class that `load` may use without `allow_pickle`, since `obj` has that class."""
        return class_name(type(obj)), type(obj)

    # Restoring

    def prepare(self, context: PrepareContext) -> None:
        """Look up what `create` will need, and report what is wrong."""
        if self.stores_class and not context.keeps_class():
            context.require_name(context.node["class"])

    def create(self, context: BuildContext) -> Any:
        return self.empty(context.saved_class()) if context.live is ABSENT else context.live

    def empty(self, cls: Any) -> Any:
        return object.__new__(cls)

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        pass

    def construct(self, parts: Parts, context: BuildContext) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class Registration:
    """A handler and the types that it is for. The three ways to match are tried in this order."""

    handler: Handler
    exact_types: Sequence[type] = ()
    base_classes: Sequence[type] = ()
    # Of any base, so that nothing is imported: "<top package>.<class>", or "<module>.<class>" where a
    # user's own package could have the library's name.
    class_names: Sequence[str] = ()


def to_parts(attributes: Mapping[str, Any], prefix: str = ".") -> Parts:
    return {prefix + name: value for name, value in attributes.items()}


def from_parts(parts: Parts, prefix: str = ".") -> dict[str, Any]:
    """The parts whose labels start with the one-character `prefix`, without it."""
    return {label[1:]: value for label, value in parts.items() if label[0] == prefix}


def same_objects(first: Iterable[Any], second: Iterable[Any]) -> bool:
    return list(map(id, first)) == list(map(id, second))
