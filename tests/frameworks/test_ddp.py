"""The callbacks under their frameworks' launchers, with gloo. A rank is killed, and all are started again."""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from tests.frameworks.harness import new_config, steps_taken
from tests.frameworks.processes import Outcome, run

LIGHTNING = "tests.frameworks.programs.lightning_ddp"
TRANSFORMERS = "tests.frameworks.programs.transformers_ddp"
TORCHRUN = "-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1 --rdzv-backend c10d "
TORCHRUN += "--rdzv-endpoint 127.0.0.1:0"
BY_STEPS = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}


def forked(module):
    return lambda config: run(f"{module}:train", config)


def as_script(module, launcher=""):
    def start(config):
        command = [sys.executable, *launcher.split(), "-m", module, json.dumps(config)]
        with tempfile.TemporaryFile("w+") as output:
            process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
            try:
                process.wait()
            finally:
                with suppress(ProcessLookupError):  # ranks that outlive their launcher
                    os.killpg(process.pid, signal.SIGKILL)
            output.seek(0)
            return Outcome(process.returncode, output.read(), None)

    return start


def config_for(folder, kills=(), ranks=2, **settings):
    """`kills` holds pairs of a rank and a step."""
    config = new_config(folder, ranks=ranks, **settings)
    for rank in range(ranks):
        new_config(folder / f"rank-{rank}", [step for killed, step in kills if killed == rank])
    return config


def finish(start, config):
    outcome = start(config)
    assert outcome.exit_code == 0, outcome.output[-6000:]
    files = [Path(config["records"], f"rank-{rank}/value") for rank in range(config["ranks"])]
    return [pickle.loads(file.read_bytes()) for file in files]


def kill(start, config, rank, step):
    outcome = start(config)
    assert Path(config["records"], f"rank-{rank}/killed-{step}").exists(), outcome.output[-6000:]
    assert outcome.exit_code != 0


def repeated_steps(config, rank):
    taken = steps_taken({"records": Path(config["records"], f"rank-{rank}")})
    return sorted(step for (_, step), times in taken.items() if times > 1)


def assert_ranks_resume_exactly(start, tmp_path, rank, step, repeated, **settings):
    expected = finish(start, config_for(tmp_path / "unbroken", **settings))
    killed = config_for(tmp_path / "killed", [(rank, step)], **settings)
    kill(start, killed, rank, step)
    assert finish(start, killed) == expected
    assert repeated_steps(killed, rank) == repeated
    return expected


# On two ranks, Lightning's epoch has 3 steps, and that of transformers has 4.


def test_lightning_resumes_in_the_middle_of_an_epoch(tmp_path):
    trainer = {"val_check_interval": 2}
    first, second = assert_ranks_resume_exactly(forked(LIGHTNING), tmp_path, 1, 5, [5], trainer=trainer)
    assert first["val_losses"] != second["val_losses"]  # so each rank got its own back


def test_transformers_resumes_in_the_middle_of_an_epoch(tmp_path):
    arguments = {**BY_STEPS, "load_best_model_at_end": False}
    first, second = assert_ranks_resume_exactly(
        forked(TRANSFORMERS), tmp_path, 1, 7, [6, 7], arguments=arguments
    )
    assert first["weights"] == second["weights"]
    assert first["next_random_number"] != second["next_random_number"]
    assert {rows for _, rows in first["evaluations"]} == {7}  # without the row that pads the last batch


@pytest.mark.soak
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_lightning_as_a_script(tmp_path, strategy):
    assert_ranks_resume_exactly(as_script(LIGHTNING), tmp_path, 0, 7, [6, 7], trainer={"strategy": strategy})


@pytest.mark.soak
def test_lightning_on_three_ranks_with_workers_and_accumulation(tmp_path):
    settings = {"ranks": 3, "loader": {"num_workers": 1}, "trainer": {"accumulate_grad_batches": 2}}
    assert_ranks_resume_exactly(forked(LIGHTNING), tmp_path, 2, 3, [2, 3], **settings)


@pytest.mark.soak
def test_transformers_under_torchrun_with_its_best_model(tmp_path):
    arguments = {"load_best_model_at_end": True, "metric_for_best_model": "score", "greater_is_better": False}
    start = as_script(TRANSFORMERS, TORCHRUN)
    assert_ranks_resume_exactly(start, tmp_path, 0, 9, [8, 9], arguments={**arguments, "save_total_limit": 1})


@pytest.mark.soak
@pytest.mark.parametrize(
    "settings",
    [
        {"stream": True, "arguments": {"max_steps": 10}},
        {"stream": True, "arguments": {"max_steps": 10, "accelerator_config": {"dispatch_batches": False}}},
        {"ranks": 3, "arguments": {"ddp_find_unused_parameters": False}},
    ],
    ids=["dispatched stream", "sharded stream", "three ranks"],
)
def test_transformers_with_other_data_or_ranks(tmp_path, settings):
    settings = {**settings, "arguments": {**BY_STEPS, **settings["arguments"]}}
    assert_ranks_resume_exactly(forked(TRANSFORMERS), tmp_path, 1, 3, [2, 3], **settings)


@pytest.mark.soak
def test_damage_to_one_ranks_file_takes_all_back_and_another_world_size_is_refused(tmp_path):
    start = forked(LIGHTNING)
    expected = finish(start, config_for(tmp_path / "unbroken"))
    config = config_for(tmp_path / "damaged", [(1, 6)])
    kill(start, config, 1, 6)
    refused = start({**config, "ranks": 1, "trainer": {"strategy": "auto"}})
    assert "was saved with a world size of 2, and the trainer has one of 1" in refused.output

    Path(config["folder"], "checkpoint_000001/progress-1.pt").write_bytes(b"cut")
    assert finish(start, config) == expected
    assert repeated_steps(config, 1) == [3, 4, 5, 6]
    assert Path(config["folder"], "damaged_checkpoint_000001").exists()


def test_ranks_that_share_a_seed_read_the_same_order_with_their_own_augmentation():
    import torch

    from tune_resume.integrations.loader import EpochLoader

    loader = torch.utils.data.DataLoader(
        range(8), 2, shuffle=True, collate_fn=lambda rows: (rows, torch.rand(()).item())
    )
    (rows, noise), (other_rows, other_noise) = (
        zip(*EpochLoader(loader, seed=1, rank=rank), strict=True) for rank in (0, 1)
    )
    assert rows == other_rows
    assert not set(noise) & set(other_noise)
