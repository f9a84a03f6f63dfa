"""Checkpoints written under one Python and Ray go on exactly under another: exchange.py OTHER_PYTHON"""

import collections
import random
import subprocess
import sys
import tempfile

import numpy as np
import ray

from tune_resume import ResumableTrainable


class Walk(ResumableTrainable):
    def setup(self, config):
        self.generator, self.position = np.random.default_rng(1), np.zeros(5000)
        self.recent = collections.deque(maxlen=2)

    def step(self):
        self.position += self.generator.random(5000) + random.random() + np.random.random()
        self.recent.append(self.position[0])
        return {"sum": float(sum(self.recent))}


def write(folder):
    walk = Walk()
    walk.train(), walk.train()
    walk.save(folder)


def read(folder):
    straight = Walk()
    right = [straight.train()["sum"] for _ in range(4)][2:]
    (resumed := Walk()).restore(folder)
    assert [resumed.train()["sum"] for _ in range(2)] == right and resumed.iteration == 4
    print(f"It goes on exactly under Ray {ray.__version__}, Python {sys.version.split()[0]}.")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        {"write": write, "read": read}[sys.argv[1]](sys.argv[2])
    else:
        for writer, reader in ((sys.executable, sys.argv[1]), (sys.argv[1], sys.executable)):
            with tempfile.TemporaryDirectory() as parent:
                for python, job in ((writer, "write"), (reader, "read")):
                    subprocess.run([python, "-m", "tests.compat.exchange", job, f"{parent}/c"], check=True)
