"""Look at someone else's files: links that loop or lead outside are not followed, and sizes are bounded."""

import io
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, TextIO, cast

from pyarrow import fs as arrow

from tune_resume.errors import StorageUnavailable, TuneResumeError
from tune_resume.storage.path import StoragePath

MAX_LINE = 64 << 20
MAX_DOCUMENT = 2 << 30
CHUNK = 1 << 20
# These say nothing of what a file holds. pyarrow takes only paths that are UTF-8.
NO_ACCESS = (OSError, StorageUnavailable, UnicodeEncodeError)


class Refused(TuneResumeError):
    """A command cannot work on what it was given. Nothing was changed."""


class Malformed(ValueError):
    """The message completes "<file> ..."."""


def explain(error: Exception) -> str:
    if isinstance(error, UnicodeEncodeError):
        return f"a name in {error.object} is not UTF-8, and has to be renamed"
    return getattr(error, "strerror", None) or str(error)


@dataclass(slots=True)
class Listing:
    files: dict[str, int] = field(default_factory=dict)  # name -> size
    folders: list[str] = field(default_factory=list)
    links: list[str] = field(default_factory=list)  # not followed


def listing(folder: StoragePath, root: StoragePath) -> Listing:
    """One level. A link counts as a file only if it leads to one under `root`."""
    found = Listing()
    if folder.is_local:
        with os.scandir(folder.path) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    found.folders.append(entry.name)
                elif not (target := _followed(entry.path, root) if entry.is_symlink() else entry):
                    found.links.append(entry.name)
                elif target.is_file():  # neither a pipe nor a second name for a folder
                    found.files[entry.name] = target.stat().st_size
    else:
        for info in folder.fs.get_file_info(arrow.FileSelector(folder.path)):
            if info.is_file:
                found.files[info.base_name] = info.size
            else:
                found.folders.append(info.base_name)
    found.folders.sort()
    return found


def _followed(link: str, root: StoragePath) -> Path | None:
    try:
        target = Path(os.path.realpath(link, strict=True))
    except OSError:
        return None
    return target if target.is_relative_to(os.path.realpath(root.path)) else None


def tree(folder: StoragePath, root: StoragePath) -> Listing:
    """Every level, with names relative to `folder`."""
    whole, waiting = Listing(), [""]
    while waiting:
        prefix = waiting.pop()
        level = listing(folder / prefix, root)
        whole.files.update((prefix + name, size) for name, size in level.files.items())
        whole.links += [prefix + name for name in level.links]
        whole.folders += [prefix + name for name in level.folders]
        waiting += [f"{prefix}{name}/" for name in level.folders]
    return whole


def open_bytes(file: StoragePath) -> BinaryIO:
    return open(file.path, "rb") if file.is_local else cast(BinaryIO, file.fs.open_input_file(file.path))


def open_text(file: StoragePath) -> TextIO:
    return io.TextIOWrapper(open_bytes(file), encoding="utf-8-sig", errors="replace")


def line_batches(file: StoragePath) -> Iterator[list[str]]:
    """The lines, without their ends, a megabyte or so at a time."""
    with open_text(file) as text:
        while chunk := text.read(CHUNK):
            lines = (chunk + text.readline(MAX_LINE + 1)).removesuffix("\n").split("\n")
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
        raise Malformed("is not whole JSON") from None


def read_document(file: StoragePath, size: int) -> bytes:
    if size > MAX_DOCUMENT:
        raise Malformed(f"is {size:,} bytes, over the limit of {MAX_DOCUMENT:,}")
    with open_bytes(file) as stream:
        return stream.read()
