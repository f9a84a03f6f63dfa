from pathlib import Path

import pytest

from tests.frameworks.harness import assert_script_resumes_exactly, assert_search_resumes_exactly, new_config
from tests.frameworks.processes import call, run

MODULE = "tests.frameworks.programs.with_batches"
TRAIN = f"{MODULE}:train"
# An epoch has six batches. So these are its start, its middle, its last batch but one, and its edge.
KILLS = {"kill_at": [1, 3, 5, 6, 8], "repeated": [1, 3, 5, 6, 8]}


@pytest.mark.parametrize(
    "loader",
    [
        "persistent workers",
        "stream",
        "stateful",
        "stateful, distributed",
        "stateful stream",
        "stateful stream, workers",
        pytest.param("plain", marks=pytest.mark.soak),
        pytest.param("stateful, own generators", marks=pytest.mark.soak),
        pytest.param("stateful, workers", marks=pytest.mark.soak),
    ],
)
def test_batches_is_exact_and_load_gets_the_model(tmp_path, loader):
    config, weights = assert_script_resumes_exactly(TRAIN, tmp_path, **KILLS, loader=loader, reader="batches")
    assert call(f"{MODULE}:load_weights", str(max(Path(config["folder"]).glob("checkpoint_*")))) == weights


@pytest.mark.parametrize(("loader", "is_replayed"), [("stream", True), ("stateful stream, workers", False)])
def test_only_a_stream_that_cannot_seek_is_read_again(tmp_path, loader, is_replayed):
    config = new_config(tmp_path / "run", [4], loader=loader, reader="batches")
    run(TRAIN, config)
    resumed = run(TRAIN, config)
    assert resumed.exit_code == 0
    assert ("Reading 4 batches again" in resumed.output) == is_replayed


@pytest.mark.parametrize(
    ("loader", "reader"),
    [
        ("stateful, own generators", "generator"),
        ("stateful", "iterator"),
        ("stateful", "first batch"),
        ("stateful stream", "tracked iterator"),
        ("stateful, clean workers", "iterator"),
        pytest.param("stateful", "whole epochs", marks=pytest.mark.soak),
        pytest.param("stateful, workers", "whole epochs", marks=pytest.mark.soak),
        pytest.param("stateful, clean workers", "generator", marks=pytest.mark.soak),
    ],
)
def test_a_bare_stateful_loader_is_exact(tmp_path, loader, reader):
    assert_script_resumes_exactly(TRAIN, tmp_path, **KILLS, loader=loader, reader=reader)


@pytest.mark.parametrize("loader", ["stateful, workers", "stateful, workers with generators"])
def test_a_bare_stateful_loader_with_random_workers_is_refused(tmp_path, loader):
    config = new_config(tmp_path / "run", [4], loader=loader, reader="generator")
    run(TRAIN, config)
    resumed = run(TRAIN, config)
    assert resumed.exit_code == 1
    assert "generators inside the workers of loader are not saved" in resumed.output
    assert "tune_resume.batches(loader)" in resumed.output


def test_a_search_by_steps_on_ray(tmp_path, cluster):
    assert_search_resumes_exactly(f"{MODULE}:Train", tmp_path, cluster, kill_at=1, repeated=[1])
