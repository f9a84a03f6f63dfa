"""Trials that run a `TorchTrainer` with two gloo workers, under `SafeBOHB`."""

import json
import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from ray.cluster_utils import Cluster

from tests.audit.folders import audit, found
from tests.distributed.launch import launch, values
from tests.distributed.ray_train_search import train

pytestmark = pytest.mark.soak

EXAMPLE = Path(__file__).parents[2] / "examples/ray_train.py"
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


@pytest.fixture(scope="module")
def cluster():
    """Room for two trials' functions, and for the workers of only one. It has no dashboard."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
        patch.setenv("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")  # one process less to start
        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 4, "include_dashboard": False})
        yield cluster
        cluster.shutdown()


def drive(cluster, stage, exit_code, **plan):
    plan = json.dumps({"address": cluster.address, "stage": str(stage), **plan})
    with (stage / "log").open("a") as log:
        command = [sys.executable, "-m", "tests.distributed.ray_train_search", plan]
        done = subprocess.run(command, stdout=log, stderr=log)
    assert done.returncode == exit_code, (stage / "log").read_text()[-6000:]


def epochs_begun(stage):
    return Counter(tuple(map(int, line.split())) for line in (stage / "epochs").read_text().splitlines())


def assert_winner_is_exact_and_trusted(stage):
    undisturbed = values(launch(2, train, {"floor": 0}, stage / "undisturbed"))[0]
    [folder] = stage.glob("exp/*floor=0_*")
    rows = [json.loads(line) for line in (folder / "result.json").read_text().splitlines()]
    assert [(row["training_iteration"], row["loss"]) for row in rows if not row["redelivered"]] == list(
        enumerate(undisturbed, 1)
    )
    report = audit(stage / "exp")
    assert found(report, "error") == set()
    assert report["experiments"][0]["best"]["score"] == undisturbed[-1]


def test_the_example_passes_its_own_resume_check():
    """It comes first, since it starts a cluster of its own."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK}
    done = subprocess.run([sys.executable, EXAMPLE], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    assert "Resume verified" in done.stdout + done.stderr
    assert found(audit(Path.home() / "ray_results/ray_train"), "error") == set()  # a temporary home


def test_a_paused_trial_frees_its_workers_and_outlives_a_rank_and_the_driver(cluster, tmp_path):
    """The second trial gets workers only if the first one's pause frees them: Ray keeps its actor idle."""
    plan = {"floors": [0, 100], "kills": {2: "rank", 3: "driver"}, "trains_retries": 1}
    drive(cluster, tmp_path, -signal.SIGKILL, **plan)
    drive(cluster, tmp_path, 0, **plan)
    assert epochs_begun(tmp_path) == {(0, 0): 1, (100, 0): 1, (0, 1): 1, (0, 2): 2, (0, 3): 2}
    assert_winner_is_exact_and_trusted(tmp_path)


def test_tune_retries_a_trial_that_lost_a_rank_or_its_own_process(cluster, tmp_path):
    """The last attempt gets workers only if the dead one's placement group is removed."""
    drive(cluster, tmp_path, 0, floors=[0], kills={1: "rank", 3: "trial"}, trains_retries=0)
    assert epochs_begun(tmp_path) == {(0, 0): 1, (0, 1): 2, (0, 2): 1, (0, 3): 2}
    assert_winner_is_exact_and_trusted(tmp_path)
