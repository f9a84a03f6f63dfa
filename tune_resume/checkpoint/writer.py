"""Writes a checkpoint so that it appears complete or not at all.

On a local disk, the files go to a temporary folder that is then renamed. On an object store, they go
straight to their final keys, and the manifest is written last.
"""

from __future__ import annotations

import json
import os
import posixpath
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import xxhash

from tune_resume.checkpoint.manifest import RAY_METADATA_KEYS, FileEntry, Manifest
from tune_resume.checkpoint.verify import BLOCK, check_file, hash_file
from tune_resume.storage.layout import MANIFEST, PACKAGE_DIR, RAY_METADATA, SAVE_BEGUN
from tune_resume.storage.local import sync_folder
from tune_resume.storage.path import TEMPORARY_PREFIX, StoragePath, stays_inside

# Gives a file's bytes piece by piece, so that they need not be joined in memory. A retry calls it again.
Chunks = Callable[[], Iterable[bytes | memoryview]]


def measure(chunks: Chunks) -> FileEntry:
    """The entry that these bytes would get, without writing them."""
    digest, size = xxhash.xxh3_128(), 0
    for chunk in chunks():
        digest.update(chunk)
        size += len(chunk)
    return FileEntry(size, digest.hexdigest())


class CheckpointWriter:
    """Use as a context manager. Leaving it without `commit` leaves no checkpoint.

    `folder` is a temporary local folder, in which the user's own code may write.
    """

    def __init__(self, target: StoragePath, pool: StoragePath | None = None) -> None:
        self._target = target
        self._pool = pool
        self._files: dict[str, FileEntry] = {}
        self._commits_by_rename = target.backend.renames_folders
        if self._commits_by_rename:
            target.parent.make_folder()
            self.folder = Path(target.parent.path, TEMPORARY_PREFIX + uuid.uuid4().hex)
            self.folder.mkdir()
        else:
            self.folder = Path(tempfile.mkdtemp(prefix="tune_resume-"))

    def __enter__(self) -> CheckpointWriter:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Delete the temporary folder, if it is still there."""
        shutil.rmtree(self.folder, ignore_errors=True)

    def add_user_files(self) -> None:
        """Add what the user's code has written in `folder`. Call it before any `write`."""
        if (self.folder / PACKAGE_DIR).exists():
            raise ValueError(
                f"The name {PACKAGE_DIR!r} is reserved inside a checkpoint. Save under another name."
            )
        for parent, _, names in os.walk(self.folder, followlinks=True):
            for name in names:
                self._add_user_file(Path(parent, name))

    def _add_user_file(self, path: Path) -> None:
        name = path.relative_to(self.folder).as_posix()
        if name == RAY_METADATA:  # `commit` writes it
            return
        if not stays_inside(name):
            raise ValueError(
                f"On Windows, {name!r} would lead out of the checkpoint. Save under another name."
            )
        if not self._commits_by_rename and not self._files:
            (self._target / SAVE_BEGUN).write(b"")  # so that a resume knows a killed upload for its own
        self._files[name] = FileEntry(path.stat().st_size, hash_file(StoragePath.at(path)))
        if self._commits_by_rename:
            mode = "rb" if os.name == "posix" else "rb+"  # Windows syncs only a file that is open for writing
            with path.open(mode) as file:
                os.fsync(file.fileno())
        else:
            StoragePath.at(path).copy_to(self._target / name)

    def write(self, name: str, chunks: Chunks) -> None:
        """Write one file straight to the final file system, hashing on the way."""
        self._files[name] = self._write(self._destination(name), chunks)

    def write_from_setup(self, name: str, chunks: Chunks, entry: FileEntry, is_input: bool) -> None:
        """Write a file that `setup` built, storing its bytes once per experiment where that is safe.

        `entry` is `measure(chunks)`. On a local disk, the file is a hard link to the pool's copy. An object
        store has no links. There, input data such as a data set (`is_input`) is stored only in the pool,
        and anything else is written out, so that a model can be loaded from the checkpoint alone.
        """
        if self._pool is not None and self._target.backend.has_os_paths:
            entry = self._link_or_write(self._pool / entry.hash, self._destination(name), chunks, entry)
        elif self._pool is not None and is_input:
            is_missing_or_damaged = check_file(self._pool / entry.hash, entry) is not None
            if is_missing_or_damaged:
                # Another trial may be reading it, or have written it meanwhile.
                (self._pool / entry.hash).write_chunks(chunks)
            entry = replace(entry, pooled=True)
        else:
            entry = self._write(self._destination(name), chunks)
        self._files[name] = replace(entry, from_setup=True)

    @property
    def files(self) -> dict[str, FileEntry]:
        """What has been written so far."""
        return dict(self._files)

    def add_files_of_another(self, folder_name: str, files: dict[str, FileEntry]) -> None:
        """Take over what another rank's writer, whose `folder` has this name, wrote for the same target."""
        for name, entry in files.items():
            if name in self._files and self._files[name] != entry:
                raise ValueError(f"Two ranks saved different files as {name!r}. Put the rank in the name.")
            if self._commits_by_rename and name not in self._files:
                theirs = self.folder.parent.resolve() / folder_name / name
                if theirs.resolve() != theirs:  # renaming it would take away the user's own file
                    raise ValueError(f"{name!r} is reached through a link. On several ranks, save a copy.")
                os.rename(theirs, self._destination(name).path)
            self._files[name] = entry

    def commit(self, manifest: Manifest) -> None:
        """List the files in the manifest, write it, and make the checkpoint appear."""
        manifest.files = self._files
        if self._pool is not None and any(entry.pooled for entry in self._files.values()):
            manifest.pool = posixpath.relpath(self._pool.path, self._target.path)
        # Ray's `Checkpoint.set_metadata` rewrites this file, so it stays out of the manifest.
        users_metadata = self.folder / RAY_METADATA
        metadata = json.loads(users_metadata.read_bytes()) if users_metadata.exists() else {}
        for key in RAY_METADATA_KEYS:
            metadata[key] = getattr(manifest, key)
        self._write(self._destination(RAY_METADATA), lambda: [json.dumps(metadata).encode()])
        if not self._commits_by_rename:
            (self._target / MANIFEST).write(manifest.to_bytes())
        else:
            self._write(self._destination(MANIFEST), lambda: [manifest.to_bytes()])
            for parent, _, _ in os.walk(self.folder):
                sync_folder(parent)
            with suppress(FileNotFoundError):
                os.rmdir(self._target.path)  # Windows cannot rename over a folder, even an empty one
            StoragePath.at(self.folder).move_to(self._target)

    def _destination(self, name: str) -> StoragePath:
        if not self._commits_by_rename:
            return self._target / name
        file = self._target.parent / f"{self.folder.name}/{name}"
        os.makedirs(posixpath.dirname(file.path), exist_ok=True)
        return file

    def _link_or_write(
        self, pooled: StoragePath, file: StoragePath, chunks: Chunks, entry: FileEntry
    ) -> FileEntry:
        # A link only saves space: where the file system refuses it, the bytes are written.
        if self._link_from_pool(pooled, file, entry):
            return entry
        written = self._write(file, chunks)
        with suppress(OSError):
            pooled.parent.make_folder()
            try:
                os.link(file.path, pooled.path)
            except FileExistsError:  # trials that start together write the same bytes at the same time
                self._link_from_pool(pooled, file, written)
        return written

    def _link_from_pool(self, pooled: StoragePath, file: StoragePath, entry: FileEntry) -> bool:
        """Make `file` a link to the pool's copy, if that is intact. A damaged copy is deleted."""
        link = Path(f"{file.path}.link")
        try:
            os.link(pooled.path, link)
            if check_file(StoragePath.at(link), entry) is None:
                link.replace(file.path)
                return True
            os.unlink(pooled.path)
        except OSError:
            pass  # the pool has no such file, or the file system has no hard links
        finally:
            link.unlink(missing_ok=True)
        return False

    @staticmethod
    def _write(file: StoragePath, chunks: Chunks) -> FileEntry:
        def write_and_hash() -> FileEntry:
            digest, size = xxhash.xxh3_128(), 0
            with file.backend.create(file.path) as sink:
                for piece in chunks():
                    chunk = memoryview(piece)
                    # Block by block, so that the bytes are still in the CPU's cache when they are written.
                    for start in range(0, len(chunk), BLOCK):
                        block = chunk[start : start + BLOCK]
                        digest.update(block)
                        sink.write(block)
                    size += len(chunk)
            return FileEntry(size, digest.hexdigest())

        file.parent.make_folder()
        if file.backend.has_os_paths:
            return write_and_hash()  # a full disk fails the save at once
        return file.with_retries(write_and_hash)
