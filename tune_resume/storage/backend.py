"""The storage contract: what the package needs of a store. docs/storage.md describes it for users."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from io import BufferedIOBase
from typing import BinaryIO

from pyarrow import fs as arrow

TEMPORARY_PREFIX = ".writing-"
# These errors mean that there is no such file. Any other OSError means that the storage is failing.
ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)

Fill = Callable[[BinaryIO], object]  # writes a file's bytes to the stream that it is given


class Backend(ABC):
    """Each method makes one attempt, and `StoragePath` retries it.

    Every back end promises three things. A listing shows every write that has finished, in any process.
    `replace` leaves the old bytes or the new, wherever it is interrupted. A store that does not answer
    raises an OSError that is not in `ABSENT`.
    """

    # The paths are this machine's own: Python's `open` takes them, and they can be links or hard links.
    has_os_paths: bool
    # A folder is renamed in one step, which commits a checkpoint. Without that, its manifest commits it.
    renames_folders: bool
    can_append: bool
    may_lag: bool  # just after an outage, it can answer "not found" for a file that it holds
    parallel_reads: int  # how many small reads are worth having under way at once

    def __init__(self, fs: arrow.FileSystem) -> None:
        self.fs = fs

    @property
    @abstractmethod
    def retry_s(self) -> float:
        """How long an operation that fails is tried again."""

    @abstractmethod
    def describe(self, path: str) -> str:
        """The path as messages show it."""

    def info(self, path: str) -> arrow.FileInfo:
        return self.fs.get_file_info(path)

    def entries(self, path: str, recursive: bool) -> list[arrow.FileInfo]:
        """What the folder holds; nothing if it is absent."""
        selector = arrow.FileSelector(path, allow_not_found=True, recursive=recursive)
        return list(self.fs.get_file_info(selector))

    @abstractmethod
    def open(self, path: str) -> BufferedIOBase:
        """For reading. The stream can seek."""

    @abstractmethod
    def create(self, path: str) -> AbstractContextManager[BinaryIO]:
        """A new file, in a folder that exists. It is durable once closed; an interruption leaves a part."""

    @abstractmethod
    def replace(self, path: str, fill: Fill) -> None:
        """Write a file durably, in a folder that exists. A reader sees the old bytes or the new."""

    def append(self, path: str, offset: int, data: bytes, sync: bool) -> None:
        """Make `data` all that follows `offset`, so that it can be repeated. Needs `can_append`.

        With `sync`, the whole file is then durable.
        """
        raise NotImplementedError

    @abstractmethod
    def make_folder(self, path: str) -> None:
        """With its parents, if it is not there."""

    @abstractmethod
    def move(self, source: str, target: str) -> None:
        """A file; with `renames_folders`, also a folder."""

    def remove(self, path: str) -> None:
        """Delete a file or a folder, if it is there."""
        kind = self.info(path).type
        if kind == arrow.FileType.Directory:
            self.fs.delete_dir(path)
        elif kind != arrow.FileType.NotFound:
            self.fs.delete_file(path)
