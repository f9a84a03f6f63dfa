"""Name a class, function or constant as "module:qualified.name", and find it again."""

import enum
import importlib
import sys
import types
from contextlib import suppress
from functools import reduce
from typing import Any

from tune_resume.state.kinds.base import ABSENT, class_name

# The global generators. An object that holds one must still hold that very one after a restore.
_SINGLETONS = ("random:_inst", "numpy.random.mtrand:_rand", "torch:default_generator")
_CONSTANTS = {id(...): "builtins:Ellipsis", id(NotImplemented): "builtins:NotImplemented"}


def _attribute(start: Any, dotted: str) -> Any:
    try:
        return reduce(getattr, filter(None, dotted.split(".")), start)
    except AttributeError:
        return ABSENT


def _loaded(name: str) -> Any:
    module, _, qualified = name.partition(":")
    return _attribute(sys.modules[module], qualified) if module in sys.modules else ABSENT


def singletons() -> dict[int, str]:
    return {id(obj): name for name in _SINGLETONS if (obj := _loaded(name)) is not ABSENT} | _CONSTANTS


def name_of(obj: Any) -> str | None:
    if isinstance(obj, type):
        return class_name(obj)
    if isinstance(obj, types.ModuleType):
        return f"{obj.__name__}:"
    if isinstance(obj, enum.Enum):
        return f"{class_name(type(obj))}.{obj.name}" if obj.name in type(obj).__members__ else None
    module = getattr(obj, "__module__", None) or "numpy"  # older ufuncs name no module
    for attribute in ("__qualname__", "__name__"):
        if _loaded(name := f"{module}:{getattr(obj, attribute, '?')}") is obj:
            return name
    return singletons().get(id(obj))


def find(name: str) -> Any:
    """Imports, so the name must be trusted. `ABSENT` if the code no longer has it."""
    module, _, qualified = name.partition(":")
    with suppress(ImportError):
        importlib.import_module(module)
    if (found := _loaded(name)) is not ABSENT:
        return found
    # Ray sends a script's classes to its workers by value, and local classes are in no module.
    classes, queue = {}, [object]
    while queue:
        for cls in type.__subclasses__(queue.pop()):
            if classes.get(key := class_name(cls)) is not cls:
                classes[key] = cls
                queue.append(cls)
    outer, _, member = name.rpartition(".")
    return classes.get(name, _attribute(classes[outer], member) if outer in classes else ABSENT)
