"""Check that a record read from a file has the types that its dataclass declares.

A valid checksum only shows that a record is as it was written. Another program may have written it.
"""

from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from tune_resume.audit.read.files import Malformed

_MAX_NUMBER = 1e300  # JSON allows integers that are too large to convert to a float
_JSON_TYPES: set[type] = {NoneType, bool, int, float, str, list, dict}


def check_field_types(record: Any) -> None:
    """Raises `Malformed` for the first field of the wrong type. It does not look inside containers."""
    record_type: type = type(record)
    types_by_field = _types_by_field(record_type)
    for name, value in vars(record).items():
        expected, found = types_by_field[name], type(value)
        if found is not int and found in expected:  # an int's size is checked below
            continue
        # Any finite number will do for a numeric field: users write max_t=81.0, too.
        if found in (int, float) and int in expected and abs(value) < _MAX_NUMBER:
            continue
        raise Malformed(f"has an invalid value in its field {name!r}")


@cache
def _types_by_field(record_type: type) -> dict[str, set[type]]:
    return {name: _allowed_types(annotation) for name, annotation in get_type_hints(record_type).items()}


def _allowed_types(annotation: Any) -> set[type]:
    origin = get_origin(annotation)
    if origin in (Union, UnionType):
        return {allowed for alternative in get_args(annotation) for allowed in _allowed_types(alternative)}
    if origin is Literal:
        return {type(choice) for choice in get_args(annotation)}
    if annotation is float:
        return {int, float}
    if annotation is bool or annotation is Any:  # any value can be taken as true or false
        return _JSON_TYPES
    return {origin or annotation}
