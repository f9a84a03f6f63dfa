"""The state at one moment, and how it is written as a checkpoint's files."""

import re
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from typing import Any, Protocol

import numpy as np
from rich import filesize

from tune_resume.checkpoint.manifest import FileEntry
from tune_resume.checkpoint.writer import Chunks
from tune_resume.state.arrays.base import HOST_MEMORY, Array
from tune_resume.state.arrays.safetensors import safetensors_chunks
from tune_resume.state.format.document import (
    DOCUMENT,
    SINGLE_ARRAY_KEY,
    Node,
    actor_folder,
    to_compact_json,
)
from tune_resume.state.format.sparse import MIN_BYTES as MIN_SPARSE_BYTES
from tune_resume.state.format.sparse import SparseBytes
from tune_resume.state.registry import handler_for_node, library_of
from tune_resume.state.rng import set_rng_state
from tune_resume.state.save.baseline import Baseline
from tune_resume.state.save.walk import Walk
from tune_resume.storage.layout import PACKAGE_DIR
from tune_resume.storage.records import FORMAT

MIN_SHARED_BYTES = 256 << 10  # an unchanged array of this size gets its own file, which checkpoints share
SHARD_BYTES = 32 << 20
WRITER_THREADS = 4  # one file's fsync overlaps the next one's copying

_END_OF_ROOT_NAME = re.compile(r"[.\[:]")
Job = Callable[[], None]  # writes one file


class Writer(Protocol):
    def write(self, name: str, chunks: Chunks) -> None: ...
    def write_from_setup(self, name: str, chunks: Chunks, entry: FileEntry, is_input: bool) -> None: ...


class Capture:
    def __init__(self, walk: Walk, baseline: Baseline, rng_state: dict[str, Any]) -> None:
        self.nodes, self._baseline, self._rng_state = walk.nodes, baseline, rng_state
        self.arrays = walk.arrays
        self.pickled = [node["path"] for node in walk.nodes if handler_for_node(node).is_pickle]
        self._actor_files: dict[str, np.ndarray] = {}
        self._bytes_by_root: Counter[str] = Counter()
        for number, arrays in walk.arrays.items():
            self._count_bytes(number, sum(array.nbytes for array in arrays))

    def add_actor(self, number: int, files: dict[str, np.ndarray], pickled: list[str]) -> None:
        self._actor_files.update({actor_folder(number) + name: data for name, data in files.items()})
        self.pickled += [f"{self.nodes[number]['path']}.{name}" for name in pickled]
        self._count_bytes(number, sum(data.nbytes for data in files.values()))

    def _count_bytes(self, number: int, size: int) -> None:
        root = _END_OF_ROOT_NAME.split(self.nodes[number]["path"], maxsplit=1)[0]
        self._bytes_by_root[root] += size

    def leave_out_arrays(self, number: int) -> None:
        """Another rank writes this node's."""
        node = self.nodes[number]
        if unchanged := self._baseline.fingerprints_if_unchanged(node, self.arrays.pop(number)):
            node["hashes"] = [entry.hash for entry in unchanged]

    def restore_generators(self) -> None:
        """Put the global random generators back as they were at the capture."""
        set_rng_state(self._rng_state)

    def describe(self) -> str:
        text = f"{filesize.decimal(self._bytes_by_root.total())} of arrays"
        largest = [
            f"{name} ({filesize.decimal(size)})"
            for name, size in self._bytes_by_root.most_common(4)
            if not name.startswith("<")  # the global random generators
        ]
        return f"{text}; largest: {', '.join(largest[:3])}" if largest else text

    def write(self, writer: Writer) -> None:
        jobs, file_of, sparse = self._array_jobs(writer)
        for name, data in self._actor_files.items():
            jobs.append(_write_job(writer, name, [data.data]))
        document = {"format": FORMAT, "arrays": file_of, "nodes": self.nodes}
        if sparse:
            document["sparse"] = {name: asdict(stored) for name, stored in sparse.items()}
        # The baseline's JSON never changes, so it is spliced in and not encoded at every save.
        head = to_compact_json(document).removesuffix(b"}")
        jobs.append(_write_job(writer, DOCUMENT, [head, b',"setup":', self._baseline.json, b"}"]))
        if self._bytes_by_root.total() < SHARD_BYTES:
            for job in jobs:
                job()
        else:
            with ThreadPoolExecutor(WRITER_THREADS) as pool:
                list(pool.map(lambda job: job(), jobs))

    def _array_jobs(self, writer: Writer) -> tuple[list[Job], dict[str, str], dict[str, SparseBytes]]:
        """Name every array and assign it to a file. Also returns the files and the sparse forms, by name."""
        jobs: list[Job] = []
        file_of: dict[str, str] = {}
        sparse: dict[str, SparseBytes] = {}
        shards: list[dict[str, Array]] = [{}]
        shard_bytes = 0
        for number, arrays in self.arrays.items():
            node = self.nodes[number]
            node["data"] = []
            unchanged = self._baseline.fingerprints_if_unchanged(node, arrays)
            if unchanged:
                node["hashes"] = [entry.hash for entry in unchanged]
            for index, array in enumerate(arrays):
                name = _unique_name(node["path"], file_of)
                node["data"].append(name)
                found = _find_sparse(node, array)
                size = found.stored_size if found else array.nbytes
                if unchanged and size >= MIN_SHARED_BYTES:
                    file_of[name] = f"setup-{number}-{index}.safetensors"
                    path = f"{PACKAGE_DIR}/{file_of[name]}"
                    chunks = partial(safetensors_chunks, {SINGLE_ARRAY_KEY: array}, library_of)
                    is_input = "in_model" not in node  # data, which an object store keeps only once
                    jobs.append(partial(writer.write_from_setup, path, chunks, unchanged[index], is_input))
                else:
                    if shard_bytes >= SHARD_BYTES:
                        shards.append({})
                        shard_bytes = 0
                    shards[-1][name] = array
                    shard_bytes += size
                    if found:
                        sparse[name] = found
                    file_of[name] = f"arrays-{len(shards) - 1}.safetensors"
        for index, shard in enumerate(shards):
            chunks = partial(safetensors_chunks, shard, library_of, sparse)
            jobs.append(partial(writer.write, f"{PACKAGE_DIR}/arrays-{index}.safetensors", chunks))
        return jobs, file_of, sparse


def _find_sparse(node: Node, array: Array) -> SparseBytes | None:
    # A model's weights stay whole, for other programs that read safetensors.
    if array.nbytes < MIN_SPARSE_BYTES or "shape" not in node or "in_model" in node:
        return None
    library = library_of(array)
    layout = library.memory_layout(array)
    if layout is None or layout.memory != HOST_MEMORY or not layout.contiguous:
        return None  # to look at its bytes would take a copy
    return SparseBytes.find(library.to_bytes(array))


def _write_job(writer: Writer, name: str, chunks: list[Any]) -> Job:
    return partial(writer.write, f"{PACKAGE_DIR}/{name}", lambda: chunks)


def _unique_name(path: str, taken: dict[str, str]) -> str:
    """An array's key in its safetensors file."""
    if not path.isprintable():
        return f"#{len(taken)}"
    if path in taken or path in ("", SINGLE_ARRAY_KEY, "__metadata__"):
        return f"{path}#{len(taken)}"
    return path
