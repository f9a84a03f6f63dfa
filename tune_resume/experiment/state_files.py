"""The driver's own pickles, each behind a hash. Only the search that wrote one loads it."""

import xxhash

from tune_resume.errors import CannotResume
from tune_resume.storage.path import ABSENT, StoragePath
from tune_resume.storage.records import ChecksumError, decode_record, encode_record

FORMAT = 1


def write_state_file(place: StoragePath, pickled: bytes) -> None:
    place.write(encode_record({"hash": xxhash.xxh3_128_hexdigest(pickled)}, FORMAT) + b"\n" + pickled)


def unwrap_state_file(data: bytes, place: StoragePath) -> bytes:
    """The pickle, unread. Raises `ChecksumError`."""
    header, _, pickled = data.partition(b"\n")
    if decode_record(header, FORMAT, place).get("hash") != xxhash.xxh3_128_hexdigest(pickled):
        raise ChecksumError("does not match its hash")
    return pickled


def read_state_file(place: StoragePath) -> bytes | None:
    try:
        return unwrap_state_file(place.read(), place)
    except ABSENT:
        return None
    except ChecksumError as error:
        raise CannotResume(
            f"{place} {error}. Nothing was changed. Run `python -m tune_resume repair --apply` on the "
            "experiment to set it aside, then resume from what Ray's own files remember."
        ) from None
