"""The saved state of a searcher or a scheduler: a line with a hash, then a pickle. Nothing here unpickles."""

import xxhash

from tune_resume.errors import CannotResume
from tune_resume.storage.path import ABSENT, StoragePath
from tune_resume.storage.records import ChecksumError, decode_record, encode_record, refuse_unknown


def write_state_file(path: StoragePath, pickled: bytes) -> None:
    header = encode_record({"hash": xxhash.xxh3_128_hexdigest(pickled)})
    path.write(header + b"\n" + pickled)


def unwrap_state_file(data: bytes, path: StoragePath) -> bytes:
    """The pickle's bytes, from the contents of the file at `path`. Raises `ChecksumError`."""
    header, _, pickled = data.partition(b"\n")
    body = decode_record(header, path)
    refuse_unknown("field", body, ["hash"], path)
    if body.get("hash") != xxhash.xxh3_128_hexdigest(pickled):
        raise ChecksumError("does not match its hash")
    return pickled


def read_state_file(path: StoragePath) -> bytes | None:
    """The pickle's bytes, or None if there is no file. Raises `CannotResume` if it is damaged."""
    try:
        return unwrap_state_file(path.read(), path)
    except ABSENT:
        return None
    except ChecksumError as error:
        raise CannotResume(
            f"{path} {error}. Nothing was changed. Run `python -m tune_resume repair --apply` on the "
            "experiment to move it out of the way, then resume from the state in Ray's own files."
        ) from None
