"""Which checkpoint a trial resumes from, and what a save leaves behind."""

import pytest
from pyarrow import fs

from tune_resume import CheckpointDamaged, StorageUnavailable
from tune_resume.checkpoint import fallback
from tune_resume.checkpoint.fallback import CheckpointSelector
from tune_resume.checkpoint.history import (
    checkpoints,
    ensure_identity,
    next_checkpoint,
    prune_automatic_saves,
)
from tune_resume.checkpoint.manifest import ASKED, AUTOMATIC, Manifest, read_manifest
from tune_resume.checkpoint.verify import open_verified
from tune_resume.checkpoint.writer import CheckpointWriter
from tune_resume.storage.layout import IDENTITY, MANIFEST
from tune_resume.storage.path import StoragePath


@pytest.fixture(params=["local", "not local"])
def trial(request, tmp_path, monkeypatch):
    monkeypatch.setattr(fallback, "REMOTE_RECHECK_S", 0)
    if request.param == "local":
        return StoragePath.at(tmp_path / "a")
    return StoragePath(fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem()), "bucket/a")


def save(trial, iteration, **fields):
    identity = ensure_identity(trial, trial.name)
    target = next_checkpoint(trial)
    with CheckpointWriter(target) as writer:
        writer.write("weights", lambda: [b"1234"])
        writer.commit(Manifest(identity.experiment_id, identity.trial_id, iteration, **fields))
    return target


def verify(checkpoint):
    with open_verified(checkpoint) as verified:
        return verified.manifest


def resume(trial, rays_checkpoint=None, load=verify):
    identity = ensure_identity(trial, trial.name)
    return CheckpointSelector(trial, identity, rays_checkpoint, {}).load_newest_intact(load)


def test_the_newest_is_used_even_if_ray_names_an_older_one(trial):
    older, newest = save(trial, 1), save(trial, 2)
    outcome = resume(trial, older)
    assert (outcome.checkpoint, outcome.is_unknown_to_ray, outcome.skipped) == (newest, True, [])
    assert not resume(trial, newest).is_unknown_to_ray


def test_damaged_ones_are_set_aside_newest_first_and_their_numbers_are_not_reused(trial):
    intact, changed, cut = (save(trial, iteration) for iteration in (1, 2, 3))
    (changed / "weights").write(b"1235")
    (cut / "weights").write(b"12")
    outcome = resume(trial, cut)
    assert outcome.checkpoint == intact
    assert "is 2 bytes" in outcome.skipped[0] and "has hash" in outcome.skipped[1]
    kept = trial / "damaged_checkpoint_000002" if trial.backend.renames_folders else cut
    assert (kept / "weights").read() == b"12"
    assert checkpoints(trial) == [intact] and next_checkpoint(trial).name == "checkpoint_000003"


def test_with_none_intact_it_starts_from_step_0_and_says_why(trial):
    (save(trial, 1) / MANIFEST).remove()
    outcome = resume(trial, trial / "checkpoint_000001")
    assert outcome.checkpoint is None
    done = "renamed to {}" if trial.backend.renames_folders else "marked by {}.txt"
    assert outcome.skipped == [
        "checkpoint_000001 is missing",
        f"checkpoint_000000/{MANIFEST} is missing ({done.format('damaged_checkpoint_000000')})",
    ]


def test_another_trials_checkpoint_in_the_folder_is_skipped(trial):
    own = save(trial, 1)
    save(trial.parent / "b", 9).move_to(next_checkpoint(trial))
    outcome = resume(trial)
    assert outcome.checkpoint == own and "was saved by trial b" in outcome.skipped[0]


def test_a_failing_storage_is_not_damage(trial):
    def load(_):
        raise StorageUnavailable("no answer")

    checkpoint = save(trial, 1)
    with pytest.raises(StorageUnavailable):
        resume(trial, load=load)
    assert checkpoints(trial) == [checkpoint]


def test_only_a_remote_checkpoint_that_looks_damaged_is_tried_again(trial):
    errors = [CheckpointDamaged("is missing")]

    def load(checkpoint):
        if errors:
            raise errors.pop()
        return verify(checkpoint)

    checkpoint = save(trial, 1)
    assert resume(trial, load=load).checkpoint == (checkpoint if trial.backend.may_lag else None)


def test_the_checkpoint_that_ray_names_in_another_trial_is_copied_once(trial):
    save(trial, 1)
    other = save(trial.parent / "b", 9)
    outcome = resume(trial, other)
    assert outcome.checkpoint == other and outcome.is_from_another_trial
    copy = save(trial, 9, origin={"how": "restore", "id": outcome.manifest.id, "path": str(other)})
    assert resume(trial, other).checkpoint == copy
    other.remove()
    assert (resume(trial, other).checkpoint, resume(trial, other).skipped) == (copy, [])


def test_a_damaged_checkpoint_to_copy_is_an_error_unless_the_trial_has_its_own(trial):
    other = save(trial.parent / "b", 9)
    (other / "weights").write(b"")
    with pytest.raises(CheckpointDamaged, match="is 0 bytes"):
        resume(trial, other)
    own = save(trial, 1)
    outcome = resume(trial, other)
    assert outcome.checkpoint == own and outcome.skipped[0].startswith("the checkpoint to copy, b/")
    assert other.exists()


def test_a_lost_identity_is_rebuilt_from_the_manifests(trial):
    checkpoint = save(trial, 1)
    (trial / IDENTITY).remove()
    assert ensure_identity(trial, "a").experiment_id == read_manifest(checkpoint).experiment_id


def test_a_save_that_is_not_committed_is_no_checkpoint(trial):
    target = next_checkpoint(trial)
    with CheckpointWriter(target) as writer:
        writer.write("weights", lambda: [b"1234"])
    with pytest.raises(CheckpointDamaged, match="is missing"):
        read_manifest(target)
    if trial.backend.renames_folders:
        assert trial.names() == []


def test_only_older_automatic_saves_are_pruned(trial):
    for iteration, reason in enumerate([AUTOMATIC, ASKED, AUTOMATIC, AUTOMATIC, AUTOMATIC]):
        save(trial, iteration, reason=reason)
        prune_automatic_saves(checkpoints(trial))
    assert [read_manifest(checkpoint).training_iteration for checkpoint in checkpoints(trial)] == [4, 3, 1]
