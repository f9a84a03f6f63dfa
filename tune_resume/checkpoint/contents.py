"""What a checkpoint's automatic state holds, attribute by attribute. Needs no torch, and unpickles nothing."""

import json
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import xxhash

from tune_resume.checkpoint.state_files import DOCUMENT, Node, StateFiles, describe, join, target
from tune_resume.checkpoint.verify import BLOCK, open_verified
from tune_resume.errors import CheckpointDamaged
from tune_resume.storage.place import Place

_LEFT_OUT = ("left_out", "lock", "logger", "owner")
_PACKED = {"float64": "d", "float32": "f", "float16": "e", "int64": "q", "int32": "i", "bool": "?"}


@dataclass(frozen=True)
class Item:
    description: str
    size: int  # of its arrays, in bytes
    digest: str  # equal if and only if the values are


def list_contents(checkpoint: Place) -> dict[str, Item]:
    """By dotted path. Raises `CheckpointDamaged` if the checkpoint is."""
    with open_verified(checkpoint) as verified:
        try:
            return dict(_items(StateFiles.of(verified), ""))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise CheckpointDamaged(
                f"{checkpoint.name}'s {DOCUMENT} is not a saved state: {error!r}"
            ) from None


def _items(files: StateFiles, prefix: str) -> Iterator[tuple[str, Item]]:
    nodes, paths = files.nodes, _paths(files.nodes)
    for number, node in enumerate(nodes):
        path, parts = prefix + paths[number], node["parts"]
        plain = {label: value for label, value in parts.items() if target(value) is None}
        if node["kind"] == "actor":
            yield from _items(files.of_actor(number), f"{path}.")
        elif node["kind"] in _LEFT_OUT:
            yield path, Item(f"{describe(node)}, not saved", 0, _digest(node["kind"]))
        elif "data" in node or "view" in node or "columns" in node:
            yield path, _array_item(files, node, paths, plain)
            parts = {label: value for label, value in parts.items() if label not in plain}
        elif node["kind"] in ("list", "set", "deque") and len(plain) == len(parts):
            shown = ", ".join(_show(value) for label, value in plain.items() if label[0] == "[")
            yield path, Item(_shorten(f"{describe(node)} [{shown}]"), 0, _digest(node["kind"], plain))
            continue
        elif number > 1 and (not parts or node["kind"] in ("module", "optimizer", "object", "keras")):
            yield path, Item(describe(node), 0, _digest(describe(node)))
        for label, value in parts.items():
            slot, inner = prefix + _slot(nodes, paths, number, label), target(value)
            if label.endswith(":key") or slot == prefix + paths[inner or 0]:
                continue
            if inner is None:
                yield slot, Item(_shorten(_show(value)), 0, _digest(value))
            else:
                yield slot, Item(f"the same as {prefix}{paths[inner]}", 0, _digest(paths[inner]))


def _paths(nodes: list[Node]) -> list[str]:
    """As stored, except that an optimizer's entries are named after their parameters."""
    paths = [node["path"] for node in nodes]
    for number, node in enumerate(nodes):
        for label, value in node["parts"].items():
            inner = target(value)
            if inner is not None and inner > number and nodes[inner]["path"] == join(node["path"], label):
                paths[inner] = _slot(nodes, paths, number, label)
    return paths


def _slot(nodes: list[Node], paths: list[str], number: int, label: str) -> str:
    key = target(nodes[number]["parts"].get(label + ":key"))
    named = key is not None and not nodes[key]["path"].endswith(":key")
    return join(paths[number], f"[{nodes[key]['path']}]" if named and key else label)


def _array_item(files: StateFiles, node: Node, paths: list[str], plain: dict[str, Any]) -> Item:
    description, view = describe(node), node.get("view")
    digest = xxhash.xxh3_128(_digest(description, plain, node.get("columns")).encode())
    size, block = 0, memoryview(bytearray(BLOCK))
    if view:
        description += f", a view of {paths[view['of']]}"
        digest.update(_digest(view["offset"], view["strides"]).encode())
    for name in (files.nodes[view["of"]] if view else node).get("data", ()):
        length = files.span(name)[1]
        for start in range(0, length, BLOCK):
            files.read_into(name, piece := block[: min(BLOCK, length - start)], start)
            digest.update(piece)
        size += 0 if view else length
    if not view and node.get("shape") in ([], [1]) and node["dtype"] in _PACKED:
        description += f" = {struct.unpack_from('<' + _PACKED[node['dtype']], block)[0]!r}"
    if plain.get(".requires_grad") is False and node["class"].endswith("Parameter"):
        description += ", frozen"
    return Item(description, size, digest.hexdigest())


def _digest(*values: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(values).encode())


def _show(value: Any) -> str:
    if not isinstance(value, dict):
        return repr(value)
    ((tag, body),) = value.items()
    if tag == "tuple":
        return f"({', '.join(map(_show, body))})"
    if tag == "numpy" and body[0] in _PACKED:
        return f"{body[0]}({struct.unpack('<' + _PACKED[body[0]], bytes.fromhex(body[1]))[0]!r})"
    return body if tag == "float" else f"{tag.replace('_', ' ')} {_show(body)}"


def _shorten(text: str) -> str:
    return text if len(text) <= 72 else f"{text[:69]}..."
