"""Records: one-line JSON objects that carry their own checksum and format version."""

import dataclasses
import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import xxhash

from tune_resume.errors import UnsupportedVersion

# The version of everything that the package stores. docs/formats.md says when to raise it.
FORMAT = 2


class ChecksumError(ValueError):
    """The bytes are not a record as it was written. The message is meant to follow a file's name."""


def encode_record(body: Mapping[str, Any], version: int = FORMAT) -> bytes:
    """`body` must be JSON data; see `json_data.to_json`."""
    record = {"format": version, **body}
    record["checksum"] = _checksum(record)
    return json.dumps(record, separators=(",", ":")).encode()


def decode_record(data: bytes, what: object) -> dict[str, Any]:
    """The record's body. Raises `ChecksumError`, or `UnsupportedVersion` with `what` in its message.

    The checksum is tested before the version, so that a corrupt version number counts as damage.
    """
    try:
        record = json.loads(data)
        intact = False
        if isinstance(record, dict):
            stored_checksum = record.pop("checksum", None)
            intact = stored_checksum == _checksum(record)
    except (ValueError, RecursionError) as error:
        raise ChecksumError("is not valid JSON") from error
    if not intact or not isinstance(record.get("format"), int):
        raise ChecksumError("does not match its checksum")
    refuse_newer_format(record.pop("format"), what)
    return dict(record)


def refuse_newer_format(version: int, what: object) -> None:
    if version > FORMAT:
        raise UnsupportedVersion(
            f"{what} has format version {version}; this release reads up to {FORMAT}. Upgrade tune_resume."
        )


def refuse_unknown(noun: str, found: Iterable[str], known: Collection[str], what: object) -> None:
    """Raise if an intact record holds a name that this release does not know, such as a field's.

    It is not damage, and to skip it could change a result.
    """
    for name in found:
        if name not in known:
            raise UnsupportedVersion(
                f"{what} has the {noun} {name!r}, which this release does not know, so a newer one wrote "
                "it. Upgrade tune_resume."
            )


def field_names(dataclass_type: type) -> frozenset[str]:
    return frozenset(field.name for field in dataclasses.fields(dataclass_type))


def _checksum(record: Mapping[str, Any]) -> str:
    # Of the values, not the bytes, so that line ends and indentation do not matter. No format may change it.
    canonical = json.dumps(record, sort_keys=True, separators=(",", ":"))
    return xxhash.xxh3_64_hexdigest(canonical.encode())
