import shutil
import signal
from pathlib import Path

import pytest

from tests.frameworks.harness import (
    assert_script_resumes_exactly,
    assert_search_resumes_exactly,
    new_config,
    steps_taken,
    verdict_of,
)
from tests.frameworks.processes import call, run

MODULE = "tests.frameworks.programs.with_transformers"
TRAIN = f"{MODULE}:train"
BY_EPOCH = {"kill_at": (5, 9), "repeated": (4, 5, 8, 9)}  # an epoch has 4 steps, the last of one batch
BY_3_STEPS = {"kill_at": (4, 7), "repeated": (3, 4, 6, 7)}
SAVE_EVERY_3 = {"save_strategy": "steps", "save_steps": 3}
EVERY_2 = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
BEST = {
    **EVERY_2,
    "load_best_model_at_end": True,
    "metric_for_best_model": "score",
    "greater_is_better": False,
}
WORKERS = {"dataloader_num_workers": 2, "dataloader_persistent_workers": True}

CASES = {
    "by_epoch": BY_EPOCH,
    "save_steps": {**BY_3_STEPS, "arguments": SAVE_EVERY_3},
    "best_model": {"kill_at": (5, 9), "repeated": (4, 5, 8, 9), "arguments": {**BEST, "save_total_limit": 1}},
    "lora": {**BY_EPOCH, "lora": True, "arguments": BEST},
}
RARER_CASES = {
    "early_stopping": {"kill_at": (7, -1), "repeated": (6, 7, -1), "patience": 3, "arguments": BEST},
    "save_before_an_epochs_evaluation": {**BY_EPOCH, "arguments": {**SAVE_EVERY_3, "save_steps": 4}},
    "persistent_workers": {**BY_3_STEPS, "arguments": SAVE_EVERY_3 | WORKERS},
    "stream": {**BY_3_STEPS, "stream": True, "arguments": {**SAVE_EVERY_3, "max_steps": 11}},
    "max_steps": {"kill_at": (4, -1), "repeated": (3, 4, -1), "arguments": {**SAVE_EVERY_3, "max_steps": 10}},
    "grouped": {**BY_3_STEPS, "arguments": {**SAVE_EVERY_3, "train_sampling_strategy": "group_by_length"}},
    "eval_on_start": {**BY_EPOCH, "arguments": {"eval_on_start": True}},
    "plateau": {
        **BY_EPOCH,
        "arguments": {
            **BEST,
            "lr_scheduler_type": "reduce_lr_on_plateau",
            "lr_scheduler_kwargs": {"patience": 0},
        },
    },
    "save_only_the_best": {
        "kill_at": (3, 7),
        "repeated": (2, 3, 4, 5, 6, 7),
        "arguments": {**BEST, "save_strategy": "best"},
    },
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
    config, value = assert_script_resumes_exactly(TRAIN, tmp_path, **{**CASES, **RARER_CASES}[case])
    if case == "best_model":
        assert value["best"] == "checkpoint-4"
    if case == "early_stopping":
        assert value["steps"] == 10
    if case == "lora":
        stored = sum(file.stat().st_size for file in Path(config["folder"]).rglob("*") if file.is_file())
        assert stored < 20_000 * 8 * 4  # the frozen embedding alone
    if case == "by_epoch":
        newest = checkpoints(config)[-1]
        assert (newest / "checkpoint-12/model.safetensors").stat().st_nlink == 2  # written once
        assert "checkpoint-12/model.safetensors" in run(f"{MODULE}:load", str(newest)).output


def test_it_falls_back_from_a_cut_file_and_finds_the_best_model_after_a_move(tmp_path):
    expected = call(TRAIN, new_config(tmp_path / "unbroken", arguments=BEST))
    killed = killed_run(tmp_path / "killed", 9, arguments=BEST)
    (checkpoints(killed)[-1] / "best/model.safetensors").write_bytes(b"cut")
    moved = new_config(tmp_path / "moved", arguments=BEST)
    shutil.move(killed["folder"], moved["folder"])
    shutil.rmtree(tmp_path / "killed")  # with the old output_dir

    outcome = run(TRAIN, moved)
    assert outcome.value == expected
    assert min(step for _, step in steps_taken(moved) if step >= 0) == 6
    assert "CheckpointDamaged" in outcome.output
    assert "leaves out the 6 steps before the resume" in outcome.output


def test_another_base_model_is_refused(tmp_path):
    outcome = run(TRAIN, killed_run(tmp_path / "run", 5, lora=True, base_first=True))
    assert outcome.exit_code == 1 and "A frozen base model is not in the checkpoint" in outcome.output


@pytest.mark.parametrize(
    ("program", "arguments", "message"),
    [
        ("train", {"save_only_model": True}, "cannot resume exactly with save_only_model"),
        ("train", {"save_strategy": "no"}, "nothing to resume from"),
        ("add_callback_late", {}, "Pass it as Trainer(callbacks=[resume])"),
    ],
)
def test_what_could_not_resume_is_refused_before_the_first_step(program, arguments, message, tmp_path):
    config = new_config(tmp_path / "run", arguments=arguments)
    outcome = run(f"{MODULE}:{program}", config)
    assert outcome.exit_code == 1 and message in outcome.output
    assert not steps_taken(config)


def test_the_snippet_in_the_docs(tmp_path):
    saved = call(
        "tests.frameworks.programs.doc_section:run_snippet", "transformers", str(tmp_path), preload=MODULE
    )
    assert saved == ["checkpoint_000000", "checkpoint_000001"]


def test_hyperparameter_search_on_ray(tmp_path, cluster):
    rates = [0.1, 0.03, 0.01]
    config = new_config(tmp_path / "search", [5])
    objectives = call(f"{MODULE}:hyperparameter_search", config, cluster.address, rates)

    assert Path(config["records"], "killed-5").exists()
    assert sorted(map(len, objectives.values())) == [1, 1, 3]
    for rate, values in objectives.items():
        expected = call(f"{MODULE}:losses_without_tune", new_config(tmp_path / str(rate), lr=rate))
        assert values == expected[: len(values)]
    assert [steps_taken(config)[0, step] for step in range(12)] == [3] * 4 + [2] * 2 + [1] * 6
    verdict = verdict_of(Path(config["records"], "search"))
    assert verdict["outcome"] == "verified", verdict["message"]


@pytest.mark.soak
def test_a_function_trainable_on_ray(tmp_path, cluster):
    assert_search_resumes_exactly(
        f"{MODULE}:trainable",
        tmp_path,
        cluster,
        kill_at=7,
        repeated=(6, 7),
        metric="eval_loss",
        arguments=SAVE_EVERY_3,
    )
