"""Read the automatic state's JSON and safetensors files. Nothing that they name is imported or run."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from io import SEEK_END, BufferedIOBase
from typing import Any

import numpy as np

from tune_resume.checkpoint.verify import Verified
from tune_resume.errors import CheckpointDamaged
from tune_resume.state.format import kinds
from tune_resume.state.format.sparse import SparseBytes
from tune_resume.storage.layout import PACKAGE_DIR
from tune_resume.storage.records import refuse_newer_format, refuse_unknown

DOCUMENT = "state.json"
SINGLE_ARRAY_KEY = "array"  # the key in a file of one array, whose bytes must not depend on its path
ROOTS = 0  # the node that holds the top-level attributes
RNG_STATE = 1  # the node that holds the state of the global random generators
KEY_SUFFIX = ":key"  # ends the label of a dict's key, unless the key is a string
MAX_PATH_LENGTH = 400  # keeps the total size of the paths along a long chain of objects linear
_FIELDS = ("format", "arrays", "sparse", "nodes", "setup")

Node = dict[str, Any]  # one saved object; docs/state.md lists the fields
Column = dict[str, Any]  # one column of a long container


def to_compact_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), check_circular=False).encode()


def node_ref(value: Any) -> int | None:
    """The number of the node that a stored value refers to. None for a plain value."""
    return int(value[0]) if type(value) is list else None


def row_ref(value: Any) -> int | None:
    """The number of the long container's item that a stored value refers to, if it does."""
    return value.get("row") if type(value) is dict else None


def join(path: str, label: str) -> str:
    """The path of a part, from its parent's path and its label."""
    return (path + label).lstrip(".") if len(path) < MAX_PATH_LENGTH else path


def actor_folder(number: int) -> str:
    return f"actor-{number}/"


def describe(node: Node) -> str:
    name = str(node.get("class", node["kind"])).rpartition(":")[2]
    if "shape" in node:
        return f"{node.get('dtype', name)} {'unbuilt' if node['shape'] is None else node['shape']}"
    if "length" in node:
        return f"{name} of {node['length']:,}"
    return f"pickled {name}" if node["kind"] == kinds.PICKLE else str(node.get("name", name))


class StateFiles:
    """The parsed state.json, and access to the arrays. `names` lists the files that may be opened."""

    def __init__(self, open_file: Callable[[str], BufferedIOBase], names: frozenset[str]) -> None:
        self._open, self.names = open_file, names
        document = json.loads(self.read(DOCUMENT))
        refuse_newer_format(document["format"], "The checkpoint's state")
        refuse_unknown("field", document, _FIELDS, "The checkpoint's state")
        self.nodes: list[Node] = document["nodes"]
        self.setup: list[Node] = document["setup"]
        self.file_of: dict[str, str] = document["arrays"]
        self._sparse = {name: SparseBytes(**fields) for name, fields in document.get("sparse", {}).items()}
        self._headers: dict[str, tuple[int, dict[str, Any]]] = {}

    @classmethod
    def of(cls, verified: Verified) -> StateFiles:
        prefix = f"{PACKAGE_DIR}/"
        names = frozenset(
            name.removeprefix(prefix) for name in verified.manifest.files if name.startswith(prefix)
        )
        return cls(lambda name: (verified.folder / PACKAGE_DIR / name).open("rb"), names)

    def expose_path(self, path: str) -> None:
        """Add a nested value, such as "agent.model", to the top-level attributes under that name."""
        value, rest = [ROOTS], f".{path}"
        while rest:
            number = node_ref(value)
            parts = {} if number is None else self.nodes[number]["parts"]
            labels = [
                label for label in parts if rest == label or rest.startswith((f"{label}.", f"{label}["))
            ]
            if not labels:
                return
            label = max(labels, key=len)  # a dict's key may itself contain a dot
            value, rest = parts[label], rest.removeprefix(label)
        self.nodes[ROOTS]["parts"][f".{path}"] = value

    def of_actor(self, number: int) -> StateFiles:
        return self.subfolder(actor_folder(number))

    def subfolder(self, folder: str) -> StateFiles:
        """The state that another process saved there. `folder` ends with a slash."""
        names = frozenset(name.removeprefix(folder) for name in self.names if name.startswith(folder))
        return StateFiles(lambda name: self.open(folder + name), names)

    def open(self, name: str) -> BufferedIOBase:
        if name not in self.names:
            raise CheckpointDamaged(f"its manifest does not list {PACKAGE_DIR}/{name}")
        return self._open(name)

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def _header(self, name: str) -> tuple[int, dict[str, Any]]:
        """Where the data starts in a safetensors file, and the file's header."""
        if name not in self._headers:
            with self.open(name) as file:
                length = int.from_bytes(file.read(8), "little")
                if length > file.seek(0, SEEK_END):
                    raise CheckpointDamaged(f"{PACKAGE_DIR}/{name} is not a safetensors file")
                file.seek(8)
                self._headers[name] = 8 + length, json.loads(file.read(length))
        return self._headers[name]

    def entry(self, array: str) -> dict[str, Any]:
        header = self._header(self.file_of[array])[1]
        key = self.key_in_file(array)
        return dict(header[key if key in header else SINGLE_ARRAY_KEY])

    def key_in_file(self, array: str) -> str:
        return array

    def span(self, array: str) -> tuple[int, int]:
        """Where an array's stored bytes start in its file, and how many they are."""
        start, end = self.entry(array)["data_offsets"]
        return self._header(self.file_of[array])[0] + start, end - start

    def is_sparse(self, array: str) -> bool:
        return array in self._sparse

    def size(self, array: str) -> int:
        """How many bytes the array has in memory."""
        return self._sparse[array].size if array in self._sparse else self.span(array)[1]

    def read_into(self, array: str, memory: Any, skip: int = 0) -> None:
        """Fill a flat buffer of bytes, from `skip` bytes into the array."""
        sparse = self._sparse.get(array)
        if sparse and skip + len(memory) <= sparse.size:
            sparse.expand_into(np.asarray(memory), skip, partial(self._read_stored, array))
        else:
            self._read_stored(array, memory, skip)

    def _read_stored(self, array: str, memory: Any, skip: int) -> None:
        start, size = self.span(array)
        with self.open(self.file_of[array]) as file:
            file.seek(start + skip)
            if skip + len(memory) > size or file.readinto(memory) != len(memory):
                raise CheckpointDamaged(
                    f"{PACKAGE_DIR}/{self.file_of[array]} holds too few bytes for {array}"
                )
