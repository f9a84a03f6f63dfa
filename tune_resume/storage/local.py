"""The back end for a disk that this machine has mounted, which includes NFS and Lustre."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedIOBase
from pathlib import Path
from typing import BinaryIO

from tune_resume.errors import StorageUnavailable
from tune_resume.storage.backend import TEMPORARY_PREFIX, Backend, Fill

# On Windows, a scanner or an indexer that opens a new file blocks its rename for a while.
RETRY_S = 5.0 if os.name == "nt" else 1.0
_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# What fsync gives for a folder where the file system cannot sync one, as on VirtualBox shares and CIFS.
_CANNOT_SYNC_FOLDERS = (errno.EINVAL, errno.EBADF, errno.ENOTSUP, errno.ENOSYS)


class LocalDisk(Backend):
    has_os_paths = True
    renames_folders = True
    can_append = True
    may_lag = False
    parallel_reads = 1

    @property
    def retry_s(self) -> float:
        return RETRY_S

    def describe(self, path: str) -> str:
        return path

    def open(self, path: str) -> BufferedIOBase:
        return open(path, "rb")

    @contextmanager
    def create(self, path: str) -> Iterator[BinaryIO]:
        with open(path, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())

    def replace(self, path: str, fill: Fill) -> None:
        temporary = os.path.join(os.path.dirname(path), TEMPORARY_PREFIX + uuid.uuid4().hex)
        try:
            with self.create(temporary) as file:
                fill(file)
            self.move(temporary, path)
        except BaseException:
            with suppress(OSError):
                os.unlink(temporary)
            raise

    def append(self, path: str, offset: int, data: bytes, sync: bool) -> None:
        with open(path, "r+b") as file:
            if file.seek(0, os.SEEK_END) > offset:  # an attempt that failed left some of its bytes
                file.truncate(file.seek(offset))
            file.write(data)
            file.flush()
            if sync:
                os.fsync(file.fileno())

    def make_folder(self, path: str) -> None:
        if os.path.isdir(path):
            return
        folder = Path(path)
        if folder.parent == folder:
            raise StorageUnavailable(
                f"The drive or share {folder} does not exist. Connect it, or give a path on another one."
            )
        self.make_folder(str(folder.parent))
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)

    def move(self, source: str, target: str) -> None:
        rename = os.rename if os.path.isdir(source) else os.replace  # Windows replaces only files
        rename(source, target)
        try:
            sync_folder(os.path.dirname(target))
        except OSError as error:  # not one to try again: the source is gone
            raise StorageUnavailable(
                f"{target} was written, but could not be synced to the disk: {error}. Check the disk, then "
                "resume."
            ) from error


def is_out_of_space(error: BaseException) -> bool:
    """Whether a full disk or quota caused this error."""
    return any(getattr(each, "errno", None) in _OUT_OF_SPACE for each in (error, error.__cause__))


def sync_folder(path: str | os.PathLike[str]) -> None:
    """Make a folder's entries durable. Windows cannot open a folder; NTFS journals its entries."""
    if os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC_FOLDERS:
            raise
    finally:
        os.close(descriptor)
