"""A whole search on each store of docs/storage.md."""

import time

import pytest

from tests.cluster.study import Study
from tests.storage import stores
from tune_resume.checkpoint.history import checkpoints
from tune_resume.checkpoint.manifest import read_manifest
from tune_resume.storage.path import StoragePath


class StudyOnStore(Study):
    @property
    def experiment(self):
        return StoragePath(stores.connect(*self.plan["store"])[0], self.plan["experiment"])


@pytest.fixture(params=[*stores.ON_DISK, *stores.EMULATED])
def study(request, cluster, tmp_path):
    (folder := tmp_path / "store").mkdir()
    with stores.running(request.param, folder) as where:
        _, bucket = stores.connect(request.param, where)
        study = StudyOnStore(
            tmp_path, cluster.address, store=[request.param, where], experiment=f"{bucket}/exp", timeout_s=390
        )
        yield study
        study.close()


def damage_newest_checkpoint(study, q):
    (trial,) = (name for name in study.experiment.names() if f"_q={q}," in name)
    newest = checkpoints(study.experiment / trial)[0]
    files = read_manifest(newest).files
    largest = newest / max(files, key=lambda name: files[name].size)
    largest.write(largest.read()[::-1])


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_a_search_survives_killed_workers_a_damaged_checkpoint_and_a_killed_driver(study):
    faults = [
        {"on": "upload", "q": 0, "iteration": 2, "die": True},
        {"q": 0, "iteration": 5, "after": (99, 0), "die": True},
        {"q": 0, "iteration": 7, "driver": "SIGKILL"},
    ]
    driver = study.start(trainable="ToyWithUpload", faults=faults, every=1, searcher="listed", num_to_keep=4)
    while not (study.stage / "claimed-1").exists():
        assert driver.is_alive(), study.log[-6000:]
        time.sleep(0.05)
    damage_newest_checkpoint(study, q=0)
    with (study.stage / "steps").open("a") as steps:
        steps.write("99 0\n")  # lets the worker go on to its death
    study.wait(driver, -9).resume()

    study.assert_ends_right(redone=[(0, 2), (0, 4), (0, 5), (0, 7)]).assert_searcher_heard_all_once()
    assert any("has hash" in event["message"] for event in study.events("recovered"))
    winner = study.experiment / study.trials[0]["folder"]
    assert sum(name.startswith("damaged_") for name in winner.names()) == 1
    assert not [entry for entry in winner.entries() if entry.base_name.startswith(".") and not entry.is_file]
    assert [read_manifest(checkpoint).training_iteration for checkpoint in checkpoints(winner)][:3] == [
        9,
        8,
        7,
    ]
