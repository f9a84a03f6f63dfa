"""One-line JSON objects that carry their own checksum and format version."""

import json
import math
from collections.abc import Mapping
from typing import Any

import xxhash

from tune_resume.errors import UnsupportedVersion

LISTED_ITEMS = 10_000


class ChecksumError(ValueError):
    """The bytes are not a record as it was written."""


def _checksum(body: Mapping[str, Any]) -> str:
    # Over the values, not the bytes, so line ends and indentation do not matter. Fixed for all formats.
    return xxhash.xxh3_64_hexdigest(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())


def encode_record(body: Mapping[str, Any], version: int) -> bytes:
    """`body` must be plain JSON data; see `to_json`."""
    record = {"format": version, **body}
    return json.dumps({**record, "checksum": _checksum(record)}, separators=(",", ":")).encode()


def decode_record(data: bytes, newest_version: int, what: object) -> dict[str, Any]:
    """The body. The checksum comes first, so that a flipped version digit counts as damage."""
    try:
        record = json.loads(data)
        intact = isinstance(record, dict) and record.pop("checksum", None) == _checksum(record)
    except (ValueError, RecursionError) as error:
        raise ChecksumError("is not whole JSON") from error
    if not intact or not isinstance(record.get("format"), int):
        raise ChecksumError("does not match its checksum")
    version = record.pop("format")
    if version > newest_version:
        raise UnsupportedVersion(
            f"{what} has format version {version}; this release reads up to {newest_version}. "
            "Upgrade tune_resume."
        )
    return dict(record)


def to_json(value: Any) -> Any:
    """`value` as JSON data, for the record. What has no such form becomes a stable description."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [to_json(item) for item in value]
    if isinstance(value, (set, frozenset)):
        return sorted((to_json(item) for item in value), key=repr)
    if hasattr(value, "tolist") and not isinstance(value, type):
        if math.prod(shape := getattr(value, "shape", ())) > LISTED_ITEMS:  # a data set in a config
            return f"<{type(value).__name__} of shape {tuple(shape)}>"
        listed = value.tolist()
        return str(value) if type(listed) is type(value) else to_json(listed)
    text = str(value)
    if " at 0x" in text:  # an address differs in every process
        return f"<{getattr(value, '__qualname__', type(value).__qualname__)}>"
    return text
