"""examples/torchrun_resume.py under the real launcher."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

pytest.importorskip("torch")

EXAMPLE = Path(__file__).parents[2] / "examples/torchrun_resume.py"


def start(folder, options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={port}", EXAMPLE, folder, "--steps=100", *options]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | loopback)


def finish(launcher):
    lines = launcher.communicate()[0].splitlines()
    assert launcher.returncode == 0
    return lines


@pytest.mark.parametrize(
    "options", [pytest.param(["--fsdp"], marks=pytest.mark.extra), pytest.param([], marks=pytest.mark.soak)]
)
def test_it_ends_with_the_same_weights_after_a_rank_is_killed(tmp_path, options):
    straight = finish(start(tmp_path / "straight", options))
    assert straight[-1].startswith("sum of the weights")

    with start(tmp_path / "killed", options) as launcher:
        next(line for line in launcher.stdout if line.startswith("step 20,"))
        ranks = psutil.Process(launcher.pid).children()
        next(rank for rank in ranks if rank.environ().get("RANK") == "1").kill()
        assert launcher.wait() != 0

    resumed = finish(start(tmp_path / "killed", options))
    assert 1 < len(resumed) < len(straight)
    assert resumed == straight[-len(resumed) :]
