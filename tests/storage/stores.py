"""The stores that the storage contract is tested on. The cloud ones are emulators on loopback.

Every client gets its endpoint and dummy keys (or none) as arguments, which pickling keeps. So none looks
for credentials, in this process or in a Ray worker.
"""

import datetime
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from pyarrow import fs

AZURITE = Path(__file__).parents[2] / ".tools/azurite/node_modules/.bin/azurite-blob"
AZURE_KEY = "ZHVtbXk="  # "dummy"
BUCKET = "bucket"
ON_DISK = ("local", "in place")
EMULATED = ("s3", "s3fs", "gcs", "azure")


def client(kind, port):
    """A new file system for the emulator on this port. Its own retries are as few as it allows."""
    address = f"127.0.0.1:{port}"
    if kind == "s3":
        return fs.S3FileSystem(
            access_key="dummy",
            secret_key="dummy",
            region="us-east-1",
            scheme="http",
            endpoint_override=address,
            allow_bucket_creation=True,
            retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),
        )
    if kind == "s3fs":
        import s3fs  # the environments of `make compat` lack it

        s3 = s3fs.S3FileSystem(
            key="dummy",
            secret="dummy",
            endpoint_url=f"http://{address}",
            client_kwargs={"region_name": "us-east-1"},
            config_kwargs={"retries": {"max_attempts": 0}},
            skip_instance_cache=True,
        )
        s3.retries = 1
        return fs.PyFileSystem(fs.FSSpecHandler(s3))
    if kind == "gcs":
        limit = datetime.timedelta(seconds=1)
        return fs.GcsFileSystem(
            anonymous=True, scheme="http", endpoint_override=address, retry_time_limit=limit
        )
    assert kind == "azure"
    return fs.AzureFileSystem(
        "account",
        account_key=AZURE_KEY,
        blob_storage_authority=address,
        dfs_storage_authority=address,
        blob_storage_scheme="http",
        dfs_storage_scheme="http",
    )


def connect(kind, where):
    """A new file system, and the folder to work in. `where` is what `running` gave."""
    if kind == "local":
        return fs.LocalFileSystem(), f"{where}/{BUCKET}"
    if kind == "in place":
        return fs.SubTreeFileSystem(where, fs.LocalFileSystem()), BUCKET
    return client(kind, where), BUCKET


@contextmanager
def running(kind, folder):
    """Start the store, with an empty bucket. Gives its port, or its folder."""
    if kind in ON_DISK:
        (folder / BUCKET).mkdir()
        yield folder.as_posix()
        return
    port = free_port()
    environment = {**os.environ, "AZURITE_ACCOUNTS": f"account:{AZURE_KEY}"}
    with (folder / "server.log").open("w") as log:
        server = subprocess.Popen(_command(kind, port), cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        while not _is_listening(port):
            assert server.poll() is None, (folder / "server.log").read_text()
            time.sleep(0.1)
        if kind != "gcs":
            client("s3" if kind == "s3fs" else kind, port).create_dir(BUCKET)
        yield port
    finally:
        server.kill()
        server.wait()


def _command(kind, port):
    if kind == "azure":
        assert AZURITE.exists(), "needs Azurite, which `make test-extra` installs"
        options = "--disableTelemetry --inMemoryPersistence --skipApiVersionCheck --silent"
        return [AZURITE, "--blobHost", "127.0.0.1", "--blobPort", str(port), *options.split()]
    if kind == "gcs":
        options = f"--host=127.0.0.1 --port={port} --in-memory --default-bucket={BUCKET} --quiet"
        return [sys.executable, "-m", "gcp_storage_emulator", "start", *options.split()]
    return [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
