"""What was stored in format 1 opens in every later release."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import ray

from tests.frozen.study import Walk
from tune_resume import UnsupportedVersion, load
from tune_resume.checkpoint.manifest import read_manifest
from tune_resume.experiment.driver_files import kept
from tune_resume.experiment.state_files import read_state_file
from tune_resume.search.hyperband.state import HyperBandState, Settings
from tune_resume.search.journal import read_journal
from tune_resume.storage.path import StoragePath
from tune_resume.storage.records import encode_record

FROZEN = Path(__file__).parent / "format_1"


def audit(folder):
    done = subprocess.run(
        [sys.executable, "-m", "tune_resume", "audit", folder, "--json"], capture_output=True
    )
    report = json.loads(done.stdout)
    return (
        done.returncode,
        [t["last_iteration"] for t in report["trials"]],
        {f["code"] for f in report["findings"]},
    )


def test_it_audits():
    assert audit(FROZEN) == (0, [2, 1, 1, None], {"trial-stranded"})


def test_its_journal_and_driver_files_open():
    facts = read_journal(StoragePath.at(FROZEN)).facts
    halving = HyperBandState(Settings(**facts[0]["settings"]), facts)
    assert [halving.action(trial).value for trial in halving.trials] == ["wait", "wait", "stop", "run"]
    assert kept(StoragePath.at(FROZEN)) and read_state_file(
        StoragePath.at(FROZEN / "tune_resume/searcher.memory")
    )


def test_every_checkpoint_loads_and_goes_on_exactly():
    checkpoints = sorted(FROZEN.glob("*/checkpoint_*"))
    assert len(checkpoints) == 3
    for checkpoint in checkpoints:
        manifest = read_manifest(StoragePath.at(checkpoint))
        straight, resumed = Walk(dict(manifest.config)), Walk(dict(manifest.config))
        for _ in range(manifest.training_iteration):
            straight.train()
        load(checkpoint, position=(position := np.zeros(4)))
        assert position.tolist() == straight.position.tolist()
        resumed.restore(checkpoint)
        assert resumed.train()["loss"] == straight.train()["loss"]


def test_a_newer_format_is_refused_by_name(tmp_path):
    checkpoint = shutil.copytree(next(FROZEN.glob("*/checkpoint_*")), tmp_path / "checkpoint")
    (checkpoint / "tune_resume/manifest.json").write_bytes(encode_record({}, 2))
    with pytest.raises(UnsupportedVersion, match="format version 2"):
        load(checkpoint, position=np.zeros(4))


@pytest.mark.skipif(not ray.__version__.startswith("2.61."), reason="Ray's own snapshot is from 2.61")
def test_it_resumes_on_ray(tmp_path):
    copy = shutil.copytree(FROZEN, tmp_path / "copy")
    subprocess.run([sys.executable, "-m", "tests.frozen.study", copy], check=True)
    assert audit(copy) == (0, [4, 2, 1, 1], set())
