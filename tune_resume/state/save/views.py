"""Find arrays that lie inside another array's memory. They are stored once, and restored as views."""

from typing import NamedTuple

from tune_resume.state.arrays.base import Array, MemoryLayout, extent
from tune_resume.state.format.document import Node
from tune_resume.state.registry import handler_for_node


class _Span(NamedTuple):
    """The memory that an array covers."""

    group: tuple[str, str, int]  # a view has the kind, dtype and memory of its base
    start: int
    end: int
    number: int
    layout: MemoryLayout


def mark_views(nodes: list[Node], arrays: dict[int, list[Array]]) -> None:
    """Give each view's node a "view" field, and remove its array from `arrays`."""

    def bases_first(span: _Span) -> tuple[object, ...]:
        # Of equal spans, prefer a contiguous array, then one in a model, then one that setup built,
        # then one that is still in setup's memory.
        node = nodes[span.number]
        preference = (not span.layout.contiguous, "in_model" not in node, "origin" not in node)
        return span.group, span.start, -span.end, preference, "rebound" in node, span.number

    base = None
    for span in sorted(_spans(nodes, arrays), key=bases_first):
        if base and base.group == span.group and span.end <= base.end:
            offset = span.layout.address - base.start
            nodes[span.number]["view"] = {"of": base.number, "offset": offset, "strides": span.layout.strides}
            del arrays[span.number]
        elif span.layout.contiguous:
            base = span


def _spans(nodes: list[Node], arrays: dict[int, list[Array]]) -> list[_Span]:
    spans = []
    for number, held in arrays.items():
        node, array = nodes[number], held[0]
        library = handler_for_node(node).array_library
        layout = library.memory_layout(array) if library and array.nbytes else None
        if layout:
            lowest, highest = extent(array.shape, layout.strides)
            start, end = layout.address + lowest, layout.address + highest + array.itemsize
            spans.append(_Span((node["kind"], node["dtype"], layout.memory), start, end, number, layout))
    return spans
