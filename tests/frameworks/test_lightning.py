import json
import shutil
import signal
from pathlib import Path

import pytest

from tests.frameworks.harness import (
    assert_script_resumes_exactly,
    assert_search_resumes_exactly,
    new_config,
    steps_taken,
)
from tests.frameworks.processes import call, run

MODULE = "tests.frameworks.programs.with_lightning"
TRAIN = f"{MODULE}:train"
WORKERS = {"num_workers": 2, "persistent_workers": True}
BY_EPOCH = {"kill_at": (13, 20), "repeated": (12, 13, 18, 19, 20)}  # an epoch has 6 steps
BY_HALF_EPOCH = {"kill_at": (4, 16), "repeated": (3, 4, 15, 16)}
TWICE = {"val_check_interval": 3}

CASES = {
    "plateau": {**BY_EPOCH, "plateau": {}},
    "early_stopping": {**BY_EPOCH, "patience": 2, "trainer": {"max_epochs": 9}},
    "plateau_by_step": {**BY_HALF_EPOCH, "plateau": {"interval": "step", "frequency": 3}, "trainer": TWICE},
    "persistent_workers": {
        "kill_at": (7, 16),
        "repeated": (6, 7, 15, 16),
        "loader": WORKERS,
        "trainer": TWICE,
    },
}
RARER_CASES = {
    "val_check_interval": {**BY_HALF_EPOCH, "plateau": {}, "trainer": TWICE},
    "killed_at_the_end": {
        "kill_at": (13, -1),
        "repeated": (12, 13, -1),
        "patience": 2,
        "trainer": {"max_epochs": 9},
    },
    "stream": {"kill_at": (4, 7, 16), "repeated": (3, 4, 6, 7, 15, 16), "data": "stream", "trainer": TWICE},
    "half_accumulated": {**BY_HALF_EPOCH, "accumulate": 2, "trainer": TWICE},
    "max_steps": {**BY_EPOCH, "plateau": {}, "trainer": {"max_epochs": -1, "max_steps": 22}},
    "workers": {**BY_HALF_EPOCH, "loader": {"num_workers": 2}, "trainer": TWICE},
    "reloaded": {  # in a worker, the dataset's own generator is seeded for each batch
        **BY_HALF_EPOCH,
        "loader": {"num_workers": 1},
        "trainer": {**TWICE, "reload_dataloaders_every_n_epochs": 1},
    },
    "killed_after_the_last_epoch": {"kill_at": (13, -1), "repeated": (12, 13, -1)},
    "two_loaders": {**BY_HALF_EPOCH, "data": "two", "trainer": TWICE},
    "own_sampler": {**BY_HALF_EPOCH, "data": "sampler", "trainer": TWICE},
    "limit_train_batches": {
        "kill_at": (7, 19),
        "repeated": (6, 7, 18, 19),
        "data": "sampler",
        "loader": WORKERS,
        "trainer": {"limit_train_batches": 4},
    },
    "every_second_epoch": {
        "kill_at": (7, 20),
        "repeated": (6, 7, 18, 19, 20),
        "trainer": {"check_val_every_n_epoch": 2},
    },
    "interval_across_epochs": {
        "kill_at": (9, 13, 21),
        "repeated": (8, 9, 12, 13, 20, 21),
        "trainer": {"check_val_every_n_epoch": None, "val_check_interval": 4},
    },
    "early_stopping_mid_epoch": {"kill_at": (4, -1), "repeated": (3, 4, -1), "patience": 3, "trainer": TWICE},
    "max_steps_mid_epoch": {**BY_HALF_EPOCH, "trainer": {**TWICE, "max_epochs": -1, "max_steps": 22}},
}


def checkpoints(config):
    return sorted(Path(config["folder"]).glob("checkpoint_*"))


def killed_run(folder, step, **settings):
    config = new_config(folder, [step], **settings)
    assert run(TRAIN, config).exit_code == -signal.SIGKILL
    return config


@pytest.mark.parametrize(
    "case", [*CASES, *(pytest.param(case, marks=pytest.mark.soak) for case in RARER_CASES)]
)
def test_killed_twice_it_ends_as_an_unbroken_run(case, tmp_path):
    _, value = assert_script_resumes_exactly(TRAIN, tmp_path, **{**CASES, **RARER_CASES}[case])
    if case == "early_stopping":
        assert value["counters"] == [24, 4, 24]
    if case == "plateau":
        assert value["lr"] == 0.05 / 4


def test_it_falls_back_from_a_cut_file_and_finds_the_best_model_after_a_move(tmp_path):
    expected = call(TRAIN, new_config(tmp_path / "unbroken"))
    killed = killed_run(tmp_path / "killed", 19)
    (checkpoints(killed)[-1] / "last.ckpt").write_bytes(b"cut")
    moved = new_config(tmp_path / "moved")
    shutil.move(killed["folder"], moved["folder"])
    shutil.rmtree(tmp_path / "killed")  # with ModelCheckpoint's folder

    outcome = run(TRAIN, moved)
    assert outcome.value == expected
    assert min(step for _, step in steps_taken(moved) if step >= 0) == 12
    assert "CheckpointDamaged" in outcome.output
    assert "ModelCheckpoint lists files that are gone" in outcome.output
    assert call(f"{MODULE}:load_both_ways", str(checkpoints(moved)[-1])) == [expected["weights"]] * 2


def test_only_a_resume_in_the_middle_of_an_epoch_warns_of_its_averages(tmp_path):
    output = run(TRAIN, killed_run(tmp_path / "middle", 4, trainer=TWICE)).output
    assert "in this one epoch: train_loss, train_loss_epoch." in output
    assert "not resumable" not in output
    assert "tune_resume WARNING" not in run(TRAIN, killed_run(tmp_path / "start", 7, trainer=TWICE)).output


@pytest.mark.parametrize(
    ("setting", "message"),
    [("forgets_path", "Pass ckpt_path=resume.checkpoint"), ("split_first", "is split differently")],
)
def test_a_resume_that_would_be_wrong_is_refused(setting, message, tmp_path):
    config = killed_run(tmp_path / "run", 7, **{setting: True})
    saved = checkpoints(config)
    outcome = run(TRAIN, config)
    assert outcome.exit_code == 1 and message in outcome.output
    assert checkpoints(config) == saved


def test_an_attribute_that_cannot_be_saved_is_named(tmp_path):
    assert (
        "UnsavableState: model.numbers" in run(TRAIN, new_config(tmp_path / "a", holds_generator=True)).output
    )
    call(TRAIN, new_config(tmp_path / "b", holds_generator=True, not_saved=["model.numbers"]))


def test_the_old_recipe_still_resumes_and_is_warned(tmp_path):
    recipe = "tests.frameworks.programs.lightning_with_loop:train"
    expected = call(recipe, str(tmp_path / "unbroken"), 3, preload=MODULE)
    config = new_config(tmp_path / "resumed")
    for epochs in (2, 3):
        outcome = run(recipe, config["folder"], epochs, preload=MODULE)
        assert outcome.output.count("This Loop saves a Lightning checkpoint") == 1
    assert outcome.value == expected
    assert "was not saved by this ResumeCallback" in run(TRAIN, config).output


@pytest.mark.soak
def test_a_program_that_imports_pytorch_lightning(tmp_path):
    program = "tests.frameworks.programs.with_pytorch_lightning:train"
    assert_script_resumes_exactly(program, tmp_path, **CASES["plateau_by_step"])


def test_the_snippet_in_the_docs(tmp_path):
    saved = call(
        "tests.frameworks.programs.doc_section:run_snippet", "Lightning", str(tmp_path), preload=MODULE
    )
    assert saved == ["checkpoint_000001", "checkpoint_000002"]


def test_a_search_on_ray(tmp_path, cluster):
    checkpoint = assert_search_resumes_exactly(
        f"{MODULE}:trainable", tmp_path, cluster, kill_at=7, repeated=(6, 7), plateau={}, trainer=TWICE
    )
    last_result = json.loads((Path(checkpoint).parent / "result.json").read_text().splitlines()[-1])
    assert {"loss", "error", "score", "train_loss_step"} <= last_result.keys()
    assert "train_loss_epoch" not in last_result
    loaded, by_lightning = call(f"{MODULE}:load_both_ways", checkpoint)
    assert loaded == by_lightning
