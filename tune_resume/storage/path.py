"""A path on a pyarrow file system, with atomic writes and retries of transient errors."""

from __future__ import annotations

import os
import posixpath
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import BinaryIO, TypeVar

from pyarrow import fs as arrow

from tune_resume.errors import StorageUnavailable
from tune_resume.storage.backend import ABSENT as ABSENT
from tune_resume.storage.backend import TEMPORARY_PREFIX as TEMPORARY_PREFIX
from tune_resume.storage.backend import Backend
from tune_resume.storage.local import LocalDisk, is_out_of_space
from tune_resume.storage.object_store import ObjectStore

T = TypeVar("T")

COPY_BUFFER_BYTES = 8 * 1024 * 1024
_retries_are_off = threading.Event()


@contextmanager
def without_retries() -> Iterator[None]:
    """Make a failing storage raise its own error at once, in every thread. For interactive commands."""
    _retries_are_off.set()
    try:
        yield
    finally:
        _retries_are_off.clear()


@dataclass(frozen=True)
class StoragePath:
    fs: arrow.FileSystem
    path: str

    def __post_init__(self) -> None:
        # Paths are compared as text, and Ray keeps the ".." of a user's storage_path.
        if self.path:
            object.__setattr__(self, "path", posixpath.normpath(self.path))  # the class is frozen

    @classmethod
    def at(cls, address: str | os.PathLike[str]) -> StoragePath:
        """From a local path or a URI such as `s3://bucket/exp`."""
        text = os.fspath(address)
        if "://" in text:
            filesystem, path = arrow.FileSystem.from_uri(text)
            return cls(filesystem, path)
        absolute = os.path.abspath(os.path.expanduser(text))
        return cls(arrow.LocalFileSystem(), Path(absolute).as_posix())

    def __truediv__(self, name: str) -> StoragePath:
        return StoragePath(self.fs, posixpath.join(self.path, name))

    def __str__(self) -> str:
        return self.backend.describe(self.path)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> StoragePath:
        return StoragePath(self.fs, posixpath.dirname(self.path))

    @property
    def backend(self) -> Backend:
        return LocalDisk(self.fs) if isinstance(self.fs, arrow.LocalFileSystem) else ObjectStore(self.fs)

    def with_retries(self, action: Callable[[], T]) -> T:
        """Retry `action` while the storage fails, then raise `StorageUnavailable`."""
        limit_s = self.backend.retry_s
        deadline = time.monotonic() + limit_s
        pause = 0.1
        while True:
            try:
                return action()
            except ABSENT:
                raise
            except OSError as error:
                if _retries_are_off.is_set():
                    raise
                if is_out_of_space(error):
                    raise StorageUnavailable(
                        f"There is no room to write {self}: {error}. Free some space, as with "
                        "`python -m tune_resume gc --apply`, then resume."
                    ) from error
                if time.monotonic() > deadline:
                    raise StorageUnavailable(
                        f"{self} kept failing for {limit_s:g} s: {error}. No checkpoint was marked as "
                        "damaged. Check the storage's space, permissions and connection, then resume."
                    ) from error
                time.sleep(pause)
                pause = min(2 * pause, 5.0)

    def info(self) -> arrow.FileInfo:
        return self.with_retries(lambda: self.backend.info(self.path))

    def exists(self) -> bool:
        return bool(self.info().type != arrow.FileType.NotFound)

    def entries(self, recursive: bool = False) -> list[arrow.FileInfo]:
        """What the folder holds; nothing if it is absent."""
        return self.with_retries(lambda: self.backend.entries(self.path, recursive))

    def names(self) -> list[str]:
        return sorted(entry.base_name for entry in self.entries())

    def read(self) -> bytes:
        def read_all() -> bytes:
            with self.backend.open(self.path) as stream:
                return stream.read()

        return self.with_retries(read_all)

    def write(self, data: bytes) -> None:
        """Replace the file durably: a reader sees the old bytes or the new, never a mix."""
        self.write_chunks(lambda: [data])

    def write_chunks(self, chunks: Callable[[], Iterable[bytes | memoryview]]) -> None:
        """As `write`, for bytes that come piece by piece. A retry calls `chunks` again."""

        def fill(stream: BinaryIO) -> None:
            for chunk in chunks():
                stream.write(chunk)

        self.parent.make_folder()
        self.with_retries(lambda: self.backend.replace(self.path, fill))

    def append(self, offset: int, data: bytes, sync: bool = True) -> None:
        """Add to a file whose good bytes end at `offset`. The back end must have `can_append`."""
        self.with_retries(lambda: self.backend.append(self.path, offset, data, sync))

    def make_folder(self) -> None:
        self.with_retries(lambda: self.backend.make_folder(self.path))

    def copy_to(self, target: StoragePath) -> None:
        """Copy one file, streaming it. The copy is not synced."""
        target.parent.make_folder()

        def copy() -> None:
            with (
                self.backend.open(self.path) as source,
                target.backend.fs.open_output_stream(target.path, compression=None) as sink,
            ):
                shutil.copyfileobj(source, sink, COPY_BUFFER_BYTES)

        retried_for_longer = max(self, target, key=lambda side: side.backend.retry_s)
        retried_for_longer.with_retries(copy)

    def move_to(self, target: StoragePath) -> None:
        """Move a file or folder. One step on a local disk; file by file on an object store."""
        target.parent.make_folder()
        if self.backend.renames_folders or self.info().is_file:
            self.with_retries(lambda: self.backend.move(self.path, target.path))
            return
        for entry in self.entries(recursive=True):
            if entry.is_file:
                relative = posixpath.relpath(entry.path, self.path)
                StoragePath(self.fs, entry.path).move_to(target / relative)
        self.remove()

    def remove(self) -> None:
        """Delete a file or folder, if it is there."""
        with suppress(FileNotFoundError):
            self.with_retries(lambda: self.backend.remove(self.path))


def stays_inside(name: str) -> bool:
    """Whether a relative path that was read from a file stays inside its folder."""
    path = PureWindowsPath(name)  # it understands both kinds of slash, and drive letters
    is_on_another_drive = bool(path.drive) and os.name == "nt"  # elsewhere, "w:0.npy" is only a name
    return bool(path.parts) and not path.root and not is_on_another_drive and ".." not in path.parts
