"""Check a checkpoint's files against its manifest, and open one for loading."""

import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash

from tune_resume.checkpoint.manifest import FileEntry, Manifest, read_manifest
from tune_resume.errors import CheckpointDamaged
from tune_resume.storage.path import ABSENT, StoragePath

BLOCK = 1024 * 1024  # bytes that are read or written at a time
SMALLEST_FOR_THREADS = 8 * BLOCK  # a smaller checkpoint is hashed faster in one thread
THREADS = min(8, os.cpu_count() or 1)


@dataclass(frozen=True)
class Damage:
    name: str  # of the file, relative to the checkpoint
    found: str  # what is wrong, as text to follow the name: "is missing"


@dataclass(frozen=True)
class Verified:
    """A checkpoint whose files match their hashes, and can be read on the local disk."""

    source: StoragePath  # where it is stored
    folder: Path  # where to read it: the same folder, or a temporary copy
    manifest: Manifest
    rebuilt: frozenset[str]  # damaged files that the caller said it can rebuild


def hash_file(file: StoragePath) -> str:
    def read_and_hash() -> str:
        digest = xxhash.xxh3_128()
        block = memoryview(bytearray(BLOCK))
        with file.backend.open(file.path) as stream:
            while count := stream.readinto(block):
                digest.update(block[:count])
        return digest.hexdigest()

    return file.with_retries(read_and_hash)


def locate(checkpoint: StoragePath, manifest: Manifest, name: str) -> StoragePath:
    """Where one of the manifest's files is stored: in the checkpoint, or in the pool."""
    entry = manifest.files[name]
    if entry.pooled:
        return checkpoint / f"{manifest.pool}/{entry.hash}"
    return checkpoint / name


def check_file(file: StoragePath, entry: FileEntry, quick: bool = False) -> str | None:
    """What is wrong with the file, if anything. `quick` compares only the size."""
    info = file.info()
    if not info.is_file:
        return "is missing"
    if info.size != entry.size:
        return f"is {info.size:,} bytes; its manifest says {entry.size:,}"
    if quick:
        return None
    found = hash_file(file)
    if found != entry.hash:
        return f"has hash {found[:12]}; its manifest says {entry.hash[:12]}"
    return None


def _check_files(files: dict[str, StoragePath], manifest: Manifest, quick: bool) -> list[Damage]:
    def check(name: str) -> str | None:
        return check_file(files[name], manifest.files[name], quick)

    total_size = sum(entry.size for entry in manifest.files.values())
    if quick or total_size < SMALLEST_FOR_THREADS:
        problems = list(map(check, files))
    else:
        with ThreadPoolExecutor(THREADS) as executor:
            problems = list(executor.map(check, files))
    return [Damage(name, found) for name, found in zip(files, problems, strict=True) if found]


def find_damage(checkpoint: StoragePath, manifest: Manifest, quick: bool = False) -> list[Damage]:
    """Only reads. A failing storage raises `StorageUnavailable`; it is never reported as damage."""
    files = {name: locate(checkpoint, manifest, name) for name in manifest.files}
    return _check_files(files, manifest, quick)


@contextmanager
def open_verified(
    checkpoint: StoragePath,
    can_do_without: Callable[[str, FileEntry], bool] = lambda name, entry: False,
    only: Callable[[str], bool] = lambda name: True,
) -> Iterator[Verified]:
    """Raises `CheckpointDamaged` on entry. A remote checkpoint is downloaded once, and the copy is checked.

    A damaged file is tolerated if `can_do_without` returns True for its name and its entry. A caller that
    passes `only` must read no file for whose name it returns False.
    """
    manifest = read_manifest(checkpoint)
    names = list(filter(only, manifest.files))
    with ExitStack() as stack:
        local = checkpoint
        if not checkpoint.backend.has_os_paths or any(entry.pooled for entry in manifest.files.values()):
            temporary = stack.enter_context(tempfile.TemporaryDirectory(prefix="tune_resume-"))
            local = StoragePath.at(temporary)
            for name in names:
                with suppress(*ABSENT):  # reported as missing below
                    locate(checkpoint, manifest, name).copy_to(local / name)
        damage = _check_files({name: local / name for name in names}, manifest, quick=False)
        fatal = [item for item in damage if not can_do_without(item.name, manifest.files[item.name])]
        if fatal:
            raise CheckpointDamaged(
                "; ".join(f"{checkpoint.name}/{item.name} {item.found}" for item in fatal)
            )
        yield Verified(checkpoint, Path(local.path), manifest, frozenset(item.name for item in damage))
