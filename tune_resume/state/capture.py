"""One moment's state, on its way to a checkpoint's files."""

from __future__ import annotations

import json
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np

from tune_resume.checkpoint.manifest import FileEntry
from tune_resume.checkpoint.writer import Chunks
from tune_resume.state.arrays import Array, entry_alone, safetensors_chunks
from tune_resume.state.format.document import DOCUMENT, FORMAT, SHARED_KEY, Node, actor_folder
from tune_resume.state.rng import set_rng_state
from tune_resume.state.walk import Walk
from tune_resume.storage.layout import PACKAGE_DIR

SMALLEST_SHARED = 256 << 10
SHARD = 32 << 20
WRITERS = 4  # one file's fsync overlaps the next one's copying


class Writer(Protocol):
    def write(self, name: str, chunks: Chunks) -> None: ...
    def write_from_setup(self, name: str, chunks: Chunks, entry: FileEntry, is_input: bool) -> None: ...


@dataclass
class Baseline:
    """What `setup` built."""

    walk: Walk
    changed: set[int] = field(default_factory=set)  # nodes not worth hashing again

    def __post_init__(self) -> None:
        for number, arrays in self.walk.arrays.items():
            self.walk.nodes[number]["hashes"] = [entry_alone(array).hash for array in arrays]
        self.walk.arrays.clear()
        self.walk.packer.forget()
        self.text = _dumps(self.walk.nodes)

    def release_unreached(self, walk: Walk) -> None:
        """Stop holding what training has let go, or a replaced model would stay in memory."""
        for key, number in list(self.walk.numbers.items()):
            if key not in walk.numbers and self.walk.nodes[number]["kind"] in _RELEASED:
                del self.walk.numbers[key]
                self.walk.objects[number] = None


_RELEASED = {
    "tensor",
    "array",
    "module",
    "optimizer",
    "object",
    "dict",
    "list",
    "tuple",
    "OrderedDict",
    "deque",
}


def _dumps(nodes: Any) -> bytes:
    return json.dumps(nodes, separators=(",", ":"), check_circular=False).encode()


class Capture:
    def __init__(self, walk: Walk, baseline: Baseline, generators: dict[str, Any]) -> None:
        self._nodes, self.arrays = walk.nodes, walk.arrays
        self._baseline, self._generators = baseline, generators
        self._actor_files: dict[str, np.ndarray] = {}
        self.pickled = [node["path"] for node in walk.nodes if node["kind"] == "pickle"]
        self._sizes: Counter[str] = Counter()
        for number, arrays in walk.arrays.items():
            self._sizes[re.split(r"[.\[:]", walk.nodes[number]["path"])[0]] += sum(a.nbytes for a in arrays)

    def add_actor(self, number: int, files: dict[str, np.ndarray], pickled: list[str]) -> None:
        path = self._nodes[number]["path"]
        self._actor_files.update({actor_folder(number) + name: data for name, data in files.items()})
        self.pickled += [f"{path}.{name}" for name in pickled]
        self._sizes[re.split(r"[.\[:]", path)[0]] += sum(data.nbytes for data in files.values())

    def restore_generators(self) -> None:
        set_rng_state(self._generators)

    def describe(self) -> str:
        largest = [f"{name} ({_size(size)})" for name, size in self._sizes.most_common(4) if name[:1] != "<"]
        return f"{_size(self._sizes.total())} of arrays" + (
            f"; largest: {', '.join(largest[:3])}" if largest else ""
        )

    def write(self, writer: Writer) -> None:
        jobs, file_of = [], dict[str, str]()
        shards: list[dict[str, Array]] = [{}]
        room = SHARD
        for number, arrays in self.arrays.items():
            node = self._nodes[number]
            node["data"] = []
            for array, entry in zip(arrays, self._entries_if_unchanged(node, arrays), strict=True):
                name = node["path"]
                if name in file_of or name in ("", SHARED_KEY, "__metadata__") or not name.isprintable():
                    name = f"{name if name.isprintable() else ''}#{len(file_of)}"
                node["data"].append(name)
                if entry and array.nbytes >= SMALLEST_SHARED:
                    file_of[name] = f"setup-{number}-{len(node['data']) - 1}.safetensors"
                    chunks = partial(safetensors_chunks, {SHARED_KEY: array})
                    is_input = "in_model" not in node
                    jobs.append(
                        partial(
                            writer.write_from_setup, f"{PACKAGE_DIR}/{file_of[name]}", chunks, entry, is_input
                        )
                    )
                    continue
                if room <= 0:
                    shards.append({})
                    room = SHARD
                shards[-1][name], room = array, room - array.nbytes
                file_of[name] = f"arrays-{len(shards) - 1}.safetensors"
        for index, shard in enumerate(shards):
            chunks = partial(safetensors_chunks, shard)
            jobs.append(partial(writer.write, f"{PACKAGE_DIR}/arrays-{index}.safetensors", chunks))
        for name, data in self._actor_files.items():
            jobs.append(partial(writer.write, f"{PACKAGE_DIR}/{name}", partial(list, [data.data])))
        start = _dumps({"format": FORMAT, "arrays": file_of, "nodes": self._nodes})[:-1]
        document = [start, b',"setup":', self._baseline.text, b"}"]
        jobs.append(partial(writer.write, f"{PACKAGE_DIR}/{DOCUMENT}", lambda: document))
        if self._sizes.total() < SHARD:
            for job in jobs:
                job()
        else:
            with ThreadPoolExecutor(WRITERS) as pool:
                list(pool.map(lambda job: job(), jobs))

    def _entries_if_unchanged(self, node: Node, arrays: list[Array]) -> list[FileEntry | None]:
        origin = node.get("origin")
        if origin is not None and origin not in self._baseline.changed:
            before = self._baseline.walk.nodes[origin]
            if all(node.get(key) == before.get(key) for key in ("shape", "columns")):
                entries = [entry_alone(array) for array in arrays]
                if [entry.hash for entry in entries] == before.get("hashes"):
                    node["hashes"] = before["hashes"]
                    return list(entries)
            self._baseline.changed.add(origin)
        return [None] * len(arrays)


def _size(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count / 2**10:,.1f} KiB"
