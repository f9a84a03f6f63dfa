"""The handler for a type that no registration names."""

import struct

from tune_resume.state.handlers.base import Handler
from tune_resume.state.handlers.containers import CONTAINERS
from tune_resume.state.handlers.objects import GETSTATE, OBJECT, PICKLE, STATE_DICT, slot_names


def default_handler(cls: type) -> Handler:
    for container in CONTAINERS:
        if issubclass(cls, container.base):
            is_namedtuple = hasattr(cls, "_fields")
            has_own_constructor = cls is not container.base and "__new__" in vars(cls) and not is_namedtuple
            return PICKLE if has_own_constructor or slot_names(cls) else container
    if _has_only_attributes(cls) and not _overrides(cls, "__reduce__", "__reduce_ex__"):
        return GETSTATE if _overrides(cls, "__getstate__", "__setstate__") else OBJECT
    return STATE_DICT if hasattr(cls, "load_state_dict") else PICKLE


def _has_only_attributes(cls: type) -> bool:
    """Whether an instance has no hidden fields, as an instance of a class written in C may have."""
    pointers = len(slot_names(cls))
    if cls.__dictoffset__ > 0:
        pointers += 1
    if cls.__weakrefoffset__ > 0:
        pointers += 1
    return (
        cls.__basicsize__ == object.__basicsize__ + pointers * struct.calcsize("P") and not cls.__itemsize__
    )


def _overrides(cls: type, *methods: str) -> bool:
    return any(getattr(cls, name, None) is not getattr(object, name, None) for name in methods)
