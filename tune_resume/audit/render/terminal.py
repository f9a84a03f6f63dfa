"""Print to a terminal. Text from the audited folder is shown as it is, never interpreted as markup."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "cyan"}


def _escape(value: object) -> str:
    """Escape control characters, which could move the cursor, retitle the window or forge a line."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def print_line(text: str = "", style: str = "", to_stderr: bool = False) -> None:
    Console(stderr=to_stderr).print(Text(_escape(text), style), soft_wrap=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(Text(_escape(heading)), overflow="fold")
    for row in rows:
        table.add_row(*(Text("-" if cell is None else _escape(cell)) for cell in row))
    console = Console()
    if not console.is_terminal:  # do not wrap lines in a file or a pipe
        console.width = 10_000
    console.print(table)


def progress_bar(items: Iterable[Any], total: int) -> Iterable[Any]:
    console = Console(stderr=True)
    if total == 0 or not console.is_terminal:
        return items
    from rich.progress import track  # slow to import, and `status` never needs it

    return track(items, "Checking checkpoints", total, console=console, transient=True)


def clear_screen() -> None:
    """Does nothing to a file or a pipe."""
    Console().clear()


def count_statuses(statuses: Sequence[str]) -> str:
    """Such as "3 trials (2 TERMINATED, 1 RUNNING)"."""
    total = count_of(len(statuses), "trial")
    listed = ", ".join(f"{count:,} {status}" for status, count in Counter(statuses).most_common())
    return f"{total} ({listed})" if listed else total


def count_of(count: int, noun: str) -> str:
    """Such as "1 trial" or "1,200 trials"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
