"""Makes an fsspec file system, such as s3fs, keep the storage contract.

pyarrow's own handler falls short in three ways. It serves listings from fsspec's cache, which never sees
another process's writes. It asks `isfile`, `isdir` and `find`, which take an outage for "absent". And it
passes on the client library's exceptions, which are not OSErrors.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from pyarrow import PythonFile
from pyarrow import fs as arrow


class StrictHandler(arrow.FSSpecHandler):
    def __init__(self, filesystem: Any) -> None:
        super().__init__(_Guarded(filesystem, functools.partial(_forget_listings, filesystem)))

    def get_file_info_selector(self, selector: arrow.FileSelector) -> list[arrow.FileInfo]:
        """An absent folder holds nothing, as with `allow_not_found`."""
        return list(self._list(selector.base_dir, selector.recursive))

    def _list(self, folder: str, recursive: bool) -> Iterator[arrow.FileInfo]:
        try:
            entries = self.fs.ls(folder, detail=True)
        except FileNotFoundError:
            return
        for entry in entries:
            path = entry["name"].rstrip("/")
            if path.strip("/") == folder.strip("/"):  # the object that marks the folder itself
                continue
            if entry["type"] == "directory":
                yield arrow.FileInfo(path, arrow.FileType.Directory)
                if recursive:
                    yield from self._list(path, recursive)
            else:
                yield arrow.FileInfo(path, arrow.FileType.File, size=entry["size"], mtime=entry.get("mtime"))

    def open_input_file(self, path: str) -> PythonFile:
        return PythonFile(_Guarded(self.fs.open(path, mode="rb")), mode="r")

    def open_output_stream(self, path: str, metadata: object) -> PythonFile:
        return PythonFile(_Guarded(self.fs.open(path, mode="wb")), mode="w")

    def delete_file(self, path: str) -> None:
        self.fs.rm(path)


class _Guarded:
    """Stands for a file system or an open file, and makes its methods raise OSError when they fail."""

    def __init__(self, target: Any, around_each_call: Callable[[], None] = lambda: None) -> None:
        self._target = target
        self._around_each_call = around_each_call

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._target, name)
        return functools.partial(self._call, attribute) if callable(attribute) else attribute

    def _call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._around_each_call()
        try:
            return method(*args, **kwargs)
        except (OSError, NotImplementedError, MemoryError):
            raise
        except Exception as error:
            raise OSError(f"{type(error).__name__}: {error}") from error
        finally:
            self._around_each_call()  # Ray uses the same file system, and must not find our listings either


def _forget_listings(filesystem: Any) -> None:
    while hasattr(filesystem, "invalidate_cache"):
        filesystem.invalidate_cache()
        filesystem = getattr(filesystem, "fs", None)  # the one that a wrapper, such as DirFileSystem, holds
