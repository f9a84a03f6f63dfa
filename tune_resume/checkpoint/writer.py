"""Write a checkpoint with one commit point: a rename on a local disk, the manifest on an object store."""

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

from tune_resume.checkpoint.manifest import SHOWN, FileEntry, Manifest
from tune_resume.checkpoint.verify import BLOCK, check_file, hash_file
from tune_resume.storage.layout import MANIFEST, PACKAGE_DIR, RAY_METADATA
from tune_resume.storage.path import TEMPORARY_PREFIX, StoragePath, sync_folder

# Called for each pass over a file's bytes, so that nothing has to be joined in memory.
Chunks = Callable[[], Iterable[bytes | memoryview]]


def measure(chunks: Chunks) -> FileEntry:
    """The entry that these bytes would get, without writing them."""
    digest, size = xxhash.xxh3_128(), 0
    for chunk in chunks():
        digest.update(chunk)
        size += len(chunk)
    return FileEntry(size, digest.hexdigest())


class CheckpointWriter:
    """Use as a context manager. Leaving it without `commit` leaves no checkpoint."""

    def __init__(self, target: StoragePath, pool: StoragePath | None = None) -> None:
        self._target = target
        self._pool = pool
        self._files: dict[str, FileEntry] = {}
        if target.is_local:
            target.parent.make_folder()
            self.folder = Path(target.parent.path, TEMPORARY_PREFIX + uuid.uuid4().hex)
            self.folder.mkdir()
        else:
            self.folder = Path(tempfile.mkdtemp(prefix="tune_resume-"))

    def __enter__(self) -> CheckpointWriter:
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def take_user_files(self) -> None:
        """List what other code has written in `folder`. Call it before any `write`."""
        if (self.folder / PACKAGE_DIR).exists():
            raise ValueError(
                f"The name {PACKAGE_DIR!r} is reserved inside a checkpoint. Save under another name."
            )
        for parent, _, names in os.walk(self.folder, followlinks=True):
            for path in (Path(parent, name) for name in names):
                name = path.relative_to(self.folder).as_posix()
                if name == RAY_METADATA:
                    continue
                self._files[name] = FileEntry(path.stat().st_size, hash_file(StoragePath.at(path)))
                if self._target.is_local:
                    # Windows syncs only a file that is open for writing.
                    with path.open("rb" if os.name == "posix" else "rb+") as file:
                        os.fsync(file.fileno())
                else:
                    StoragePath.at(path).copy_to(self._target / name)

    def write(self, name: str, chunks: Chunks) -> None:
        """Write one file straight to the final file system, hashing on the way."""
        self._files[name] = self._write(self._destination(name), chunks)

    def write_from_setup(self, name: str, chunks: Chunks, entry: FileEntry, is_input: bool) -> None:
        """Write a file that `setup` built, storing its bytes once per experiment where that is safe.

        `entry` is its `measure`. A local disk hard-links it. An object store has no links, so there an
        input is left in the pool, and anything else is written out to keep the checkpoint whole.
        """
        if self._pool is not None and self._target.is_local:
            entry = self._link(self._pool / entry.hash, self._destination(name), chunks, entry)
        elif self._pool is not None and is_input:
            if check_file(self._pool / entry.hash, entry):
                self._write(self._pool / entry.hash, chunks)
            entry = replace(entry, pooled=True)
        else:
            entry = self._write(self._destination(name), chunks)
        self._files[name] = replace(entry, from_setup=True)

    def commit(self, manifest: Manifest) -> None:
        manifest.files = self._files
        if self._pool is not None and any(entry.pooled for entry in self._files.values()):
            manifest.pool = posixpath.relpath(self._pool.path, self._target.path)
        # Ray's `Checkpoint.set_metadata` rewrites this file, so it stays out of the manifest.
        metadata = self.folder / RAY_METADATA
        shown = json.loads(metadata.read_bytes()) if metadata.exists() else {}
        shown.update({k: getattr(manifest, k) for k in SHOWN})
        self._write(self._destination(RAY_METADATA), lambda: [json.dumps(shown).encode()])
        self._write(self._destination(MANIFEST), lambda: [manifest.to_bytes()])
        if self._target.is_local:
            for parent, _, _ in os.walk(self.folder):
                sync_folder(parent)
            with suppress(FileNotFoundError):
                os.rmdir(self._target.path)  # Windows cannot rename over a folder, even an empty one
            os.rename(self.folder, self._target.path)
            sync_folder(self._target.parent.path)

    def _destination(self, name: str) -> StoragePath:
        if not self._target.is_local:
            return self._target / name
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        return StoragePath.at(self.folder / name)

    def _link(self, pooled: StoragePath, file: StoragePath, chunks: Chunks, entry: FileEntry) -> FileEntry:
        # Linking is only an economy: where the file system refuses it, the bytes are written.
        if self._take(pooled, file, entry):
            return entry
        written = self._write(file, chunks)
        with suppress(OSError):
            pooled.parent.make_folder()
            try:
                os.link(file.path, pooled.path)
            except FileExistsError:  # trials that start together write the same bytes at the same time
                self._take(pooled, file, written)
        return written

    def _take(self, pooled: StoragePath, file: StoragePath, entry: FileEntry) -> bool:
        """Make `file` a link to the pool's copy, if that is intact. A damaged copy leaves the pool."""
        link = Path(f"{file.path}.link")
        try:
            os.link(pooled.path, link)
            if check_file(StoragePath.at(link), entry) is None:
                link.replace(file.path)
                return True
            os.unlink(pooled.path)
        except OSError:
            pass
        finally:
            link.unlink(missing_ok=True)
        return False

    @staticmethod
    def _write(file: StoragePath, chunks: Chunks) -> FileEntry:
        def once() -> FileEntry:
            digest, size = xxhash.xxh3_128(), 0
            file.parent.make_folder()
            opened = open(file.path, "wb") if file.is_local else file.fs.open_output_stream(file.path, None)  # noqa: SIM115
            with opened as sink:
                for piece in chunks():
                    chunk = memoryview(piece)
                    # Block by block, so that the bytes are still in the cache when they are written.
                    for start in range(0, len(chunk), BLOCK):
                        digest.update(chunk[start : start + BLOCK])
                        sink.write(chunk[start : start + BLOCK])
                    size += len(chunk)
                if file.is_local:
                    sink.flush()
                    os.fsync(sink.fileno())
            return FileEntry(size, digest.hexdigest())

        return once() if file.is_local else file.with_retries(once)
