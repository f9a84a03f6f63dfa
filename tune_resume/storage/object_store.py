"""The back end for S3, GCS, Azure and any other pyarrow file system but the local one."""

import posixpath
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import BufferedIOBase
from typing import BinaryIO, cast

from pyarrow import fs as arrow

from tune_resume.storage.backend import TEMPORARY_PREFIX, Backend, Fill
from tune_resume.storage.fsspec_handler import StrictHandler

RETRY_S = 300.0
# By pyarrow's names, and by fsspec's. On these a key needs no parent folder, and an upload shows only once
# it is closed. Any other store is taken to write in place, as Azure's client does.
FLAT_STORES = ("s3", "gcs", "gs")


class ObjectStore(Backend):
    has_os_paths = False
    renames_folders = False
    can_append = False
    may_lag = True
    parallel_reads = 16

    def __init__(self, fs: arrow.FileSystem) -> None:
        super().__init__(_with_strict_handler(fs))
        self._type_name = fs.type_name
        self.kind = _kind(fs)

    @property
    def retry_s(self) -> float:
        return RETRY_S

    def describe(self, path: str) -> str:
        return f"{self._type_name}://{path}"

    def entries(self, path: str, recursive: bool) -> list[arrow.FileInfo]:
        if self.kind != "gcs":
            return super().entries(path, recursive)
        # pyarrow lists a folder on GCS only if an object marks it, so folders are read off the keys.
        found = {}
        for entry in super().entries(path, recursive=True):
            key = entry.path.rstrip("/")
            found[key] = entry
            while len(key := posixpath.dirname(key)) > len(path):
                found.setdefault(key, arrow.FileInfo(key, arrow.FileType.Directory))
        return [entry for key, entry in found.items() if recursive or posixpath.dirname(key) == path]

    def open(self, path: str) -> BufferedIOBase:
        return cast(BufferedIOBase, self.fs.open_input_file(path))

    def create(self, path: str) -> BinaryIO:
        return cast(BinaryIO, self.fs.open_output_stream(path, compression=None))

    def replace(self, path: str, fill: Fill) -> None:
        if self.kind not in FLAT_STORES:
            self._replace_by_moving(path, fill)
        elif threading.current_thread() is threading.main_thread():
            # A stream that an exception leaves stores what it holds so far, and cannot be aborted. Ctrl-C and
            # signal handlers raise in the main thread only, which here waits for the upload to end.
            with ThreadPoolExecutor(1, thread_name_prefix="tune_resume upload") as executor:
                executor.submit(self._upload, path, fill).result()
        else:
            self._upload(path, fill)

    def _upload(self, path: str, fill: Fill) -> None:
        with self.create(path) as stream:
            fill(stream)

    def _replace_by_moving(self, path: str, fill: Fill) -> None:
        temporary = posixpath.join(posixpath.dirname(path), TEMPORARY_PREFIX + uuid.uuid4().hex)
        try:
            self._upload(temporary, fill)
            self.move(temporary, path)
        except BaseException:
            with suppress(OSError):
                self.fs.delete_file(temporary)
            raise

    def make_folder(self, path: str) -> None:
        if self.kind not in FLAT_STORES:
            self.fs.create_dir(path)

    def move(self, source: str, target: str) -> None:
        if self.kind == "abfs":  # Azure can move only with a hierarchical namespace
            self.fs.copy_file(source, target)
            self.fs.delete_file(source)
        else:
            self.fs.move(source, target)


def _fsspec_of(fs: arrow.FileSystem) -> object | None:
    handler = getattr(fs, "handler", None)
    return handler.fs if isinstance(handler, arrow.FSSpecHandler) else None


def _kind(fs: arrow.FileSystem) -> str:
    """The name of the store under any wrapper, such as "s3"."""
    if isinstance(fs, arrow.SubTreeFileSystem):
        return _kind(fs.base_fs)
    protocol = getattr(_fsspec_of(fs), "protocol", fs.type_name)
    return str(protocol if isinstance(protocol, str) else protocol[0])


def _with_strict_handler(fs: arrow.FileSystem) -> arrow.FileSystem:
    if isinstance(fs, arrow.SubTreeFileSystem):
        return arrow.SubTreeFileSystem(fs.base_path, _with_strict_handler(fs.base_fs))
    inner = _fsspec_of(fs)
    return fs if inner is None else arrow.PyFileSystem(StrictHandler(inner))
