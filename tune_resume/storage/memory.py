"""The driver's own pickles, each behind a hash. Only the search that wrote one loads it."""

import xxhash

from tune_resume.errors import CannotResume
from tune_resume.storage.place import ABSENT, Place
from tune_resume.storage.sealed import BrokenSeal, seal, unseal

FORMAT = 1


def write_memory(place: Place, pickled: bytes) -> None:
    place.write(seal({"hash": xxhash.xxh3_128_hexdigest(pickled)}, FORMAT) + b"\n" + pickled)


def unwrap_memory(data: bytes, place: Place) -> bytes:
    """The pickle, unread. Raises `BrokenSeal`."""
    header, _, pickled = data.partition(b"\n")
    if unseal(header, FORMAT, place).get("hash") != xxhash.xxh3_128_hexdigest(pickled):
        raise BrokenSeal("does not match its hash")
    return pickled


def read_memory(place: Place) -> bytes | None:
    try:
        return unwrap_memory(place.read(), place)
    except ABSENT:
        return None
    except BrokenSeal as error:
        raise CannotResume(
            f"{place} {error}. Nothing was changed. Run `python -m tune_resume repair --apply` on the "
            "experiment to set it aside, then resume from what Ray's own files remember."
        ) from None
