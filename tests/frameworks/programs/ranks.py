"""What the programs that run on several ranks share. Each rank has a folder of records of its own."""

import os
import pickle
import sys
from pathlib import Path

from tests.frameworks.harness import mark_step
from tests.frameworks.processes import comparable

os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
os.environ["MASTER_ADDR"] = "127.0.0.1"


def mark_ranks_step(config, rank, step):
    mark_step({"records": Path(config["records"], f"rank-{rank}")}, step)


def keep_value(config, rank, value):
    Path(config["records"], f"rank-{rank}", "value").write_bytes(pickle.dumps(comparable(value)))
