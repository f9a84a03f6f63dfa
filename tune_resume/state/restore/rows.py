"""Match the mutable items ("rows") of stored long containers with those of live ones."""

from collections.abc import Iterator, Mapping

from tune_resume.state.format.document import Node
from tune_resume.state.registry import REGISTRY
from tune_resume.state.restore.columns import CONTAINER_FORMS, all_columns


def pair_rows(stored: list[Node], live: list[Node], pairs: Mapping[int | None, int]) -> dict[int, int]:
    """Live row numbers, by stored number, for the paired containers that hold the same forms of item."""
    rows: dict[int, int] = {}
    for stored_number, live_number in pairs.items():
        assert stored_number is not None
        first, second = stored[stored_number], live[live_number]
        if "columns" in first and first["columns"] == second.get("columns") and _same_keys(first, second):
            rows.update((first["first_row"] + n, second["first_row"] + n) for n in range(_row_count(first)))
    return rows


def _same_keys(first: Node, second: Node) -> bool:
    """Items are matched by position, so two dicts need their keys in one order."""
    key_arrays = [column["data"] for column in all_columns(first["columns"][:-1]) if "data" in column]
    return all(first["hashes"][index] == second["hashes"][index] for index in key_arrays)


def _row_count(node: Node) -> int:
    return sum(_row_counts(node))


def _row_counts(node: Node) -> Iterator[int]:
    for column in all_columns(node["columns"]):
        if column["form"] in CONTAINER_FORMS:
            yield column["count"]
        elif REGISTRY.library_for_column(column["form"]):
            yield column["shape"][0]
