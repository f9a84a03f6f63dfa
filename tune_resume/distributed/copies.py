"""Finds the arrays that several ranks hold, and leaves each to one of them to write."""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from tune_resume.distributed.group import Group
from tune_resume.errors import UnsavableState
from tune_resume.state.arrays.safetensors import fingerprint
from tune_resume.state.registry import library_of
from tune_resume.state.save.capture import Capture


class _Contents(NamedTuple):
    """Equal on ranks whose node holds the same arrays."""

    name: str
    size: int  # in bytes
    hashes: tuple[str, ...] = ()
    # A shard is not hashed: torch keeps the replicas of one shard equal.
    shard_offsets: tuple[int, ...] = ()
    shard_elements: int = 0
    tensor_elements: int = 0


def leave_copies_to_one_rank(capture: Capture, group: Group) -> None:
    """Collective. Takes out of the capture what another rank will write."""
    own = {number: _contents(capture, number, group) for number in capture.arrays}
    holders: dict[_Contents, dict[int, int]] = defaultdict(dict)  # node numbers, by rank
    for rank, listed in enumerate(group.all_gather("comparing arrays", own)):
        for number, contents in listed.items():
            holders[contents].setdefault(rank, number)
    _refuse_incomplete_tensors(list(holders))

    writers = {}
    bytes_to_write: Counter[int] = Counter()
    for contents in sorted(holders, key=lambda contents: (len(holders[contents]), -contents.size)):
        writer = writers[contents] = min(holders[contents], key=lambda rank: bytes_to_write[rank])
        bytes_to_write[writer] += contents.size
    for number, contents in own.items():
        if (writer := writers[contents]) != group.rank:
            capture.leave_out_arrays(number)
            if "shard" not in capture.nodes[number]:
                capture.nodes[number]["same_as"] = [writer, holders[contents][writer]]


def _contents(capture: Capture, number: int, group: Group) -> _Contents:
    node, arrays = capture.nodes[number], capture.arrays[number]
    size = sum(array.nbytes for array in arrays)
    if shard := node.get("shard"):
        elements = math.prod(shard["sizes"]), math.prod(node["shape"])
        return _Contents(shard["tensor"], size, (), tuple(shard["offsets"]), *elements)
    hashes = [fingerprint(array, library_of(array)).hash for array in arrays] if group.size > 1 else []
    return _Contents(node["path"], size, tuple(hashes))


def _refuse_incomplete_tensors(distinct: list[_Contents]) -> None:
    found: Counter[tuple[str, int]] = Counter()
    for contents in distinct:
        found[contents.name, contents.tensor_elements] += contents.shard_elements
    for (name, expected), count in found.items():
        if count != expected:
            raise UnsavableState(
                f"{name.rpartition('@')[0]} is sharded, and the ranks that track it hold {count:,} of its "
                f"{expected:,} elements. Track it on every rank, under the same name."
            )
