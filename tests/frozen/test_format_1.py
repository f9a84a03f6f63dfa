"""What was stored in format 1 opens in every later release. Only public names are used here."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import ray
import xxhash

from tests.frozen.study import Walk
from tune_resume import UnsupportedVersion, load

FROZEN = Path(__file__).parent / "format_1"


def command(*arguments):
    return subprocess.run([sys.executable, "-m", "tune_resume", *arguments], capture_output=True, text=True)


def audit(folder):
    done = command("audit", folder, "--json")
    report = json.loads(done.stdout)
    return (
        done.returncode,
        [t["last_iteration"] for t in report["trials"]],
        {f["code"] for f in report["findings"]},
    )


def test_it_audits():
    assert audit(FROZEN) == (0, [2, 1, 1, None], {"trial-stranded"})


def test_its_copies_of_the_drivers_files_bring_back_a_lost_snapshot(tmp_path):
    copy = shutil.copytree(FROZEN, tmp_path / "copy")
    [snapshot] = copy.glob("experiment_state-*")
    snapshot.unlink()
    assert command("repair", copy, "--apply").returncode == 0
    assert snapshot.read_bytes() == (FROZEN / snapshot.name).read_bytes()


def test_every_checkpoint_loads_and_goes_on_exactly():
    checkpoints = sorted(FROZEN.glob("*/checkpoint_*"))
    assert len(checkpoints) == 3
    for checkpoint in checkpoints:
        manifest = json.loads((checkpoint / "tune_resume/manifest.json").read_text())
        straight, resumed = Walk(dict(manifest["config"])), Walk(dict(manifest["config"]))
        for _ in range(manifest["training_iteration"]):
            straight.train()
        load(checkpoint, position=(position := np.zeros(4)))
        assert position.tolist() == straight.position.tolist()
        resumed.restore(checkpoint)
        assert resumed.train()["loss"] == straight.train()["loss"]


def test_a_newer_format_is_refused_by_name(tmp_path):
    checkpoint = shutil.copytree(next(FROZEN.glob("*/checkpoint_*")), tmp_path / "checkpoint")
    record = {"format": 99, "checksum": xxhash.xxh3_64_hexdigest(b'{"format":99}')}
    (checkpoint / "tune_resume/manifest.json").write_text(json.dumps(record))
    with pytest.raises(UnsupportedVersion, match="format version 99"):
        load(checkpoint, position=np.zeros(4))


# test_format_1_tuner.py covers the older versions, and runs in `make test`.
@pytest.mark.extra
@pytest.mark.skipif(
    tuple(map(int, ray.__version__.split(".")[:2])) < (2, 61), reason="Ray's own snapshot is from 2.61"
)
def test_it_resumes_on_ray(tmp_path):
    copy = shutil.copytree(FROZEN, tmp_path / "copy")
    subprocess.run([sys.executable, "-m", "tests.frozen.study", copy], check=True)
    assert audit(copy) == (0, [4, 2, 1, 1], set())
