"""Move the state of an object that was just unpickled into the one that `setup` built."""

import array
import struct
import sys
import weakref
from typing import Any

import numpy as np

from tune_resume.state.handlers.attributes import get_attributes, set_attributes, slot_names


def has_only_attributes(cls: type) -> bool:
    """Whether an instance has no hidden fields, as an instance of a class written in C may have."""
    pointers = len(slot_names(cls))
    if cls.__dictoffset__ > 0:
        pointers += 1
    if cls.__weakrefoffset__ > 0:
        pointers += 1
    return (
        cls.__basicsize__ == object.__basicsize__ + pointers * struct.calcsize("P") and not cls.__itemsize__
    )


def other_references(holder: list[Any]) -> int:
    """How many references the list's only item has, besides the list's own."""
    alone = [object()]
    return sys.getrefcount(holder[0]) - sys.getrefcount(alone[0])


def move_state(unpickled: list[Any], live: Any) -> bool:
    """False, with nothing changed, if it cannot be done. Only the list may hold the unpickled object."""
    is_referred_to = other_references(unpickled) > 0 or weakref.getweakrefcount(unpickled[0]) > 0
    (saved,) = unpickled
    if type(saved) is not type(live) or is_referred_to:  # such as by its own parts
        return False
    if isinstance(live, np.ndarray):
        if (live.shape, live.dtype) != (saved.shape, saved.dtype) or not live.flags.writeable:
            return False
        np.copyto(np.asarray(live), np.asarray(saved))
        # NumPy's pickle drops a subclass's attributes, which then come back as None or not at all.
        attributes = {name: value for name, value in get_attributes(saved).items() if value is not None}
        set_attributes(live, attributes)
    elif type(live) is array.array and live.typecode == saved.typecode:
        live[:] = saved
    elif has_only_attributes(type(live)):
        # Swapped, so that the discarded object's `__del__` frees the old handles and not the new ones.
        old, new = get_attributes(live), get_attributes(saved)
        set_attributes(live, new, delete=old)
        set_attributes(saved, old, delete=new)
    else:
        return False
    return True
