"""Name a class, function or constant as "module:qualified.name", and find it again by that name."""

import enum
import importlib
import sys
import types
from contextlib import suppress
from typing import Any


class _Absent:
    def __repr__(self) -> str:
        return "nothing"


ABSENT: Any = _Absent()  # "no value", where None is a value like any other

# The global random generators. An object that holds one must hold that same one after a restore.
_GLOBAL_RNGS = ("random:_inst", "numpy.random.mtrand:_rand", "torch:default_generator")
_CONSTANTS = {id(...): "builtins:Ellipsis", id(NotImplemented): "builtins:NotImplemented"}


def module_name(cls: Any) -> str:
    return str(getattr(cls, "__module__", "builtins"))  # a class written in C may have none


def class_name(cls: Any) -> str:
    return f"{module_name(cls)}:{cls.__qualname__}"


def singletons() -> dict[int, str]:
    """The names of the objects that exist once in a process, by id."""
    found = dict(_CONSTANTS)
    for name in _GLOBAL_RNGS:
        if (obj := _find_without_import(name)) is not ABSENT:
            found[id(obj)] = name
    return found


def name_of(obj: Any) -> str | None:
    if isinstance(obj, type):
        return class_name(obj)
    if isinstance(obj, types.ModuleType):
        return f"{obj.__name__}:"
    if isinstance(obj, enum.Enum):
        return f"{class_name(type(obj))}.{obj.name}" if obj.name in type(obj).__members__ else None
    module = getattr(obj, "__module__", None) or "numpy"  # older ufuncs name no module
    for attribute in ("__qualname__", "__name__"):
        name = f"{module}:{getattr(obj, attribute, '?')}"
        if _find_without_import(name) is obj:
            return name
    return singletons().get(id(obj))


def find(name: str) -> Any:
    """This imports the module, so the name must be trusted. Returns `ABSENT` if the name no longer exists."""
    with suppress(ImportError):
        importlib.import_module(name.partition(":")[0])
    found = _find_without_import(name)
    if found is not ABSENT:
        return found
    # Ray sends a script's classes to its workers by value, and local classes are in no module.
    classes = _all_classes()
    if name in classes:
        return classes[name]
    outer, _, member = name.rpartition(".")  # an enum's member
    return getattr(classes[outer], member, ABSENT) if outer in classes else ABSENT


def _find_without_import(name: str) -> Any:
    module, _, qualified_name = name.partition(":")
    found = sys.modules.get(module, ABSENT)
    for attribute in qualified_name.split("."):
        if attribute and found is not ABSENT:
            found = getattr(found, attribute, ABSENT)
    return found


def _all_classes() -> dict[str, type]:
    classes: dict[str, type] = {}
    stack = [object]
    while stack:
        for cls in type.__subclasses__(stack.pop()):
            name = class_name(cls)
            if classes.get(name) is not cls:
                classes[name] = cls
                stack.append(cls)
    return classes
