"""The examples of real failures that need no cluster."""

from pathlib import Path

import pytest
import torch

from examples.failures import key_not_found, self_play
from tune_resume import CheckpointDamaged, Loop, StateMismatch, check_resume
from tune_resume.checkpoint.manifest import read_manifest
from tune_resume.storage.path import StoragePath


def test_changed_code_is_one_error_and_is_told_from_damage(tmp_path, capsys):
    key_not_found.main(str(tmp_path))
    output = capsys.readouterr().out
    for text in ("is intact", "missing: model.norm.bias", "reshaped: model.head.weight", "lr", "iteration 2"):
        assert text in output
    Path(tmp_path, "tune_resume/arrays-0.safetensors").write_bytes(b"")
    with pytest.raises(CheckpointDamaged, match="arrays-0.safetensors is 0 bytes"):
        key_not_found.After({"lr": 0.02}).restore(str(tmp_path))


def test_a_mismatch_never_falls_back_to_an_older_checkpoint(tmp_path):
    def run(width):
        return list(Loop(tmp_path, model=torch.nn.Linear(1, width)).steps(3))

    run(1)
    before = sorted(tmp_path.iterdir())
    with pytest.raises(StateMismatch, match="reshaped: model.weight"):
        run(2)
    assert sorted(tmp_path.iterdir()) == before and run(1) == []


@pytest.mark.slow
def test_a_pool_of_opponents_resumes_exactly():
    check_resume(self_play.SelfPlay, {})


def test_a_new_run_starts_from_an_old_policy(tmp_path):
    old = self_play.SelfPlay({})
    last = [old.train() for _ in range(3)][-1]
    old.save(str(tmp_path / "old"))
    new = self_play.SelfPlay({"start": str(tmp_path / "old")})
    assert all(map(torch.equal, new.policy.parameters(), old.policy.parameters()))
    assert (new.pool, new.rating, len(new.optimizer.state)) == ([], 1000, 0)
    first = new.train()
    assert first["training_iteration"] == 1 and first["experiment_id"] != last["experiment_id"]
    new.save(str(tmp_path / "new"))
    expected = new.train()["rating"]
    origin = read_manifest(StoragePath.at(tmp_path / "new")).origin
    assert (origin["how"], origin["path"]) == ("initialize_from", str(tmp_path / "old"))
    resumed = self_play.SelfPlay({"start": str(tmp_path / "old")})
    resumed.restore(str(tmp_path / "new"))
    assert resumed.train()["rating"] == expected
