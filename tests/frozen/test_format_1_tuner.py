"""`Tuner.restore` resumes what a format 1 release stored. Only public names are used here."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import ray
from pyarrow.fs import FileSystem

from tests.frozen.tuner_searches import KILLED_AFTER
from tune_resume import SafeBOHB, SafeHyperBand, SafeScheduler

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="Ray pickled Python 3.11 code in them")


def version_of(text):
    return tuple(map(int, text.removeprefix("ray-").split(".")[:2]))


# Ray reads its own files from an older version, but not from a newer one.
FROZEN = max(
    (
        folder
        for folder in (Path(__file__).parent / "format_1_tuner").iterdir()
        if version_of(folder.name) <= version_of(ray.__version__)
    ),
    key=lambda folder: version_of(folder.name),
)


@pytest.mark.parametrize(
    ("name", "scheduler"), [("bohb", SafeBOHB), ("hyperband", SafeHyperBand), ("pbt", SafeScheduler)]
)
def test_the_stored_tuner_finds_its_scheduler(name, scheduler):
    stored = pickle.loads((FROZEN / name / "tuner.pkl").read_bytes())
    assert type(stored["_tune_config"].scheduler) is scheduler


@pytest.mark.skipif(
    not hasattr(FileSystem, "_from_uri"), reason="Ray pickled a newer pyarrow's file system in its snapshots"
)
def test_killed_searches_resume_to_the_numbers_of_unbroken_ones_on_ray(tmp_path):
    copy = shutil.copytree(FROZEN, tmp_path / "copy")
    subprocess.run([sys.executable, "-m", "tests.frozen.tuner_searches", "resume", copy], check=True)
    for name in KILLED_AFTER:
        unbroken = json.loads((FROZEN / f"{name}-unbroken.json").read_text())
        logged = sum(len(log.read_text().splitlines()) for log in (FROZEN / name).glob("*/result.json"))
        assert 0 < logged < sum(map(len, unbroken)), "it was not killed midway"
        assert json.loads((copy / f"{name}-resumed.json").read_text()) == unbroken
