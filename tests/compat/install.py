"""Installs the committed project as a stranger would, and runs a search and an audit: install.py TORCH"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
SEARCH = """
import importlib.util, os
from ray import tune
from ray.tune.search.bohb import TuneBOHB
from tune_resume import ResumableTrainable, SafeBOHB

class Count(ResumableTrainable):
    def setup(self, config):
        self.total = 0.0
        if importlib.util.find_spec("torch"):
            import torch
            self.total = torch.zeros(())

    def step(self):
        self.total += self.config["x"]
        return {"total": float(self.total)}

best = tune.run(Count, name="exp", storage_path=os.getcwd(), config={"x": tune.uniform(0, 1)}, num_samples=9,
                metric="total", mode="max", scheduler=SafeBOHB(max_t=9), search_alg=TuneBOHB(),
                reuse_actors=True, verbose=0).best_trial
assert abs(best.last_result["total"] - 9 * best.config["x"]) < 1e-4
"""


def check(title, installs, **environment):
    with tempfile.TemporaryDirectory() as folder:

        def run(program, *arguments):
            command = [f"{folder}/env/bin/{program}", *map(str, arguments)]
            subprocess.run(command, cwd=folder, env={**os.environ, **environment}, check=True)

        subprocess.run([sys.executable, "-m", "venv", f"{folder}/env"], check=True)
        for arguments in installs:
            run("pip", "install", "-q", *arguments)
        run("python", "-c", SEARCH)
        run("tune-resume", "--version")
        run("tune-resume", "audit", "exp")
        assert list(Path(folder).glob("env/lib/*/site-packages/tune_resume/py.typed"))
    print(f"OK: {title}", flush=True)


def main(torch):
    with tempfile.TemporaryDirectory() as folder:
        url = f"git+{ROOT.as_uri()}"
        subprocess.run(
            [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, url], check=True
        )
        [wheel] = Path(folder).glob("*.whl")
        check("a wheel, without torch", [[wheel]])
        check("a git URL, with torch", [[torch, url]])
        manual = (ROOT / "docs/install.md").read_text().partition("## Without a C compiler")[2]
        commands = [shlex.split(line) for line in re.findall(r"^pip install (.*)$", manual, re.MULTILINE)]
        commands = [[wheel if word == "." else word for word in command] for command in commands]
        check("no C compiler", commands, CC="false", PIP_NO_CACHE_DIR="1")


if __name__ == "__main__":
    main(sys.argv[1])
