"""The checkpoint contract, with no cluster."""

import errno
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from pyarrow import fs
from ray import tune
from ray.train._internal.storage import StorageContext

from tests.cluster.trainables import damage
from tune_resume import CheckpointDamaged, ResumableTrainable, SaveFailed, StateMismatch, UnsavableState
from tune_resume.checkpoint.manifest import read_manifest
from tune_resume.state.format.listing import list_contents
from tune_resume.storage.path import StoragePath


class Walk(ResumableTrainable):
    def setup(self, config):
        self.split = np.random.permutation(9)
        self.position = np.zeros(config.get("size", 2000))

    def step(self):
        self.position += np.random.normal(size=self.position.shape)
        return {"mean": float(self.position.mean())}


def means(trainable, steps):
    return [trainable.train()["mean"] for _ in range(steps)]


@pytest.fixture
def in_trial(storage):
    """Builds a trainable as a Tune worker would, in a trial's folder."""

    def build(cls=Walk, name="a", **config):
        return cls(config, storage=storage(name))

    return build


def test_save_and_restore_by_hand_keep_the_iteration_and_the_experiment_id(tmp_path):
    first = Walk()
    last = [first.train() for _ in range(3)][-1]
    saved = first.save(tmp_path / "c")
    straight = means(first, 3)
    assert saved.checkpoint.get_metadata()["training_iteration"] == 3
    for address in (tmp_path / "c", str(tmp_path / "c"), saved, saved.checkpoint):
        second = Walk({"seed": 5})
        second.restore(address)
        result = second.train()
        assert (result["training_iteration"], result["experiment_id"]) == (4, last["experiment_id"])
        assert [result["mean"], *means(second, 2)] == straight
        assert second.split.tolist() == first.split.tolist()


@pytest.mark.parametrize("how", ["delete", "cut", "flip"])
def test_by_hand_a_damaged_checkpoint_raises_and_touches_nothing(tmp_path, how):
    first, second = Walk(), Walk()
    first.train()
    first.save(tmp_path / "c")
    damage(tmp_path / "c", how)
    with pytest.raises(CheckpointDamaged, match="Nothing was loaded"):
        second.restore(tmp_path / "c")
    assert second.iteration == 0 and not second.position.any()


def test_a_checkpoint_is_never_written_over(tmp_path):
    (walk := Walk()).save(tmp_path)
    before = read_manifest(StoragePath.at(tmp_path))
    with pytest.raises(SaveFailed, match="new or empty folder"):
        walk.save(tmp_path)
    assert read_manifest(StoragePath.at(tmp_path)) == before


RETURNS = {
    "none": (lambda folder: None, str),
    "dict": (lambda folder: {"a": 1}, lambda folder: {"a": 1}),
    "folder": (str, str),
    "folder with a slash": (lambda folder: folder + "/", lambda folder: f"{folder}/./"),
    "file": (lambda folder: Path(folder, "model.actor"), lambda folder: folder / "model.actor"),
    "prefix": (lambda folder: folder + "/model", lambda folder: f"{folder}/model"),
}


def with_own_files(returns):
    class Own(Walk):
        def save_checkpoint(self, checkpoint_dir):
            Path(checkpoint_dir, "model.actor").write_text("weights")
            np.random.random()  # saving must not change the run
            return returns(checkpoint_dir)

        def load_checkpoint(self, checkpoint):
            self.got = checkpoint

    return Own


@pytest.mark.parametrize(("returns", "expected"), RETURNS.values(), ids=RETURNS)
def test_load_checkpoint_gets_back_what_was_returned_in_a_moved_folder(tmp_path, returns, expected):
    straight = means(Walk(), 2)
    first = with_own_files(returns)()
    first.train()
    first.save(tmp_path / "here")
    assert means(first, 1) == straight[1:]
    shutil.move(tmp_path / "here", tmp_path / "there")
    (second := with_own_files(returns)()).restore(tmp_path / "there")
    assert second.got == expected(tmp_path / "there")
    assert means(second, 1) == straight[1:]


@pytest.mark.parametrize(
    "outside", [lambda f: f + "-model", lambda f: f + "/../model", lambda f: "elsewhere.pt"]
)
def test_a_path_outside_the_folder_is_an_error(tmp_path, outside):
    with pytest.raises(SaveFailed, match="outside the checkpoint's folder"):
        with_own_files(outside)().save(tmp_path / "c")
    assert not list(tmp_path.iterdir())


def test_the_hooks_of_ray_0_8_are_named_with_their_replacements():
    old = type("Old", (ResumableTrainable,), dict.fromkeys(["_setup", "_train", "_save", "_restore"], print))
    with pytest.raises(
        TypeError, match="_setup to setup, _train to step, _save to save_checkpoint, _restore to load"
    ):
        old()


def test_what_cannot_be_saved_is_refused_after_the_first_step():
    class Lazy(Walk):
        def setup(self, config):
            super().setup(config)
            self.batches = (batch for batch in range(9))

    with pytest.raises(UnsavableState, match="batches"):
        Lazy().train()
    assert type("Spared", (Lazy,), {"not_saved": ("batches",)})().train()["training_iteration"] == 1


def test_a_step_that_changes_the_config_is_refused(caplog):
    class Decays(Walk):
        def setup(self, config):
            super().setup(config)
            self.config = {**config, "rate": 1.0, "unset": np.nan}

        def step(self):
            self.config["rate"] *= 0.9**self.iteration
            return super().step()

    (trainable := Decays()).train()
    with pytest.raises(UnsavableState, match="config had 'rate' changed after setup.* attribute of its own"):
        trainable.train()
    means(type("Accepts", (Decays,), {"not_saved": ("config",)})(), 3)
    means(type("SavesIt", (Decays,), {"save_checkpoint": lambda self, folder: self.config})(), 3)
    assert caplog.text.count("config had 'rate' changed") == 1


def test_a_full_disk_says_so_and_leaves_the_earlier_checkpoint(in_trial, monkeypatch):
    straight, walk = means(in_trial(name="b", seed=1), 2), in_trial(seed=1)
    walk.train()
    walk.save()
    walk.train()

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with (
        monkeypatch.context() as patch,
        pytest.raises(SaveFailed, match="No space left.*earlier checkpoints are intact"),
    ):
        patch.setattr(os, "fsync", full)
        walk.save()
    redelivered, *rest = (walk := in_trial(seed=1)).train(), walk.train()
    assert redelivered["redelivered"] and [result["mean"] for result in (redelivered, *rest)] == straight


def test_the_timer_saves_prunes_its_own_and_never_loses_a_failure(in_trial, tmp_path, monkeypatch):
    walk = in_trial(type("Timed", (Walk,), {"save_every_s": 0}))
    walk.train()
    walk.save()
    means(walk, 6)
    walk.save()
    names = sorted(path.name for path in tmp_path.glob("exp/a/checkpoint_*"))
    assert [read_manifest(StoragePath.at(tmp_path / "exp/a" / n)).training_iteration for n in names] == [
        1,
        6,
        7,
    ]
    monkeypatch.setattr(os, "rename", lambda *_: 1 / 0)
    with pytest.raises(SaveFailed, match="iteration 8"):
        means(walk, 3)


def test_on_an_object_store_the_timer_saves_only_after_a_result_that_says_so(storage, tmp_path):
    store = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    walk = Walk({}, storage=StorageContext("bucket", "exp", storage_filesystem=store, trial_dir_name="a"))
    announced = [walk.train()["save_follows"]]
    walk.save_every_s = 0  # due from now on, which the first result did not say
    announced += [walk.train()["save_follows"] for _ in range(2)]
    walk.stop()
    [saved] = tmp_path.glob("bucket/exp/a/checkpoint_*")
    assert announced == [False, True, True]
    assert read_manifest(StoragePath.at(saved)).training_iteration == 2


def test_with_no_intact_checkpoint_it_starts_again_loudly_and_repeats_itself(in_trial, tmp_path, caplog):
    first = (walk := in_trial()).train()
    damage(Path(walk.save().checkpoint.path), "flip")
    again = in_trial().train()
    assert "starts again from step 0" in again["resume_note"] and again["resume_note"] in caplog.text
    assert (again["mean"], again["experiment_id"]) == (first["mean"], first["experiment_id"])
    assert (tmp_path / "exp/a/damaged_checkpoint_000000").is_dir()


@pytest.mark.parametrize("kind", ["a path with ..", "another file system"])
def test_the_fallback_works_in_any_storage_that_ray_takes(in_trial, tmp_path, kind):
    (tmp_path / "store").mkdir()
    where = {"storage_path": f"{tmp_path}/store/../store"}
    if kind == "another file system":
        where = {
            "storage_path": "store",
            "storage_filesystem": fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem()),
        }
    storage = StorageContext(experiment_dir_name="exp", trial_dir_name="a", **where)
    walk = Walk({}, storage=storage)
    walk.train(), walk.save()
    second, pointer = walk.train(), walk.save()
    damage(tmp_path / "store/exp/a/checkpoint_000001", "cut")
    (walk := Walk({}, storage=storage)).restore(pointer)
    again = walk.train()
    assert again["mean"] == second["mean"]
    assert re.search(r"\((renamed to|marked by) damaged_checkpoint_000001", again["resume_note"])


def test_a_data_set_in_the_config_stays_out_of_the_manifest(tmp_path):
    Walk({"data": np.zeros((1000, 1000))}).save(tmp_path)
    assert read_manifest(StoragePath.at(tmp_path)).config == {"data": "<ndarray of shape (1000, 1000)>"}


def test_a_mismatch_does_not_fall_back_to_an_older_checkpoint(in_trial, tmp_path):
    (walk := in_trial()).train()
    walk.save()
    with pytest.raises(StateMismatch, match=r"(?s)position.*config\['size'\] absent -> 7"):
        in_trial(size=7).train()
    assert (tmp_path / "exp/a/checkpoint_000000").is_dir()


def test_another_trials_checkpoint_is_copied_once(in_trial):
    means(other := in_trial(name="b", seed=3), 2)
    pointer, straight = other.save(), means(other, 2)
    (walk := in_trial()).restore(pointer)
    result = walk.train()
    assert (result["mean"], result["restored_from"]) == (straight[0], pointer.checkpoint.path)
    walk.save()
    shutil.rmtree(pointer.checkpoint.path)
    (walk := in_trial()).restore(pointer)
    assert means(walk, 2) == straight


def test_a_checkpoint_from_before_the_package_goes_to_load_checkpoint(in_trial, caplog):
    class Before(tune.Trainable):
        def step(self):
            return {}

        def save_checkpoint(self, checkpoint_dir):
            return {"old": True}

    (before := in_trial(Before)).train()
    pointer = before.save()
    pointer.checkpoint.set_metadata({"experiment_id": "a tracker's"})
    with pytest.raises(CheckpointDamaged, match="has no load_checkpoint"):
        in_trial().restore(pointer)
    with caplog.at_level(logging.WARNING):
        (after := in_trial(with_own_files(str))).restore(pointer)
    assert (after.got, after.iteration) == ({"old": True}, 1) and "unverified" in caplog.text
    assert after.save().checkpoint.path.endswith("checkpoint_000001")


def test_a_reused_actor_keeps_nothing_of_the_last_trial():
    cleaned = []

    class Leaky(Walk):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.history = []

        def step(self):
            self.history.append(1)
            self.late = True
            return super().step()

        def cleanup(self):
            cleaned.append(self.iteration)

    straight = means(Leaky({"seed": 2}), 2)
    first = (walk := Leaky()).train()
    assert walk.reset({"seed": 2})
    assert (cleaned, walk.history, hasattr(walk, "late")) == ([1], [], False)
    assert means(walk, 2) == straight and walk.train()["experiment_id"] != first["experiment_id"]


SCRIPT = """
import os, signal, sys
import numpy as np
from tune_resume import Loop

loop = Loop(sys.argv[1], save_every_s=float(sys.argv[3]) or None)
position = np.random.normal(size=2000)
loop.track(position=position)
for step in loop.steps(6):
    print("step", step, flush=True)
    if step == int(sys.argv[2]):  # dies inside this step's save, just before its commit
        os.rename = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    loop.report({"mean": position.mean()})
    position += np.random.normal(size=2000)
    loop.state["sum"] = loop.state.get("sum", 0) + position.sum()
print(repr(loop.state["sum"]), "ray" in sys.modules)
"""


@pytest.mark.parametrize(("every_s", "resumes_at"), [(0, {"step 3"}), (1e-9, {"step 2", "step 3"})])
def test_a_script_killed_inside_a_save_goes_on_exactly_and_then_stays_finished(tmp_path, every_s, resumes_at):
    def run(folder, dies_at=-1):
        command = [sys.executable, "-c", SCRIPT, str(tmp_path / folder), str(dies_at), str(every_s)]
        done = subprocess.run(command, capture_output=True, text=True)
        return done.returncode, done.stdout.splitlines()

    *_, straight = run("straight")[1]
    assert straight.endswith("False")
    assert run("a", dies_at=3)[0] == -signal.SIGKILL
    code, lines = run("a")
    assert (code, lines[-1]) == (0, straight) and lines[0] in resumes_at
    assert run("a") == (0, [straight])
    assert len(list(tmp_path.glob("a/checkpoint_*"))) == 2


def test_rays_own_attributes_are_not_saved_but_a_mixins_are(tmp_path):
    class Mixin(tune.Trainable):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.history = []

    class Mixed(Walk, Mixin):
        pass

    first, second = Mixed(), Mixed()
    first.history.append(1)
    second.restore(first.save(tmp_path))
    assert second.history == [1]
    assert not list_contents(StoragePath.at(tmp_path)).keys() & vars(tune.Trainable()).keys()


def test_a_counter_that_ray_lacks_is_not_set(tmp_path, monkeypatch):
    walk = Walk()
    saved = walk.save(tmp_path)
    means(walk, 2)
    with monkeypatch.context() as patch:
        patch.setattr("tune_resume.tune.private.names.has", lambda *_: False)
        walk.restore(saved)
    assert walk.train()["iterations_since_restore"] == 3
    walk.restore(saved)
    assert walk.train()["iterations_since_restore"] == 1
