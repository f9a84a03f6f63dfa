import pytest

from tests.frameworks.harness import new_config, steps_taken, verdict_of
from tests.frameworks.processes import call
from tune_resume.search.journal import read_journal
from tune_resume.storage.path import StoragePath

PROGRAM = "tests.frameworks.programs.with_rllib"


def test_a_checkpoint_is_verified_and_opens_with_rllib_alone_on_ray(tmp_path, cluster):
    found = call(f"{PROGRAM}:by_hand", cluster.address, str(tmp_path / "saved"))
    saved, restored, opened = found["weights"]
    assert saved and saved == restored == opened and found["opened as"]
    assert found["next"] == [2, 256]
    assert "module_state.pkl" in found["damaged"]
    assert "not an RLlib algorithm's class or name" in found["bad argument"]


def test_the_snippet_in_the_docs(tmp_path):
    program = "tests.frameworks.programs.doc_section:run_snippet"
    assert call(program, "RLlib", str(tmp_path), preload=PROGRAM) == []  # it stops short of the search


@pytest.mark.parametrize("env_runners", [0, pytest.param(1, marks=pytest.mark.soak)])
def test_a_search_survives_two_kills_and_a_damaged_checkpoint_on_ray(tmp_path, cluster, env_runners):
    config = new_config(tmp_path / "killed", kill_at=[3, 4])
    rows = call(f"{PROGRAM}:search", cluster.address, config, env_runners)

    assert steps_taken(config) == {(0, 1): 1, (0, 2): 1, (0, 3): 3, (0, 4): 2, (0, 5): 1}
    assert [row["training_iteration"] for row in rows] == [1, 2, 3, 4, 5]
    assert [row["num_env_steps_sampled_lifetime"] for row in rows] == [128, 256, 384, 512, 640]
    records = read_journal(StoragePath.at(tmp_path / "killed" / "search")).records
    notes = [record["message"] for record in records if record["kind"] == "recovered"]
    assert any("module_state.pkl" in note and "(iteration 2)" in note for note in notes)
    assert "default" not in {row["trial_id"] for row in rows}
    # RLlib does not save its envs, so the episode starts again. The check must say so.
    verdict = verdict_of(tmp_path / "killed" / "search")
    assert verdict["outcome"] == "differs", verdict
