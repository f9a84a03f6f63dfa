"""The handler for a type that no registration names."""

import copyreg

from tune_resume.state.handlers.attributes import slot_names
from tune_resume.state.handlers.base import Handler
from tune_resume.state.handlers.containers import CONTAINERS
from tune_resume.state.handlers.getstate import GETSTATE
from tune_resume.state.handlers.in_place import has_only_attributes
from tune_resume.state.handlers.objects import COPYREG, OBJECT, PICKLE, STATE_DICT


def default_handler(cls: type) -> Handler:
    for container in CONTAINERS:
        if issubclass(cls, container.base):
            is_namedtuple = hasattr(cls, "_fields")
            has_own_constructor = cls is not container.base and "__new__" in vars(cls) and not is_namedtuple
            return PICKLE if has_own_constructor or slot_names(cls) else container
    if has_only_attributes(cls) and not _overrides(cls, "__reduce__", "__reduce_ex__"):
        if cls in copyreg.dispatch_table:
            return COPYREG
        return GETSTATE if _overrides(cls, "__getstate__", "__setstate__") else OBJECT
    return STATE_DICT if hasattr(cls, "load_state_dict") else PICKLE


def _overrides(cls: type, *methods: str) -> bool:
    return any(getattr(cls, name, None) is not getattr(object, name, None) for name in methods)
