"""Three steps, a save, a restore in another process and three more equal six straight, bit for bit."""

import ast
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors import safe_open

from tune_resume.checkpoint.manifest import read_manifest
from tune_resume.state.format.listing import list_contents
from tune_resume.storage.path import StoragePath

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent / "programs"
# Read from the source, so that collecting the tests imports no framework.
PROGRAMS = [
    node.name
    for file in sorted(HERE.glob("with_*.py"))
    for node in ast.parse(file.read_text()).body
    if isinstance(node, ast.ClassDef) and node.name != "Base"
    if {"ResumableTrainable", "Base"} & set(map(ast.unparse, node.bases))
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    top, outcomes = tmp_path_factory.mktemp("programs"), []
    for hash_seed, mode in enumerate(("straight", "resumed")):
        environment = {**os.environ, "PYTHONHASHSEED": str(hash_seed), "KERAS_BACKEND": "torch"}
        environment["PYTHONPATH"] = str(HERE.parents[2])
        subprocess.run([sys.executable, HERE / "run.py", top, mode], env=environment, check=True)
        outcomes.append(pickle.loads((top / mode).read_bytes()))
    return top, *outcomes


def test_every_program_that_ran_has_a_test(runs):
    _, straight, resumed = runs
    assert sorted(straight) == sorted(resumed) == sorted(PROGRAMS)


@pytest.mark.parametrize("name", PROGRAMS)
def test_resumes_exactly(runs, name):
    top, straight, resumed = runs
    for outcome in (straight[name], resumed[name]):
        assert isinstance(outcome, list), outcome
    assert len(set(straight[name])) == 3, "a program whose steps are all alike shows nothing"
    assert resumed[name] == straight[name]
    one, other = (list_contents(StoragePath.at(top / name / end)) for end in ("straight-6", "resumed-6"))
    assert [path for path in {**one, **other} if one.get(path) != other.get(path)] == []


def test_only_what_has_no_other_form_is_pickled(runs):
    pickled = {
        name: read_manifest(StoragePath.at(runs[0] / name / "straight-3")).pickled for name in PROGRAMS
    }
    assert {"day", "share", "position", "late", "forest.estimators_[0].tree_"} <= set(pickled.pop("Pickles"))
    assert pickled.pop("Hooks") == ["model.0.weight:_backward_hooks[0]"]
    assert {name: paths for name, paths in pickled.items() if paths} == {}


def test_the_safetensors_library_opens_every_file(runs):
    files = list(runs[0].glob("*/straight-3/tune_resume/*.safetensors"))
    assert len(files) >= len(PROGRAMS)
    for file in files:
        with safe_open(file, "pt") as opened:
            tensors = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
        if file.parts[-4] == "TiedBfloat16":
            assert [name for name in tensors if name.endswith("weight")] == ["model.0.weight"]
            assert str(tensors["model.0.weight"].dtype) == "torch.bfloat16"
