"""Record which saved objects `setup` had put in a dataset. `restore/inputs.py` fills those in place."""

from typing import Any, Protocol

from tune_resume.state.arrays.base import Array
from tune_resume.state.arrays.safetensors import fingerprint
from tune_resume.state.format.document import Node
from tune_resume.state.handlers.base import SaveContext
from tune_resume.state.handlers.dataset_inputs import Input
from tune_resume.state.names import module_name
from tune_resume.state.registry import handler_for_node
from tune_resume.state.save.columns import ColumnPacker


class FinishedWalk(SaveContext, Protocol):
    nodes: list[Node]
    objects: list[Any]
    arrays: dict[int, list[Array]]
    numbers: dict[int, int]
    packer: ColumnPacker


def mark_inputs(walk: FinishedWalk) -> None:
    """Give "input_origins" to the node of each dataset that has saved attributes."""
    for node, dataset in zip(walk.nodes, walk.objects, strict=True):
        if "origin" in node and handler_for_node(node).is_dataset:
            for name, attribute in walk.memo.get(id(dataset), {}).items():
                if attribute.is_saved and (origins := _origins(attribute, walk)):
                    node.setdefault("input_origins", {})[name] = origins


def _is_inside_table(obj: Any) -> bool:
    """These cache their old values, so a pandas table is filled with new ones."""
    return module_name(type(obj)).startswith("pandas.core.internals")


def _origins(attribute: Input, walk: FinishedWalk) -> dict[str, Any] | None:
    nodes: list[list[Any]] = []
    runs: list[list[int]] = []
    seen: set[int] = set()
    for index, obj in enumerate(attribute.objects):
        if obj is None:
            continue
        number, row = walk.numbers.get(id(obj)), walk.packer.rows.get(id(obj))
        if id(obj) in seen or (number is None and row is None) or _is_inside_table(obj):
            attribute.objects[index] = None  # or data that training has replaced would stay in memory
            continue
        seen.add(id(obj))
        if row is not None:
            if runs and (row - runs[-1][0], index - runs[-1][1]) == (runs[-1][2], runs[-1][2]):
                runs[-1][2] += 1
            else:
                runs.append([row, index, 1])
        elif number is not None and "origin" not in walk.nodes[number]:
            was_written_to = attribute.was_written_to(index, walk)
            library = handler_for_node(walk.nodes[number]).array_library
            # With its hash, a restore need not write to an equal array, whose memory may be read-only.
            is_hashed = not was_written_to and number in walk.arrays
            content = fingerprint(walk.arrays[number][0], library).hash if library and is_hashed else None
            nodes.append([number, index, type(obj).__name__, was_written_to, content])
    return {"layout": attribute.layout, "nodes": nodes, "rows": runs} if nodes or runs else None
