"""Read files that may be damaged: sizes are limited, and links that loop or lead outside are not followed."""

import io
import json
import os
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, cast

from pyarrow import fs as arrow

from tune_resume.errors import StorageUnavailable, TuneResumeError
from tune_resume.storage.path import StoragePath

MAX_LINE = 64 << 20
MAX_FILE_SIZE = 2 << 30
CHUNK = 1 << 20
# These errors do not mean that a file is damaged. The last is pyarrow's, for a path that is not UTF-8.
ACCESS_ERRORS = (OSError, StorageUnavailable, UnicodeEncodeError)


class CommandError(TuneResumeError):
    """A command cannot work on what it was given. Nothing was changed."""


class Malformed(ValueError):
    """A file's contents are invalid. The message is written to follow the file's name: "is empty"."""


def describe_error(error: Exception) -> str:
    if isinstance(error, UnicodeEncodeError):
        return f"a name in {error.object} is not UTF-8, and has to be renamed"
    return getattr(error, "strerror", None) or str(error)


@dataclass(slots=True)
class Listing:
    """What a folder contains."""

    files: dict[str, int] = field(default_factory=dict)  # name -> size
    folders: list[str] = field(default_factory=list)
    bad_links: list[str] = field(default_factory=list)  # broken, looping, or leading outside the audit


def list_folder(folder: StoragePath, root: StoragePath) -> Listing:
    """List one level. A link counts as a file only if it leads to a file under `root`."""
    if not folder.backend.has_os_paths:
        return _list_remote(folder, recursive=False)
    listing = Listing()
    with os.scandir(folder.path) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                listing.folders.append(entry.name)
                continue
            target = _link_target(entry.path, root) if entry.is_symlink() else entry
            if target is None:
                listing.bad_links.append(entry.name)
            elif target.is_file():  # pipes and links to folders are left out
                listing.files[entry.name] = target.stat().st_size
    listing.folders.sort()
    return listing


def list_tree(folder: StoragePath, root: StoragePath) -> Listing:
    """List every level, with names relative to `folder`."""
    if not folder.backend.has_os_paths:
        return _list_remote(folder, recursive=True)
    listing, prefixes = Listing(), [""]
    while prefixes:
        prefix = prefixes.pop()
        level = list_folder(folder / prefix, root)
        listing.files.update((prefix + name, size) for name, size in level.files.items())
        listing.bad_links += [prefix + name for name in level.bad_links]
        listing.folders += [prefix + name for name in level.folders]
        prefixes += [f"{prefix}{name}/" for name in level.folders]
    return listing


def _list_remote(folder: StoragePath, recursive: bool) -> Listing:
    listing = Listing()
    entries = folder.backend.entries(folder.path, recursive)
    if not entries and folder.backend.info(folder.path).type != arrow.FileType.Directory:
        raise FileNotFoundError(f"{folder} is not a folder")
    for info in entries:
        name = posixpath.relpath(info.path, folder.path) if recursive else info.base_name
        if info.is_file:
            listing.files[name] = info.size
        else:
            listing.folders.append(name)
    listing.folders.sort()
    return listing


def _link_target(link: str, root: StoragePath) -> Path | None:
    try:
        target = Path(os.path.realpath(link, strict=True))
    except OSError:
        return None
    return target if target.is_relative_to(os.path.realpath(root.path)) else None


def join_path(folder: str, name: str) -> str:
    """Join two relative paths for display. `folder` may be "." and `name` may be empty."""
    return posixpath.normpath(f"{folder}/{name}")


def open_bytes(file: StoragePath) -> BinaryIO:
    return cast(BinaryIO, file.backend.open(file.path))


def read_file(file: StoragePath, size: int) -> bytes:
    if size > MAX_FILE_SIZE:
        raise Malformed(f"is {size:,} bytes, over the limit of {MAX_FILE_SIZE:,}")
    with open_bytes(file) as stream:
        return stream.read()


def line_batches(file: StoragePath) -> Iterator[list[str]]:
    """Yield the lines, without line endings, in batches of about a megabyte."""
    with io.TextIOWrapper(open_bytes(file), encoding="utf-8-sig", errors="replace") as text:
        while chunk := text.read(CHUNK):
            rest_of_last_line = text.readline(MAX_LINE + 1)
            lines = (chunk + rest_of_last_line).removesuffix("\n").split("\n")
            if len(lines[-1]) > MAX_LINE:
                yield lines[:-1]
                raise Malformed(f"has a line of over {MAX_LINE:,} characters, where reading stopped")
            yield lines


def parse_json(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise Malformed("is nested more deeply than Python's JSON parser allows") from None
    except ValueError:
        raise Malformed("is not valid JSON") from None
