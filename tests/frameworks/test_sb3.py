import importlib.util
import signal
from pathlib import Path

import pytest

from tests.frameworks.harness import (
    assert_script_resumes_exactly,
    assert_search_resumes_exactly,
    new_config,
    verdict_of,
)
from tests.frameworks.processes import call, run

MODULE = "tests.frameworks.programs.with_sb3"
TRAIN = f"{MODULE}:train"
TWO_KILLS = {"kill_at": [2, 3], "repeated": [2, 3]}


def soak(*values):
    return pytest.param(*values, marks=pytest.mark.soak)


@pytest.mark.parametrize(
    "model",
    ["ppo", "a2c", "dqn", "sac", "her", "subproc", "mujoco", soak("subproc mujoco"), soak("forkserver")],
)
def test_a_script_resumes_exactly_and_load_gets_the_policy(tmp_path, model):
    config, value = assert_script_resumes_exactly(TRAIN, tmp_path, **TWO_KILLS, model=model)
    assert value["episodes"] or model == "sac"  # the pendulum's first episode is still under way
    newest = max(Path(config["folder"]).glob("checkpoint_*"))
    assert call(f"{MODULE}:load_policy", str(newest), model) == [value["weights"]] * 2


def test_a_tracked_callback_resumes_exactly_and_a_new_log_gets_its_header(tmp_path):
    config, _ = assert_script_resumes_exactly(f"{MODULE}:with_callback_and_logger", tmp_path, **TWO_KILLS)
    assert "time/total_timesteps" in Path(config["records"], "progress.csv").read_text().splitlines()[0]


def test_a_resume_warns_of_nothing(tmp_path):
    config = new_config(tmp_path / "killed", [2], model="subproc")
    assert run(TRAIN, config).exit_code == -signal.SIGKILL
    outcome = run(TRAIN, config)
    assert outcome.exit_code == 0 and "Trial default" not in outcome.output, outcome.output


@pytest.mark.parametrize("shared_memory", [True, soak(False)])
def test_an_async_vector_env_resumes_between_an_episodes_end_and_its_reset(tmp_path, shared_memory):
    program = f"{MODULE}:gymnasium_loop"
    assert_script_resumes_exactly(program, tmp_path, **TWO_KILLS, shared_memory=shared_memory)


def test_a_wrapper_that_a_step_made_resumes_exactly(tmp_path):
    assert_script_resumes_exactly(f"{MODULE}:late_wrapper", tmp_path, **TWO_KILLS)


def test_a_vector_env_that_cannot_be_saved_is_named(tmp_path):
    errors = call(f"{MODULE}:misuse", str(tmp_path))
    assert errors.keys() == {"make_late", "leave_pending", "kill_worker"}
    assert errors["make_late"].startswith("UnsavableState: state.late runs its envs in processes")
    assert errors["leave_pending"].startswith("UnsavableState: envs has a step under way")
    assert errors["kill_worker"].startswith("SaveFailed: The env process envs:workers[0] failed: a worker")


@pytest.mark.parametrize("model", [soak("atari"), "subproc atari"])
def test_atari_is_refused_by_name_and_exact_once_registered(tmp_path, model):
    refused = run(TRAIN, new_config(tmp_path / "refused", model=model)).output
    assert "UnsavableState: model.env" in refused and ".ale is a simulator" in refused
    assert "tune_resume.register" in refused and "restart the episode" in refused
    assert_script_resumes_exactly(TRAIN, tmp_path, **TWO_KILLS, model=model, register=True)


@pytest.mark.parametrize(
    ("model", "env"), [soak("atari", "model.env"), ("normalized atari", "model.env.venv")]
)
def test_atari_can_restart_its_episode_instead(tmp_path, model, env):
    config = new_config(tmp_path / "killed", [2], model=model, not_saved=[env, "model._last_obs"])
    assert run(TRAIN, config).exit_code == -signal.SIGKILL
    value = call(TRAIN, config)
    assert value["timesteps"] == 160
    assert model == "atari" or round(value["observed"]) == 160 + 2 * 2  # two resets of two envs


@pytest.mark.skipif(not importlib.util.find_spec("pybullet"), reason="pybullet is not installed")
@pytest.mark.parametrize("rebuilds", [False, True])
def test_pybullet_bodies_are_restored_with_a_warning(tmp_path, rebuilds):
    program = f"{MODULE}:falling_box"
    config, _ = assert_script_resumes_exactly(program, tmp_path, **TWO_KILLS, rebuilds=rebuilds)
    assert "world is a pybullet world" in run(program, config).output


def test_the_snippet_in_the_docs(tmp_path):
    program, title = "tests.frameworks.programs.doc_section:run_snippet", "Stable-Baselines3 and gymnasium"
    assert call(program, title, str(tmp_path), preload=MODULE) == ["checkpoint_000001", "checkpoint_000002"]


@pytest.mark.parametrize("model", ["ppo", soak("forkserver")])
def test_a_search_resumes_exactly_on_ray(tmp_path, cluster, model):
    # The winner's newest checkpoint is from the first rung, after step 0.
    best = assert_search_resumes_exactly(
        f"{MODULE}:Train", tmp_path, cluster, kill_at=2, repeated=[1, 2], model=model
    )
    verdict = verdict_of(tmp_path / "killed" / "search")
    assert verdict["outcome"] == "verified", verdict
    alone, whole = call(f"{MODULE}:load_policy", best, model)
    assert alone and alone == whole
