"""How a benchmark records its figures: one call for each row, as soon as it is measured.

A missed target is a row like any other. A wrong result is not: the benchmark then exits with an error.
"""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

# Set by run_all. A benchmark that is run by itself only prints its rows.
ROWS_FILE = "BENCHMARK_ROWS_FILE"


@dataclass(frozen=True)
class Row:
    what: str
    measured: str
    target: str
    met: bool | None

    @property
    def verdict(self) -> str:
        return {True: "Met", False: "Missed", None: ""}[self.met]


def record(what: str, measured: str, target: str = "", met: bool | None = None) -> None:
    """A row in words. With no target, it is a figure for information."""
    row = Row(what, measured, target, None if met is None else bool(met))
    print(f"{what}: {measured}" + (f" (target: {target}) {row.verdict}" if target else ""), flush=True)
    if path := os.environ.get(ROWS_FILE):
        with open(path, "a") as file:
            file.write(json.dumps(asdict(row)) + "\n")


def at_most(what: str, value: float, limit: float, detail: str = "", unit: str = "x") -> None:
    """`detail` gives the figures behind a ratio, such as "0.82 s against 0.91 s"."""
    record(what, _shown(value, unit, detail), f"{limit:g}{unit} or less", value <= limit)


def at_least(what: str, value: float, limit: float, detail: str = "", unit: str = "x") -> None:
    record(what, _shown(value, unit, detail), f"{limit:g}{unit} or more", value >= limit)


def plot_path() -> Path | None:
    """Where to save the benchmark's plot, if run_all is there to take it."""
    path = os.environ.get(ROWS_FILE)
    return Path(path).with_suffix(".png") if path else None


def read(path: Path) -> list[Row]:
    lines = path.read_text().splitlines() if path.exists() else []
    return [Row(**json.loads(line)) for line in lines]


def _shown(value: float, unit: str, detail: str) -> str:
    digits = 3 if abs(value) < 0.1 else 2
    return f"{value:.{digits}f}{unit}" + (f" ({detail})" if detail else "")
