"""An `s3://` address, served by moto on loopback."""

import pytest
from moto.server import ThreadedMotoServer

from tests.audit.folders import SECOND, SNAPSHOT, WINNER, Study, audit, found, run
from tune_resume.storage.path import StoragePath


@pytest.fixture
def bucket(monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "test")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    options = f"scheme=http&region=us-east-1&endpoint_override=127.0.0.1:{server.get_host_and_port()[1]}"
    root = StoragePath.at(f"s3://audited?{options}&allow_bucket_creation=true")
    root.fs.create_dir(root.path)
    yield lambda name: f"s3://audited/{name}?{options}"
    server.stop()


@pytest.mark.slow
def test_audit_repair_and_gc_on_an_object_store(bucket):
    address = bucket("study")
    study = Study(address, count=4).place
    assert audit(address)["findings"] == []
    assert run("audit", bucket("absent")).code == 2
    assert f"Leader: {WINNER}, with loss 0.211111 at iteration 9" in run("status", address).out

    (study / f"Train_{WINNER}/checkpoint_000000/weights").write(b"cut")
    (study / f"Train_{WINNER}/checkpoint_000007/weights").write(b"no manifest follows")
    (study / SNAPSHOT).write(b"{")
    report = audit(address)
    assert found(report) == {("checkpoint-damaged", WINNER), ("snapshot-damaged", None)}
    assert found(report, "info") == {("save-unfinished", WINNER)}

    assert run("repair", address, "--apply").code == 0
    assert run("gc", address, "--apply", "--keep-best", 0).code == 0
    report = audit(address)
    assert (found(report), report["experiments"][0]["best"]["verified"]) == (set(), True)
    saves = [name for name in (study / f"Train_{WINNER}").names() if "checkpoint" in name]
    assert saves == ["checkpoint_000000", "checkpoint_000002", "damaged_checkpoint_000000.txt"]
    assert found(report, "info") >= {("checkpoint-set-aside", WINNER)}
    assert (study / f"Train_{SECOND}/result.json").exists()
