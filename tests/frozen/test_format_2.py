"""What was stored in format 2 opens in every later release. Only public names are used here."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import ray

from tests.frozen.format_2_runs import KILLED_AFTER
from tests.frozen.test_format_1 import command
from tests.frozen.test_format_1_tuner import version_of
from tune_resume import load

FROZEN = Path(__file__).parent / "format_2"


def unbroken(name):
    return json.loads((FROZEN / f"{name}-unbroken.json").read_text())


def resumed(name, tmp_path):
    folder = shutil.copytree(FROZEN / name, tmp_path / name)
    before = sorted(folder.glob("**/checkpoint_*"))
    subprocess.run([sys.executable, "-m", "tests.frozen.format_2_runs", name, tmp_path], check=True)
    assert before and not list(folder.glob("**/damaged_*"))
    return json.loads((tmp_path / f"{name}-numbers.json").read_text())


@pytest.mark.parametrize("name", KILLED_AFTER)
def test_the_audit_finds_no_damage(name):
    done = command("audit", FROZEN / name, "--json")
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_loop_loads():
    load(FROZEN / "loop", episodes=(episodes := []))
    assert len(episodes) == 130 * KILLED_AFTER["loop"]
    assert json.loads(json.dumps(episodes[::50])) == unbroken("loop")[1][:8]


def test_the_loop_resumes(tmp_path):
    assert resumed("loop", tmp_path) == unbroken("loop")


def test_the_sharded_checkpoint_loads_into_a_plain_model():
    torch = pytest.importorskip("torch")
    load(FROZEN / "sharded", model=(model := torch.nn.Linear(3, 4, bias=False)))
    assert model.weight.tolist() == unbroken("sharded")[KILLED_AFTER["sharded"] - 1]


@pytest.mark.extra
def test_the_ranks_resume(tmp_path):
    if not hasattr(pytest.importorskip("torch.distributed.fsdp"), "fully_shard"):
        pytest.skip("this torch has no FSDP2")
    assert resumed("sharded", tmp_path) == unbroken("sharded")


@pytest.mark.extra
@pytest.mark.skipif(
    version_of(ray.__version__) < (2, 61) or sys.version_info < (3, 11),
    reason="Ray's own files are from 2.61 and Python 3.11",
)
def test_the_search_resumes_on_ray(tmp_path):
    logged = sum(len(log.read_text().splitlines()) for log in (FROZEN / "search").glob("*/result.json"))
    assert 0 < logged < sum(map(len, unbroken("search"))), "it was not killed midway"
    assert resumed("search", tmp_path) == unbroken("search")
