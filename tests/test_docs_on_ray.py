"""The Python blocks of each page, run together as one script."""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
IMPORTED = r"(?m)^(?:import|from) (\w+)"


def libraries_of(block):
    imported = re.findall(IMPORTED, block)
    return [*imported, "gymnasium"] if "ray.rllib" in block else imported  # Ray has RLlib, but not its needs


def code_of(page):
    """Without the blocks that need a library which is not installed. tests/frameworks runs those."""
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    if page.name == "frameworks.md":
        blocks = [block for block in blocks if all(map(find_spec, libraries_of(block)))]
    return "\n".join(blocks)


@pytest.mark.docs
@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path):
    (tmp_path / "page.py").write_text(code_of(page))
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", page.read_text()):
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / target if target else page).read_text())
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
