"""Several nodes, and an S3 server, all on loopback."""

import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from pyarrow import fs
from ray.cluster_utils import Cluster

from tests.cluster.study import Study

WEED = Path(__file__).parents[2] / ".tools/seaweedfs/bin/weed"


def wait_until(condition, process):
    while not condition():
        assert process.is_alive()
        time.sleep(0.05)


@pytest.mark.extra
def test_a_node_is_lost_mid_search(tmp_path):
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    # Both nodes hold a trial in mid-step until one of them is gone.
    faults = [{"q": q, "iteration": 3, "after": (99, 0)} for q in (0, 1)]
    done = Study(tmp_path, cluster.address, faults=faults, every=1, qs=[0, 1, 2], scheduler="SafeHyperBand")
    try:
        driver = done.start()
        wait_until(lambda: done.events("admitted"), driver)  # so that the driver belongs to the head node
        nodes = [cluster.add_node(num_cpus=1) for _ in range(2)]
        wait_until(lambda: {(0, 3), (1, 3)} <= done.steps.keys(), driver)
        cluster.remove_node(nodes[0], allow_graceful=False)
        wait_until(lambda: done.events("recovered"), driver)
        (tmp_path / "steps").write_text((tmp_path / "steps").read_text() + "99 0\n")
        done.wait(driver)
    finally:
        done.close()
        cluster.shutdown()
    assert len(done.redone) == 1 and "its worker died" in done.log
    done.assert_ends_right(dict.fromkeys(range(3), 9))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Store:
    def __init__(self, kind, folder):
        self.port = free_port()
        self.query = f"?scheme=http&region=us-east-1&endpoint_override=127.0.0.1:{self.port}"
        self.command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)]
        if kind == "seaweedfs":
            ports = [
                f"-{s}.port{kind}={free_port()}"
                for s in ("master", "volume", "filer")
                for kind in ("", ".grpc")
            ]
            self.command = [
                WEED,
                "server",
                "-s3",
                f"-dir={folder}",
                "-ip=127.0.0.1",
                "-ip.bind=127.0.0.1",
                *ports,
            ]
            self.command += [
                f"-s3.port={self.port}",
                f"-s3.port.grpc={free_port()}",
                "-master.telemetry=false",
            ]
            self.command += ["-master.volumeSizeLimitMB=64", "-volume.max=100", "-s3.port.iceberg=0"]
        self.log = folder / "server.log"

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log)
        while True:
            assert self.process.poll() is None, self.log.read_text()
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.2)

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def store(request, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    (folder := tmp_path / "store").mkdir()
    (store := Store(request.param, folder)).start()
    try:
        fs.FileSystem.from_uri(f"s3://bucket{store.query}&allow_bucket_creation=true")[0].create_dir("bucket")
        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 2, "include_dashboard": False})
        store.study = Study(
            tmp_path, cluster.address, experiment="s3://bucket/exp", storage_query=store.query
        )
        yield store
        store.study.close()
        cluster.shutdown()
    finally:
        store.stop()


@pytest.mark.parametrize(
    "store",
    [pytest.param("moto", marks=pytest.mark.extra), pytest.param("seaweedfs", marks=pytest.mark.soak)],
    indirect=True,
)
def test_on_s3_a_worker_dies_mid_upload_and_then_the_driver_dies(store):
    faults = [
        {"on": "upload", "q": 0, "iteration": 3, "die": True},
        {"q": 0, "iteration": 7, "driver": "SIGKILL"},
    ]
    done = store.study.run(-9, trainable="ToyWithUpload", faults=faults, every=1, searcher="listed").resume()
    done.assert_ends_right(redone=[(0, 3), (0, 7)]).assert_searcher_heard_all_once()
    names = (done.experiment / done.trials[0]["folder"]).names()
    assert "checkpoint_000001" in names and "checkpoint_000003" in names
    assert not [name for name in names if "checkpoint_000002" in name], "the killed upload is still there"
    assert done.audit()[0] == 0


@pytest.mark.soak
@pytest.mark.parametrize("store", ["seaweedfs"], indirect=True)
@pytest.mark.parametrize("during", ["step", "setup"])
def test_while_the_store_is_down_no_checkpoint_is_taken_for_damaged(store, during):
    # The store goes down just before a save, or just before a restore, and comes back 30 s later.
    stage, wait = store.study.stage, {"q": 0, "after": (99, 0)}
    faults = [{**wait, "iteration": 5}]
    if during == "setup":
        faults = [{"q": 0, "iteration": 5, "die": True}, {**wait, "on": "setup", "needs": 0}]
    driver = store.study.start(faults=faults, every=1, timeout_s=300)
    wait_until((stage / f"claimed-{len(faults) - 1}").exists, driver)
    store.stop()
    with (stage / "steps").open("a") as steps:
        steps.write("99 0\n")
    time.sleep(30)
    assert (0, 6) not in store.study.steps
    store.start()
    done = store.study.wait(driver).assert_ends_right(at_most_redone=1)
    assert not [entry for entry in done.experiment.entries(recursive=True) if "damaged_" in entry.path]
