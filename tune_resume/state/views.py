"""Find arrays that lie inside another one's memory. They are stored once, and are views again afterwards."""

import numpy as np

from tune_resume.state.arrays import Array, reach
from tune_resume.state.format.document import Node


def _place(array: Array) -> tuple[int, list[int], bool]:
    """The address, the strides in bytes, and whether the elements lie in order without gaps."""
    if isinstance(array, np.ndarray):
        return array.__array_interface__["data"][0], list(array.strides), array.flags.c_contiguous
    return array.data_ptr(), [stride * array.itemsize for stride in array.stride()], array.is_contiguous()


def mark_views(nodes: list[Node], arrays: dict[int, list[Array]]) -> None:
    """Give each view's node a "view" in place of its array."""
    spans = []
    for number, (array, *_) in arrays.items():
        node = nodes[number]
        if node["kind"] not in ("array", "tensor") or not array.nbytes:
            continue
        if node["kind"] == "tensor" and (array.is_conj() or array.is_neg()):
            continue
        address, strides, dense = _place(array)
        lowest, highest = reach(array.shape, strides)
        start, end = address + lowest, address + highest + array.itemsize
        family = (node["kind"], node.get("device", ""), node["dtype"])
        # Of equal spans, the base is the one that a model holds, or else that setup built.
        rank = (not dense, "in_model" not in node, "origin" not in node, number)
        spans.append((family, start, -end, rank, address, strides))
    base = None
    for family, start, minus_end, (sparse, _, _, number), address, strides in sorted(spans):
        if base and base[0] == family and -minus_end <= base[2]:
            nodes[number]["view"] = {"of": base[3], "offset": address - base[1], "strides": strides}
            del arrays[number]
        elif not sparse:
            base = (family, start, -minus_end, number)
