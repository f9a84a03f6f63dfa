import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.frameworks.harness import assert_script_resumes_exactly, assert_search_resumes_exactly
from tests.frameworks.processes import call

PROGRAMS = "tests.frameworks.programs.with_jax"
CASES = "tests.frameworks.programs.jax_cases"
OLD = "tests.frameworks.programs.first_release"
FIRST_RELEASE = "b7e28d2"
ROOT = Path(__file__).parents[2]


def case(function, *arguments):
    return call(f"{CASES}:{function}", *[str(a) if isinstance(a, Path) else a for a in arguments])


def pickled(checkpoint):
    nodes = json.loads(Path(checkpoint, "tune_resume/state.json").read_text())["nodes"]
    return [node["path"] for node in nodes if node["kind"] == "pickle"]


def newest(config):
    return str(max(Path(config["folder"]).glob("checkpoint_*")))


def test_a_linen_script_resumes_exactly(tmp_path):
    config, value = assert_script_resumes_exactly(
        f"{PROGRAMS}:train_linen", tmp_path, kill_at=[2, 4], repeated=[2, 4], lr=0.1
    )
    assert pickled(newest(config)) == []
    assert call(f"{PROGRAMS}:load_linen", newest(config)) == value["params"]


def test_an_nnx_script_resumes_exactly(tmp_path):
    config, value = assert_script_resumes_exactly(
        f"{PROGRAMS}:train_nnx", tmp_path, kill_at=[2, 4], repeated=[2, 4], lr=0.1
    )
    assert pickled(newest(config)) == []
    loaded = call(f"{PROGRAMS}:load_nnx", newest(config))
    assert loaded == {"weights": value["weights"], "is_in_eval_mode": True}


@pytest.mark.parametrize(
    ("program", "repeated"),  # a class is saved at its rungs, and a function at each report
    [("LinenAndNnx", [1, 2]), pytest.param("train_linen", [2], marks=pytest.mark.soak)],
)
def test_a_search_resumes_exactly_on_ray(program, repeated, tmp_path, cluster):
    checkpoint = assert_search_resumes_exactly(
        f"{PROGRAMS}:{program}", tmp_path, cluster, kill_at=2, repeated=repeated
    )
    lines = (Path(checkpoint).parent / "result.json").read_text().splitlines()
    assert {type(json.loads(line)["loss"]) for line in lines} == {float}  # it was a JAX scalar


def test_arrays_keep_their_bytes_types_and_devices(tmp_path):
    expected = case("save", "Arrays", tmp_path, {})
    assert case("resume", "Arrays", tmp_path, {}) == {"value": expected, "warnings": []}
    assert pickled(tmp_path) == []
    assert len(json.loads((tmp_path / "tune_resume/state.json").read_text())["nodes"]) < 100


def test_a_jitted_function_keeps_the_code_that_setup_gives_it(tmp_path):
    assert case("save", "Functions", tmp_path, {}, 1) == [1, 1, 4]
    assert case("resume", "Functions", tmp_path, {}, -1) == {"value": [-1, -1, 4], "warnings": []}


def test_a_new_config_applies_or_is_named(tmp_path):
    case("save", "Rates", tmp_path, {"lr": 0.125})
    resumed = case("resume", "Rates", tmp_path, {"lr": 0.5})
    rates = {"plain": 0.5, "injected": 0.5, "nnx": 0.5, "halved": 0.25, "scheduled": 0.25}
    assert resumed["value"] == {**rates, "kernel": 0}
    clip, scale, offsets = resumed["warnings"]
    assert "settings.clip 0.5 instead of 0.125" in clip
    assert "settings.scale 0.5 instead of 0.125" in scale and "keeps 0.25" in scale
    assert "may start settings.offsets differently" in offsets


def test_jax_metrics_become_plain_numbers():
    expected = "{'loss': 0.5, 'weak': 2, 'one': 1.0, 'each': {'class': [0, 1]}}"
    assert case("plain_metrics") == {"loop": expected, "class": expected}


def test_a_64_bit_array_is_not_cut_to_32(tmp_path):
    case("save", "Wide", tmp_path, {})
    error = case("resume", "Wide", tmp_path, {})["error"]
    assert "total is float64" in error and "jax_enable_x64" in error


def test_a_resume_on_fewer_devices_is_named(tmp_path):
    case("sharded_run", tmp_path, 2, 1)
    resumed = case("sharded_run", tmp_path, 1, 1)
    assert resumed["value"] == [0, 1, 2, 3]
    (warning,) = resumed["warnings"]
    assert "state.w was sharded over 2 cpu devices" in warning


def test_a_background_save_survives_donation():
    assert case("donate_during_background_save") == {"was_donated": True, "saved": [{2.0}]}


def test_a_variable_that_loop_cannot_follow_is_named(tmp_path):
    outcomes = case("loop_mistakes", tmp_path)
    assert "loop.state['params']" in outcomes["bare"]["error"]
    assert "params.w is a JAX array that was deleted or donated" in outcomes["donated"]["error"]
    (warning,) = outcomes["rebound"]["warnings"]
    assert warning.startswith("The variable params now holds another object")
    assert outcomes["in_place"]["warnings"] == []


def test_load_converts_floats_and_names_what_does_not_fit(tmp_path):
    outcomes = case("load_into_other_models", tmp_path)
    assert outcomes["half"]["value"] == ["bfloat16", [1.5, 1.5]]
    assert "reshaped: model.layers.0.kernel" in outcomes["wider"]["error"]
    assert "missing: model.layers.1.kernel" in outcomes["deeper"]["error"]


def test_a_checkpoint_of_the_first_release_resumes(tmp_path):
    # The release itself writes it, since JAX's pickles fit only the JAX that made them.
    archive = subprocess.run(["git", "archive", FIRST_RELEASE, "tune_resume"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"This checkout lacks the commit {FIRST_RELEASE}.")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=tmp_path, check=True)
    checkpoint = tmp_path / "old"
    code = f"import sys; sys.path.insert(1, {str(ROOT)!r}); from {OLD} import save; save({str(checkpoint)!r})"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert {"key", "params", "signed"} <= set(pickled(checkpoint))
    found = call(f"{OLD}:resume", str(checkpoint), str(tmp_path / "new"))
    assert found["numbers"] == found["expected"]
    assert found["sign"] == -1 and found["loaded"] == [2, 2]
    assert pickled(tmp_path / "new") == []


def test_the_snippet_in_the_docs(tmp_path):
    snippet = "tests.frameworks.programs.doc_section:run_snippet"
    assert call(snippet, "JAX, flax and optax", str(tmp_path), preload=PROGRAMS)[-1] == "checkpoint_000002"
