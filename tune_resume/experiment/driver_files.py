"""A backup of Ray's driver files (snapshot, searcher state, `tuner.pkl`), for `repair`."""

from collections.abc import Mapping

import xxhash

from tune_resume.storage.layout import DRIVER_FILES
from tune_resume.storage.path import ABSENT, StoragePath, stays_inside
from tune_resume.storage.records import ChecksumError, decode_record, encode_record, refuse_unknown

INDEX = "index.json"


def keep(experiment: StoragePath, files: Mapping[str, bytes]) -> None:
    """Replace the backup atomically: each file is stored under its hash, and the index is written last."""
    folder = experiment / DRIVER_FILES
    hashes = {name: xxhash.xxh3_128_hexdigest(data) for name, data in files.items()}
    present = set(folder.names())
    for name, digest in hashes.items():
        if digest not in present:
            (folder / digest).write(files[name])
    (folder / INDEX).write(encode_record({"files": hashes}))
    for stale in present - {INDEX, *hashes.values()}:
        (folder / stale).remove()


def kept(experiment: StoragePath) -> dict[str, bytes]:
    """The backup's files, by name. Empty if there is no backup, or if any of it is damaged."""
    folder = experiment / DRIVER_FILES
    try:
        index = decode_record((folder / INDEX).read(), folder / INDEX)
        refuse_unknown("field", index, ["files"], folder / INDEX)
        hashes = index["files"]
        if not all(digest.isalnum() and stays_inside(name) for name, digest in hashes.items()):
            return {}
        files = {name: (folder / digest).read() for name, digest in hashes.items()}
    except (*ABSENT, ChecksumError):
        return {}
    intact = all(xxhash.xxh3_128_hexdigest(data) == hashes[name] for name, data in files.items())
    return files if intact else {}
