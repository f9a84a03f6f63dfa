"""Runs the benchmarks in turn, and writes each one's table into docs/benchmarks.md as soon as it ends.

Nothing else should be running. A missed target is shown in its table. A wrong result, a crash or a
benchmark that runs out of time makes the exit status 1, and the others still run.
"""

import argparse
import datetime
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

from benchmarks import rows
from benchmarks.processes import running

ROOT = Path(__file__).parent.parent
# In minutes, with room to spare: they are there to end a hang.
LIMITS = {
    "checkpoint_small_things": 2,
    "checkpoint_buffers": 1.5,
    "checkpoint_speed": 2,
    "checkpoint_background": 1,
    "checkpoint_sharded": 1.5,
    "checkpoint_frozen": 3,
    "batches_speed": 2,
    "audit_speed": 3,
    "search_scaling": 4,
    "search_speed": 9,
    "peers": 22,
    "search_quality": 8,
    "faults": 8,
    "resume_check": 12,
}


def machine():
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return (
        f"{os.cpu_count()} cores ({model[1] if model else platform.machine()}), {platform.system()}, "
        f"Python {platform.python_version()}, Ray {version('ray')}, torch {version('torch')}"
    )


def table(found):
    lines = [("What", "Measured", "Target", "Verdict"), ("---",) * 4]
    lines += [
        (row.what, row.measured, row.target, row.verdict.replace("Missed", "**Missed**")) for row in found
    ]
    width = 4 if any(row.target for row in found) else 2
    return "\n".join(
        "| " + " | ".join(cell.replace("|", r"\|") for cell in line[:width]) + " |" for line in lines
    )


def markers(name):
    return f"<!-- {name}: written by make bench -->\n", f"<!-- end of {name} -->"


def publish(name, rows_file, problem, page):
    """With no new rows, the old table stays."""
    if not (found := rows.read(rows_file)):
        return
    parts = [table(found)]
    if problem:
        parts.append(f"**This table is incomplete or wrong: the benchmark {problem}.**")
    if (plot := rows_file.with_suffix(".png")).exists():
        shutil.copy(plot, page.parent)
        parts.append(f"![The plot of {name}]({plot.name})")
    parts.append(f"Measured on {datetime.date.today()}: {machine()}.")
    start, end = markers(name)
    before, rest = page.read_text().split(start)
    _, after = rest.split(end)
    page.write_text(before + start + "\n" + "\n\n".join(parts) + "\n\n" + end + after)


def run(name, command, limit_s, rows_file, page):
    """Returns what went wrong, or an empty string."""
    for stale in (rows_file, rows_file.with_suffix(".png")):
        stale.unlink(missing_ok=True)
    problem = "was interrupted"
    try:
        with running(command, cwd=ROOT, env={**os.environ, rows.ROWS_FILE: str(rows_file)}) as process:
            problem = "failed" if process.wait(limit_s) else ""
    except subprocess.TimeoutExpired:
        problem = "ran out of time"
    finally:
        publish(name, rows_file, problem, page)
    return problem


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default, all: {', '.join(LIMITS)}")
    parser.add_argument("--stretch", type=float, default=1, help="multiplies the limits, for a slow machine")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in LIMITS]:
        parser.error(f"no benchmark is named {', '.join(unknown)}. Choose from: {', '.join(LIMITS)}")
    names, summary, any_problem = arguments.names or list(LIMITS), [], False
    (folder := ROOT / "runs" / "benchmarks").mkdir(parents=True, exist_ok=True)
    for number, name in enumerate(names, 1):
        minutes, started, rows_file = (
            LIMITS[name] * arguments.stretch,
            time.monotonic(),
            folder / f"{name}.jsonl",
        )
        print(f"\n== {number} of {len(names)}: {name}, for at most {minutes:g} min", flush=True)
        command = [sys.executable, "-u", "-m", f"benchmarks.{name}"]
        problem = run(name, command, 60 * minutes, rows_file, ROOT / "docs" / "benchmarks.md")
        verdicts = [row.verdict for row in rows.read(rows_file)]
        summary.append(
            f"{name} {problem or 'finished'} after {time.monotonic() - started:.0f} s. "
            f"Targets met: {verdicts.count('Met')}, missed: {verdicts.count('Missed')}"
        )
        print(f"== {summary[-1]}", flush=True)
        any_problem |= bool(problem)
    print("", *summary, sep="\n")
    return int(any_problem)


if __name__ == "__main__":
    sys.exit(main())
