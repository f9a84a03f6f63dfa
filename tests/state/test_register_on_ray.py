import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.extra
def test_a_scripts_registration_reaches_workers_reused_workers_and_child_actors(tmp_path):
    script = Path(__file__).parent / "programs/registered_search.py"
    subprocess.run([sys.executable, script, tmp_path], check=True, timeout=240)
    found = json.loads((tmp_path / "found.json").read_text())
    assert (tmp_path / "class died").exists() and (tmp_path / "function died").exists()
    positions, pids = zip(*found["class"], strict=True)
    assert positions == (33, 33) and len(set(pids)) == 1
    assert found["function"][0][0] == 3
