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

BLOCK = 1 << 20
THREADS = min(8, os.cpu_count() or 1)


@dataclass(frozen=True)
class Damage:
    name: str
    found: str  # completes "<file> ..."


@dataclass(frozen=True)
class Verified:
    """A checkpoint whose hashes hold, readable on the local disk."""

    source: StoragePath
    folder: Path
    manifest: Manifest
    rebuilt: frozenset[str]  # damaged files that the reader said it can do without


def hash_file(file: StoragePath) -> str:
    def whole() -> str:
        digest, block = xxhash.xxh3_128(), memoryview(bytearray(BLOCK))
        with file.fs.open_input_stream(file.path, compression=None) as stream:
            while count := stream.readinto(block):
                digest.update(block[:count])
        return digest.hexdigest()

    return file.with_retries(whole)


def locate(checkpoint: StoragePath, manifest: Manifest, name: str) -> StoragePath:
    entry = manifest.files[name]
    return checkpoint / (f"{manifest.pool}/{entry.hash}" if entry.pooled else name)


def check_file(file: StoragePath, entry: FileEntry, quick: bool = False) -> str | None:
    """What is wrong with the file, if anything. `quick` compares only the size."""
    info = file.info()
    if not info.is_file:
        return "is missing"
    if info.size != entry.size:
        return f"is {info.size:,} bytes; its manifest says {entry.size:,}"
    if not quick and (found := hash_file(file)) != entry.hash:
        return f"has hash {found[:12]}; its manifest says {entry.hash[:12]}"
    return None


def _damage(files: dict[str, StoragePath], manifest: Manifest, quick: bool) -> list[Damage]:
    def check(name: str) -> str | None:
        return check_file(files[name], manifest.files[name], quick)

    if quick or sum(entry.size for entry in manifest.files.values()) < 8 * BLOCK:
        verdicts = list(map(check, files))
    else:
        with ThreadPoolExecutor(THREADS) as pool:
            verdicts = list(pool.map(check, files))
    return [Damage(name, found) for name, found in zip(files, verdicts, strict=True) if found]


def find_damage(checkpoint: StoragePath, manifest: Manifest, quick: bool = False) -> list[Damage]:
    """Only reads. A failing storage raises `StorageUnavailable`; it is never reported as damage."""
    return _damage({name: locate(checkpoint, manifest, name) for name in manifest.files}, manifest, quick)


@contextmanager
def open_verified(
    checkpoint: StoragePath, can_do_without: Callable[[str, FileEntry], bool] = lambda name, entry: False
) -> Iterator[Verified]:
    """Raises `CheckpointDamaged` on entry. A remote checkpoint is fetched once, and that copy checked."""
    manifest = read_manifest(checkpoint)
    with ExitStack() as stack:
        local = checkpoint
        if not checkpoint.is_local or any(entry.pooled for entry in manifest.files.values()):
            local = StoragePath.at(stack.enter_context(tempfile.TemporaryDirectory(prefix="tune_resume-")))
            for name in manifest.files:
                with suppress(*ABSENT):  # reported as missing below
                    locate(checkpoint, manifest, name).copy_to(local / name)
        damage = _damage({name: local / name for name in manifest.files}, manifest, quick=False)
        if fatal := [item for item in damage if not can_do_without(item.name, manifest.files[item.name])]:
            raise CheckpointDamaged("; ".join(f"{checkpoint.name}/{d.name} {d.found}" for d in fatal))
        yield Verified(checkpoint, Path(local.path), manifest, frozenset(item.name for item in damage))
