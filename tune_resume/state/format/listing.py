"""What a checkpoint's automatic state holds, attribute by attribute. Needs no torch and unpickles nothing."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import xxhash

from tune_resume.checkpoint.verify import BLOCK, Verified, open_verified
from tune_resume.errors import CheckpointDamaged
from tune_resume.state.format import kinds
from tune_resume.state.format.document import (
    DOCUMENT,
    KEY_SUFFIX,
    RNG_STATE,
    Node,
    StateFiles,
    describe,
    join,
    node_ref,
)
from tune_resume.state.format.ranks import RankFiles, state_files
from tune_resume.storage.path import StoragePath

MAX_DESCRIPTION_LENGTH = 72
_FLOAT_DTYPES = {"F16": "float16", "F32": "float32", "F64": "float64"}
_NUMERIC = {
    "bool",
    "float16",
    "float32",
    "float64",
    *(f"int{bits}" for bits in (8, 16, 32, 64)),
    *(f"uint{bits}" for bits in (8, 16, 32, 64)),
}


@dataclass(frozen=True)
class Item:
    description: str
    size: int  # of its arrays, in bytes
    digest: str  # equal if and only if the values are


Entry = tuple[str, Item, Callable[[], list[Any]]]  # a path, its item, and a function that reads its values


def list_contents(checkpoint: StoragePath) -> dict[str, Item]:
    """By dotted path. Raises `CheckpointDamaged` if the checkpoint is."""
    with open_verified(checkpoint) as verified:
        try:
            return {path: item for path, item, _ in _entries_of_all_ranks(verified)}
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise CheckpointDamaged(
                f"{checkpoint.name}'s {DOCUMENT} is not a saved state: {error!r}"
            ) from None


def each_item(checkpoint: StoragePath) -> Iterator[tuple[str, Item, list[Any]]]:
    """Each path with its item and the plain values or flat arrays behind it, read one at a time."""
    with open_verified(checkpoint) as verified:
        for path, item, read in _entries_of_all_ranks(verified):
            yield path, item, read()


def _entries_of_all_ranks(verified: Verified) -> Iterator[Entry]:
    """Rank 0's, and then those of each other rank that differ from it."""
    digests = {}
    for path, item, read in _entries(state_files(verified), ""):
        digests[path] = item.digest
        yield path, item, read
    for rank in range(1, verified.manifest.world_size):
        for path, item, read in _entries(RankFiles(verified, rank), ""):
            if digests.get(path) != item.digest:
                yield f"{path} (rank {rank})", item, read


def _entries(files: StateFiles, prefix: str) -> Iterator[Entry]:
    nodes, paths = files.nodes, _paths(files.nodes)
    for number, node in enumerate(nodes):
        path, parts, kind = prefix + paths[number], node["parts"], node["kind"]
        plain = {label: value for label, value in parts.items() if node_ref(value) is None}
        if kind == kinds.ACTOR:
            yield from _entries(files.of_actor(number), f"{path}.")
        elif kind in kinds.NOT_SAVED:
            yield path, Item(f"{describe(node)}, not saved", 0, _digest(kind)), list
        elif "data" in node or "view" in node or "columns" in node:
            yield path, _array_item(files, node, paths, plain), partial(_arrays, files, node)
            parts = {label: value for label, value in parts.items() if label not in plain}
        elif kind in kinds.SHOWN_ON_ONE_LINE and len(plain) == len(parts):
            shown = ", ".join(_show(value) for label, value in plain.items() if label[0] == "[")
            compared = sorted(map(repr, plain.values())) if kind == kinds.SET else plain
            item = Item(_shorten(f"{describe(node)} [{shown}]"), 0, _digest(kind, compared))
            yield path, item, partial(_numbers, *plain.values())
            continue
        elif number > RNG_STATE and (not parts or kind in kinds.SHOWN_WITH_CLASS):
            yield path, Item(describe(node), 0, _digest(describe(node))), list
        for label, value in parts.items():
            if label.endswith(KEY_SUFFIX):
                continue
            part_path, inner = prefix + _part_path(nodes, paths, number, label), node_ref(value)
            if inner is None:
                yield part_path, Item(_shorten(_show(value)), 0, _digest(value)), partial(_numbers, value)
            elif part_path != prefix + paths[inner]:
                yield part_path, Item(f"the same as {prefix}{paths[inner]}", 0, _digest(paths[inner])), list


def _paths(nodes: list[Node]) -> list[str]:
    """As stored, except that an optimizer's entries are named after their parameters."""
    paths = [node["path"] for node in nodes]
    for number, node in enumerate(nodes):
        for label, value in node["parts"].items():
            inner = node_ref(value)
            if inner is not None and inner > number and nodes[inner]["path"] == join(node["path"], label):
                paths[inner] = _part_path(nodes, paths, number, label)
    return paths


def _part_path(nodes: list[Node], paths: list[str], number: int, label: str) -> str:
    key = node_ref(nodes[number]["parts"].get(label + KEY_SUFFIX))
    if key is not None and not nodes[key]["path"].endswith(KEY_SUFFIX):
        label = f"[{nodes[key]['path']}]"
    return join(paths[number], label)


def _array_item(files: StateFiles, node: Node, paths: list[str], plain: dict[str, Any]) -> Item:
    description, view = describe(node), node.get("view")
    digest = xxhash.xxh3_128(_digest(description, plain, node.get("columns")).encode())
    size, block = 0, memoryview(bytearray(BLOCK))
    if view:
        description += f", a view of {paths[view['of']]}"
        digest.update(_digest(view["offset"], view["strides"]).encode())
    for name in _array_names(files, node):
        length = files.size(name)
        for start in range(0, length, BLOCK):
            piece = block[: min(BLOCK, length - start)]
            files.read_into(name, piece, start)
            digest.update(piece)
        if not view:
            size += length
    if not view and node.get("shape") in ([], [1]) and node["dtype"] in _NUMERIC:
        description += f" = {np.frombuffer(block, node['dtype'], 1)[0]}"
    if len(node.get("pieces", ())) > 1:
        description += f", in {len(node['pieces'])} shards"
    if plain.get(".requires_grad") is False and node["class"].endswith("Parameter"):
        description += ", frozen"
    return Item(description, size, digest.hexdigest())


def _array_names(files: StateFiles, node: Node) -> list[str]:
    """For a view, those of its base."""
    node_with_bytes = files.nodes[node["view"]["of"]] if "view" in node else node
    return node_with_bytes.get("data", [])


def _arrays(files: StateFiles, node: Node) -> list[Any]:
    arrays: list[Any] = []
    for name in _array_names(files, node):
        raw = np.empty(files.size(name), np.uint8)
        files.read_into(name, raw)
        dtype = files.entry(name)["dtype"]
        if dtype == "BF16":  # the upper half of a float32
            arrays.append((raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32))
        elif dtype in _FLOAT_DTYPES:
            arrays.append(raw.view(_FLOAT_DTYPES[dtype]))
        else:
            arrays.append(raw)
    return arrays


def _numbers(*values: Any) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, dict) and "tuple" in value:
            found += _numbers(*value["tuple"])
        elif isinstance(value, dict) and "numpy" in value and value["numpy"][0] in _NUMERIC:
            found.append(np.frombuffer(bytes.fromhex(value["numpy"][1]), value["numpy"][0])[0])
        else:
            found.append(value)
    return found


def _digest(*values: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(values).encode())


def _show(value: Any) -> str:
    if not isinstance(value, dict):
        return repr(value)
    ((tag, body),) = value.items()
    if tag == "tuple":
        return f"({', '.join(map(_show, body))})"
    if tag == "numpy" and body[0] in _NUMERIC:
        return f"{body[0]}({_numbers(value)[0]})"
    return body if tag in ("float", "int") else f"{tag.replace('_', ' ')} {_show(body)}"


def _shorten(text: str) -> str:
    return text if len(text) <= MAX_DESCRIPTION_LENGTH else text[: MAX_DESCRIPTION_LENGTH - 3] + "..."
