"""Name a class, function or constant as "module:qualified.name", and find it again."""

import enum
import importlib
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np

from tune_resume.state.format.document import Node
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
    classes: dict[str, type] = {}
    queue = [object]
    while queue:
        for cls in type.__subclasses__(queue.pop()):
            if classes.get(key := class_name(cls)) is not cls:
                classes[key] = cls
                queue.append(cls)
    outer, _, member = name.rpartition(".")
    return classes.get(name, _attribute(classes[outer], member) if outer in classes else ABSENT)


def safe_to_build(nodes: list[Node], objects: list[Any], classes_of_rows: set[type]) -> dict[str, Any]:
    """What a checkpoint may name without being trusted: plain data, torch's layers, and what is in use."""
    classes = [dict, list, tuple, set, frozenset, int, float, types.SimpleNamespace, *classes_of_rows]
    classes += [Counter, OrderedDict, defaultdict, deque]
    classes += [np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64]
    if torch := sys.modules.get("torch"):
        classes += [torch.Tensor, torch.nn.Parameter]
        classes += [getattr(torch.nn.modules, name) for name in torch.nn.modules.__all__]
    found = {class_name(cls): cls for cls in classes}
    for node, obj in zip(nodes, objects, strict=True):
        if obj is not None and node["kind"] == "named":
            found[node["name"]] = obj
        elif obj is not None and node["kind"] not in ("left_out", "pickle", "owner", "actor"):
            found[class_name(type(obj))] = type(obj)
    return found
