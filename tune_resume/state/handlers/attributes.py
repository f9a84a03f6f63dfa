"""Get and set an object's attributes, whether they are in its `__dict__` or in slots."""

import copyreg
from collections.abc import Iterable
from contextlib import suppress
from typing import Any


def slot_names(cls: type) -> list[str]:
    return copyreg._slotnames(cls)  # type: ignore[attr-defined]


def get_attributes(obj: Any) -> dict[str, Any]:
    attributes = dict(getattr(obj, "__dict__", ()))
    for name in slot_names(type(obj)):
        with suppress(AttributeError):  # a slot that is not set
            attributes[name] = object.__getattribute__(obj, name)
    return attributes


def set_attributes(obj: Any, attributes: dict[str, Any], delete: Iterable[str] = ()) -> None:
    """Bypasses `__setattr__`, with which frozen dataclasses and data loaders forbid changes."""
    slots = slot_names(type(obj))
    for name in delete:
        if name in slots:
            object.__delattr__(obj, name)
        else:
            del vars(obj)[name]
    for name, value in attributes.items():
        if name in slots:
            object.__setattr__(obj, name, value)
        else:
            vars(obj)[name] = value
