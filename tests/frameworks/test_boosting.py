from pathlib import Path

import pytest

from tests.frameworks.harness import assert_script_resumes_exactly, assert_search_resumes_exactly
from tests.frameworks.processes import call

PROGRAMS = "tests.frameworks.programs.with_boosting"
ROWS = {"subsample": 0.5}
SEEDED = {"subsample": 0.5, "colsample_bynode": 0.5, "seed_per_iteration": True}
BAGGING = {"bagging_fraction": 0.5, "bagging_freq": 1, "verbose": -1}


def run(folder, way, params, is_resume=False, saved_at=2):
    return call(f"{PROGRAMS}:run_way", str(folder), way, params, saved_at, is_resume)


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_a_script_that_samples_resumes_exactly(library, tmp_path):
    config, value = assert_script_resumes_exactly(
        f"{PROGRAMS}:train_{library}", tmp_path, kill_at=[2, 4], repeated=[2, 4], lr=0.1
    )
    checkpoint = max(Path(config["folder"]).glob("checkpoint_*"))
    assert call(f"{PROGRAMS}:load_{library}", str(checkpoint)) == value


def test_a_search_resumes_exactly_on_ray(tmp_path, cluster):
    # A class is saved at its rungs, so it goes back to the end of step 0.
    assert_search_resumes_exactly(f"{PROGRAMS}:BothLibraries", tmp_path, cluster, kill_at=2, repeated=[1, 2])


@pytest.mark.parametrize(
    ("way", "params", "warning"),
    [
        ("train_on", {}, None),
        ("train_on", SEEDED, None),
        ("train_on", {"booster": "dart", "rate_drop": 0.3, "seed_per_iteration": True}, None),
        ("new_seed", ROWS, None),
        ("frozen", ROWS, None),
        ("afresh", ROWS, "If steps go on boosting it"),
        ("update", {}, None),
        ("update_and_reset", SEEDED, "only if each step ends with its reset()"),
        ("regressor", SEEDED, None),
        ("lightgbm_train_on", BAGGING, None),
        ("lightgbm_regressor", BAGGING, None),
    ],
)
def test_what_is_exact_runs(way, params, warning, tmp_path):
    unbroken, resumed = run(tmp_path, way, params), run(tmp_path, way, params, is_resume=True)
    assert resumed["value"] == unbroken["value"]
    assert [warning in text for text in resumed["warnings"]] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("way", "params", "message"),
    [
        ("train_on", ROWS, 'with subsample, whose random numbers cannot be saved. Add "seed_per_iteration"'),
        ("train_on", {"colsample_bytree": 0.5}, "model is an XGBoost booster that steps go on boosting"),
        ("train_on", {"booster": "dart", "rate_drop": 0.3}, "boosting with rate_drop"),
        ("update", ROWS, "seed_per_iteration"),
        ("regressor", ROWS, "model._Booster is an XGBoost booster"),
        ("reweight", {}, "matrix is a DMatrix whose labels, weights or margins a step has changed"),
        ("lightgbm_reweight", BAGGING, "dataset is a Dataset whose labels"),
        ("lightgbm_update", BAGGING, "lightgbm.train(..., init_model=booster)"),
    ],
)
def test_what_cannot_be_exact_is_refused(way, params, message, tmp_path):
    error = run(tmp_path, way, params)["error"]
    assert error.startswith("UnsavableState") and message in error


def test_a_booster_that_was_saved_once_is_refused_after_the_resume(tmp_path):
    for is_resume in (False, True):
        assert "seed_per_iteration" in run(tmp_path, "train_on", ROWS, is_resume, saved_at=1)["error"]
    assert (tmp_path / "saved/tune_resume/manifest.json").exists()


def test_the_snippet_in_the_docs(tmp_path):
    snippet = "tests.frameworks.programs.doc_section:run_snippet"
    assert call(snippet, "XGBoost and LightGBM", str(tmp_path), preload=PROGRAMS)[-1] == "checkpoint_000002"
