"""Runs the snippet in one section of docs/frameworks.md."""

import os
from pathlib import Path

PAGE = Path(__file__).parents[3] / "docs/frameworks.md"


def run_snippet(title, working_directory):
    """Returns the names of the checkpoints that it made."""
    section = PAGE.read_text().partition(f"\n## {title}\n")[2]
    os.chdir(working_directory)
    exec(section.partition("```python\n")[2].partition("```")[0], {"__name__": "snippet"})
    return sorted(path.name for path in Path("runs").glob("*/checkpoint_*"))
