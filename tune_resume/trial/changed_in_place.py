"""Notices an object that is not saved and that steps change in place, such as a replay memory.

It looks at samples only, and remembers only their lengths and hashes.
"""

import itertools
import os
import sys
import sysconfig
import time
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from tune_resume.check import names
from tune_resume.state import values
from tune_resume.state.handlers.attributes import get_attributes
from tune_resume.state.names import class_name, module_name
from tune_resume.state.registry import REGISTRY
from tune_resume.state.save.walk import Walk
from tune_resume.trial import frames, untracked_changes
from tune_resume.trial.frames import Variable
from tune_resume.trial.name_uses import Uses
from tune_resume.trial.untracked import is_optimizer_or_scheduler
from tune_resume.trial.untracked_changes import is_module, or_none

MAX_OBJECTS = 512  # for each variable
ITEMS_AT_EACH_END = 32  # of a container
ARRAY_SAMPLES = 4096
TENSOR_SAMPLES = 16
SHARE_OF_TIME = 0.01
_PYTHONS_OWN_LIBRARY = sysconfig.get_path("stdlib")
_CONTAINERS = (list, tuple, deque, set, dict)
# A library's other objects, such as a figure or a tokenizer, change without any effect on training.
_METHODS_OF_STATEFUL_CLASSES = ({"step"}, {"partial_fit"}, {"add", "sample"}, {"extend", "sample"})


class ChangesInPlace:
    def __init__(
        self,
        suspects: Mapping[Variable, Any],
        uses: Uses,
        walk: Callable[[], Walk],
        not_saved: Collection[str],
    ) -> None:
        self._uses = uses
        self._excused_attributes = {name.rpartition(".")[2] for name in not_saved if "." in name}
        self._steps, self._next_look_at = 0, 0.0
        self._passed: set[int] = set()  # the ids of what is saved, or has a warning of its own
        self._first_marks: dict[Variable, list[Any]] = {}
        suspects = {
            variable: value for variable, value in suspects.items() if or_none(partial(_can_change, value))
        }
        if not suspects:
            return
        saved = walk()
        self._passed = {*saved.numbers, *saved.packer.rows}
        for variable, value in frames.callers_variables():
            has_own_warning = or_none(partial(untracked_changes.is_watched, variable, value))
            if is_module(value) and variable.attribute is None:
                has_own_warning = False  # it has the same one, which misses writes through `.data`
            if has_own_warning or is_optimizer_or_scheduler(value) or str(variable) in not_saved:
                self._passed.add(id(value))
        for variable, value in suspects.items():
            or_none(partial(self._pass_views, value, saved))
            if mark := or_none(partial(self._mark, value)):
                self._first_marks[variable] = mark

    def forget(self, variable: Variable) -> None:
        self._first_marks.pop(variable, None)

    def new_warnings(self) -> list[str]:
        self._steps += 1
        started = time.perf_counter()
        is_power_of_two = self._steps.bit_count() == 1
        if not self._first_marks or not (is_power_of_two or started > self._next_look_at):
            return []
        changed = [
            variable
            for variable, first in self._first_marks.items()
            if or_none(partial(self._mark, variable.value())) not in (first, None, [])
        ]
        for variable in changed:
            del self._first_marks[variable]
        self._next_look_at = started + (time.perf_counter() - started) / SHARE_OF_TIME
        return [untracked_changes.warning_about(variable.name) for variable in changed]

    def _pass_views(self, value: Any, saved: Walk) -> None:
        """Such as the tensors of a tracked model's `state_dict()`."""
        for obj in self._sample(value):
            owner = obj
            while type(owner) is np.ndarray and owner.base is not None and id(owner) not in saved.numbers:
                owner = owner.base
            is_array = REGISTRY.for_type(type(owner)).array_library is not None
            if is_array and (id(owner) in saved.numbers or saved.shares_storage(owner)):
                self._passed.add(id(obj))

    def _mark(self, value: Any) -> list[Any]:
        """Changes when the object does. Empty if there is nothing to look at."""
        if not _can_change(value):
            return []
        return [_own_mark(obj) for obj in self._sample(value)]

    def _sample(self, value: Any) -> Iterator[Any]:
        queue, seen = [value], set()
        for obj in queue:  # the loop extends it
            if values.encode(obj) is not values.NOT_PLAIN:
                yield obj
            elif id(obj) not in seen and id(obj) not in self._passed:
                seen.add(id(obj))
                yield obj
                queue += self._children(obj)[: MAX_OBJECTS - len(queue)]

    def _children(self, obj: Any) -> list[Any]:
        if container_base(obj) is dict:
            items = first_and_last_items(obj)
            return [item for key, item in items if not (type(key) is str and names.holds_no_state(key))]
        if container_base(obj):
            return first_and_last_items(obj)
        if is_module(obj):
            return first_and_last_items([*obj.parameters(), *obj.buffers()])
        if untracked_changes.has_mark(obj) or not _has_state_in_attributes(type(obj)):
            return []
        return [item for name, item in get_attributes(obj).items() if self._may_carry_over(str(name))]

    def _may_carry_over(self, attribute: str) -> bool:
        is_excused = attribute in self._excused_attributes or names.holds_no_state(attribute)
        return not is_excused and not self._uses.is_set_before_each_read(f".{attribute}")


def _can_change(value: Any) -> bool:
    if values.encode(value) is not values.NOT_PLAIN:
        return False
    is_array = REGISTRY.for_type(type(value)).array_library is not None
    has_items = container_base(value) is not None or is_module(value)
    return is_array or has_items or _has_state_in_attributes(type(value))


def container_base(obj: Any) -> Any:
    return next((base for base in _CONTAINERS if issubclass(type(obj), base)), None)


def first_and_last_items(container: Any) -> list[Any]:
    """Of a dict, (key, value) pairs. None of a subclass's own code runs."""
    base = container_base(container)
    if base is dict:
        container = dict.items(container)
        base = type(container)
    if base.__len__(container) <= 2 * ITEMS_AT_EACH_END or not hasattr(base, "__reversed__"):
        return list(itertools.islice(base.__iter__(container), 2 * ITEMS_AT_EACH_END))
    ends = base.__iter__(container), base.__reversed__(container)
    return [item for end in ends for item in itertools.islice(end, ITEMS_AT_EACH_END)]


def _own_mark(obj: Any) -> Any:
    """What can change in an object, apart from the objects that it holds."""
    if (encoded := values.encode(obj)) is not values.NOT_PLAIN:
        return hash(repr(encoded))
    if base := container_base(obj):
        return base.__len__(obj)
    if type(obj) is np.ndarray:
        return obj.shape, hash(obj.flat[:: obj.size // ARRAY_SAMPLES + 1].tobytes())
    if untracked_changes.has_mark(obj) and not is_module(obj):
        return untracked_changes.mark_of(obj, ())()
    if REGISTRY.for_type(type(obj)).array_library:
        return or_none(partial(_mark_of_tensor, obj)) or id(obj)  # JAX's arrays can only be replaced
    return None


def _mark_of_tensor(tensor: Any) -> Any:
    """torch counts the changes that are made in place, except those made through `.data`."""
    is_ordinary = class_name(type(tensor)) in ("torch:Tensor", "torch.nn.parameter:Parameter")
    if not is_ordinary or not tensor.is_contiguous() or not tensor.untyped_storage().size():  # FSDP frees it
        return tensor._version, None
    return tensor._version, repr(tensor.detach().view(-1)[:TENSOR_SAMPLES].tolist())


def _has_state_in_attributes(cls: type) -> bool:
    is_ours = any(module_name(base).partition(".")[0] == "tune_resume" for base in cls.__mro__)
    if is_ours or REGISTRY.for_type(cls).stateless:
        return False
    methods = {name for base in cls.__mro__ for name, item in vars(base).items() if callable(item)}
    is_stateful = any(required <= methods for required in _METHODS_OF_STATEFUL_CLASSES)
    return is_stateful or cls in (SimpleNamespace, Namespace) or is_users_class(cls)


def is_users_class(cls: type) -> bool:
    """Whether it is defined outside Python's own library and the installed packages."""
    name = module_name(cls)
    if name == "__main__" or name not in sys.modules:
        return True
    file = getattr(sys.modules[name], "__file__", None)
    if not file or name.partition(".")[0] == "tune_resume":
        return False
    is_installed = bool({"site-packages", "dist-packages"} & set(file.split(os.sep)))
    return not is_installed and not file.startswith(_PYTHONS_OWN_LIBRARY)
