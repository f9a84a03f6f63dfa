"""Text for a terminal. What comes from the folder is shown, never interpreted."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.progress import track
from rich.table import Table
from rich.text import Text

COLOURS = {"error": "bold red", "warning": "bold yellow", "info": "cyan"}


def printable(text: object) -> str:
    """Control characters could move the cursor, retitle the window or forge a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def say(text: str = "", style: str = "", to_stderr: bool = False) -> None:
    Console(stderr=to_stderr).print(Text(printable(text), style), soft_wrap=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    grid = Table(box=None, pad_edge=False)
    for heading in headings:
        grid.add_column(Text(printable(heading)), overflow="fold")
    for row in rows:
        grid.add_row(*(Text("-" if cell is None else printable(cell)) for cell in row))
    console = Console()
    if not console.is_terminal:  # a file or a pipe has no width to fold at
        console.width = 10_000
    console.print(grid)


def progress(items: Iterable[Any], total: int) -> Iterable[Any]:
    console = Console(stderr=True)
    if not (total and console.is_terminal):
        return items
    return track(items, "Checking checkpoints", total, console=console, transient=True)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
