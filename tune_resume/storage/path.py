"""A path on a pyarrow file system, with atomic writes and retries of transient errors."""

from __future__ import annotations

import os
import posixpath
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import TypeVar

from pyarrow import fs as arrow

from tune_resume.errors import StorageUnavailable

T = TypeVar("T")

# How long an operation that fails is retried.
LOCAL_RETRY_S = 1.0
REMOTE_RETRY_S = 300.0
COPY_BUFFER_BYTES = 8 * 1024 * 1024
TEMPORARY_PREFIX = ".writing-"
STORES_WITHOUT_FOLDERS = ("s3", "gcs")  # a key needs no parent, and making one costs requests
# These errors mean that there is no such file. Any other OSError means that the storage is failing.
ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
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
        return self.path if self.is_local else f"{self.fs.type_name}://{self.path}"

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> StoragePath:
        return StoragePath(self.fs, posixpath.dirname(self.path))

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, arrow.LocalFileSystem)

    def with_retries(self, action: Callable[[], T]) -> T:
        """Retry `action` while the storage fails, then raise `StorageUnavailable`."""
        limit_s = LOCAL_RETRY_S if self.is_local else REMOTE_RETRY_S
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
                if time.monotonic() > deadline:
                    raise StorageUnavailable(
                        f"{self} kept failing for {limit_s:g} s: {error}. No checkpoint was marked as "
                        "corrupt. Check the storage's space, permissions and connection, then resume."
                    ) from error
                time.sleep(pause)
                pause = min(2 * pause, 5.0)

    def info(self) -> arrow.FileInfo:
        return self.with_retries(lambda: self.fs.get_file_info(self.path))

    def exists(self) -> bool:
        return bool(self.info().type != arrow.FileType.NotFound)

    def entries(self, recursive: bool = False) -> list[arrow.FileInfo]:
        """What the folder holds; nothing if it is absent."""
        selector = arrow.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        return list(self.with_retries(lambda: self.fs.get_file_info(selector)))

    def names(self) -> list[str]:
        return sorted(entry.base_name for entry in self.entries())

    def read(self) -> bytes:
        def read_all() -> bytes:
            if self.is_local:
                return Path(self.path).read_bytes()
            with self.fs.open_input_stream(self.path, compression=None) as stream:
                return bytes(stream.read())

        return self.with_retries(read_all)

    def write(self, data: bytes) -> None:
        """Replace the file durably: a reader sees the old bytes or the new, never a mix."""
        write_once = self._replace_local if self.is_local else self._upload
        self.with_retries(lambda: write_once(data))

    def _upload(self, data: bytes) -> None:
        self.parent.make_folder()
        with self.fs.open_output_stream(self.path, compression=None) as stream:
            stream.write(data)

    def _replace_local(self, data: bytes) -> None:
        self.parent.make_folder()
        temporary = Path(self.parent.path, TEMPORARY_PREFIX + uuid.uuid4().hex)
        try:
            with temporary.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, self.path)
        finally:
            temporary.unlink(missing_ok=True)
        sync_folder(self.parent.path)

    def make_folder(self) -> None:
        if self.is_local and not os.path.isdir(self.path):
            self.parent.make_folder()
            Path(self.path).mkdir(exist_ok=True)
            sync_folder(self.parent.path)
        elif not self.is_local and self.fs.type_name not in STORES_WITHOUT_FOLDERS:
            self.with_retries(lambda: self.fs.create_dir(self.path))

    def copy_to(self, target: StoragePath) -> None:
        """Copy one file, streaming it."""
        target.parent.make_folder()

        def copy() -> None:
            with (
                self.fs.open_input_stream(self.path, compression=None) as source,
                target.fs.open_output_stream(target.path, compression=None) as sink,
            ):
                shutil.copyfileobj(source, sink, COPY_BUFFER_BYTES)

        # If either side is remote, retry for as long as remote storage is given.
        remote_side = target if self.is_local else self
        remote_side.with_retries(copy)

    def move_to(self, target: StoragePath) -> None:
        """Move a file or folder. One step on a local disk; file by file on an object store."""
        target.parent.make_folder()
        if self.is_local:
            self.with_retries(lambda: os.replace(self.path, target.path))
            sync_folder(target.parent.path)
        elif self.info().is_file:
            self.with_retries(lambda: self.fs.move(self.path, target.path))
        else:
            for entry in self.entries(recursive=True):
                if entry.is_file:
                    relative = posixpath.relpath(entry.path, self.path)
                    StoragePath(self.fs, entry.path).move_to(target / relative)
            self.remove()

    def remove(self) -> None:
        """Delete a file or folder, if it is there."""
        kind = self.info().type
        if kind != arrow.FileType.NotFound:
            delete = self.fs.delete_dir if kind == arrow.FileType.Directory else self.fs.delete_file
            with suppress(FileNotFoundError):
                self.with_retries(lambda: delete(self.path))


def sync_folder(path: str | os.PathLike[str]) -> None:
    """Make a folder's entries durable. Windows cannot open a folder; NTFS journals its entries."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def stays_inside(name: str) -> bool:
    """Whether a relative path that was read from a file stays inside its folder, on any system."""
    path = PureWindowsPath(name)  # it understands both kinds of slash, and drive letters
    return bool(path.parts) and not path.anchor and ".." not in path.parts
