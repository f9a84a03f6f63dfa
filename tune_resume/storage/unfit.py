"""Refuses a store that cannot keep the storage contract, before anything depends on it."""

import uuid

from tune_resume.errors import StorageUnavailable
from tune_resume.storage.object_store import FLAT_STORES, ObjectStore
from tune_resume.storage.path import ABSENT, TEMPORARY_PREFIX, StoragePath


def refuse_unfit_store(folder: StoragePath) -> None:
    """Try a store of an unknown kind in `folder`, and leave nothing there. Raises `StorageUnavailable`."""
    store = folder.backend
    if not isinstance(store, ObjectStore) or store.kind in FLAT_STORES:
        return
    if store.kind == "hdfs":
        shortfall: str | None = "replaces a file by deleting it first, so a kill can lose the file"
    else:
        shortfall = _try_store(folder / f"{TEMPORARY_PREFIX}{uuid.uuid4().hex}")
    if shortfall:
        raise StorageUnavailable(
            f"The file system {store.kind!r} cannot hold a run that resumes: it {shortfall}. Nothing was "
            f"saved in {folder.path}. Use a mounted disk, S3, GCS or Azure."
        )


def _try_store(file: StoragePath) -> str | None:
    """What the store failed to do, as text to follow "it"."""

    def replace() -> str | None:
        try:
            file.backend.replace(file.path, lambda stream: stream.write(b"new"))
        except FileExistsError:
            return "cannot move a file over another"
        return None

    try:
        file.write(b"old")
        if file.name not in file.parent.names():
            shortfall: str | None = "does not list a file that was just written"
        elif not (shortfall := file.with_retries(replace)) and file.read() != b"new":
            shortfall = "gave old bytes after a file was replaced"
        file.remove()
    except NotImplementedError as error:
        return f"cannot write, move, list or delete a file ({error!r})"
    except ABSENT:
        return "does not find a file that was just written"
    return shortfall
