"""The state of a checkpoint that several ranks saved, as one of them sees it.

Each rank has a state.json of its own. Its arrays may be in another rank's files: a node's "same_as" names
the rank and the node that has them, and the pieces of a sharded tensor are spread over all ranks.
"""

from __future__ import annotations

import re
from collections import defaultdict
from io import BufferedIOBase
from typing import Any

from tune_resume.checkpoint.verify import Verified
from tune_resume.state.format.document import Node, StateFiles, join, node_ref
from tune_resume.storage.layout import PACKAGE_DIR

_IN_PACKAGE_DIR = re.compile(rf"{PACKAGE_DIR}/(rank-(?P<rank>\d+)/)?")


def rank_folder(rank: int) -> str:
    """Inside the package's folder. Rank 0's files are where those of a single process are."""
    return f"rank-{rank}/" if rank else ""


def writer_of(name: str) -> int | None:
    """The rank that wrote one of a manifest's files. None for a file of the user's."""
    match = _IN_PACKAGE_DIR.match(name)
    return int(match["rank"] or 0) if match else None


def state_files(verified: Verified) -> StateFiles:
    """Of a checkpoint from several ranks, rank 0's state, with its sharded tensors whole."""
    return RankFiles(verified, 0) if verified.manifest.rank_seeds else StateFiles.of(verified)


class RankFiles(StateFiles):
    """Every array is named "<rank that wrote it>/<its name there>".

    The "data" of a sharded tensor's node lists all of its pieces, and "pieces" says where each belongs.
    """

    def __init__(self, verified: Verified, rank: int) -> None:
        self._folder = verified.folder
        prefix = f"{PACKAGE_DIR}/"
        names = frozenset(
            name.removeprefix(prefix) for name in verified.manifest.files if writer_of(name) is not None
        )
        self._open, self.names = self._open_file, names
        self._by_rank = [self.subfolder(rank_folder(each)) for each in range(verified.manifest.world_size)]
        self._own = self._by_rank[rank]
        self.nodes, self.setup = self._own.nodes, self._own.setup
        self.nodes_by_rank = [files.nodes for files in self._by_rank]
        self.file_of, self._sparse, self._headers = {}, {}, {}
        for writer, files in enumerate(self._by_rank):
            self._add_arrays_of(writer, files)
        self._resolve_references()

    def _open_file(self, name: str) -> BufferedIOBase:
        return (self._folder / PACKAGE_DIR / name).open("rb")

    def read_arrays_from(self, verified: Verified) -> None:
        """For when only the state.json files were verified at first."""
        self._folder = verified.folder

    def _add_arrays_of(self, writer: int, files: StateFiles) -> None:
        for name, file in files.file_of.items():
            self.file_of[f"{writer}/{name}"] = rank_folder(writer) + file
        self._sparse.update({f"{writer}/{name}": stored for name, stored in files._sparse.items()})
        for node in files.nodes:
            if "data" in node:
                node["data"] = [f"{writer}/{name}" for name in node["data"]]

    def _resolve_references(self) -> None:
        all_nodes = [node for nodes in self.nodes_by_rank for node in nodes]
        names: dict[str, list[str]] = defaultdict(list)  # by tensor
        pieces: dict[str, list[dict[str, Any]]] = defaultdict(list)
        for node in all_nodes:
            if "shard" in node and "data" in node:
                names[node["shard"]["tensor"]] += node["data"]
                pieces[node["shard"]["tensor"]].append(node["shard"])
        for node in all_nodes:
            if "shard" in node:
                node.update(data=names[node["shard"]["tensor"]], pieces=pieces[node["shard"]["tensor"]])
            elif "same_as" in node:
                writer, number = node["same_as"]
                node["data"] = self.nodes_by_rank[writer][number]["data"]

    def key_in_file(self, array: str) -> str:
        return array.partition("/")[2]

    def of_actor(self, number: int) -> StateFiles:
        return self._own.of_actor(number)

    def files_of_own_arrays(self) -> set[str]:
        """As the manifest names them. Of a sharded tensor, only the piece that this rank held counts."""
        arrays = []
        for node in self.nodes:
            if "shard" in node:
                pieces = zip(node["data"], node["pieces"], strict=True)
                arrays += [name for name, piece in pieces if piece["offsets"] == node["shard"]["offsets"]]
            else:
                arrays += node.get("data", [])
        return {f"{PACKAGE_DIR}/{self.file_of[name]}" for name in arrays}

    def has_shards_of(self, live: list[Node]) -> bool:
        """Whether the live tensors are sharded as this rank's were."""
        return _shard_regions(self.setup) == _shard_regions(live)

    def paths_that_differ(self) -> list[str]:
        """The values and arrays that were not the same on all ranks. A sharded tensor is one array."""
        first, *others = map(_values_by_path, self.nodes_by_rank)
        paths = dict.fromkeys(path for values in (first, *others) for path in values)
        return [path for path in paths if any(values.get(path) != first.get(path) for values in others)]


def _shard_regions(nodes: list[Node]) -> dict[str, Any]:
    return {
        node["path"]: (node["shard"]["offsets"], node["shard"]["sizes"]) for node in nodes if "shard" in node
    }


def _values_by_path(nodes: list[Node]) -> dict[str, str]:
    values = {}
    for node in nodes:
        if "data" in node:  # equal arrays are stored once, so they have one name
            values[node["path"]] = repr(node["data"])
        for label, value in node["parts"].items():
            if node_ref(value) is None:
                values[join(node["path"], label)] = repr(value)
    return values
