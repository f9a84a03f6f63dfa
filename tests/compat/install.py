"""Installs the committed project as a stranger would, and runs the README's example: install.py TORCH"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from examples.local_ray import loopback_only

ROOT = Path(__file__).parents[2]
README_EXAMPLE = re.findall(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.M | re.S)[0]
SEARCH = README_EXAMPLE + 'assert analysis.best_result["training_iteration"] == 9'


def check(title, installs, **environment):
    with tempfile.TemporaryDirectory() as folder, loopback_only():  # which also gives a scratch home

        def run(program, *arguments):
            command = [f"{folder}/env/bin/{program}", *map(str, arguments)]
            subprocess.run(command, cwd=folder, env={**os.environ, **environment}, check=True)

        subprocess.run([sys.executable, "-m", "venv", f"{folder}/env"], check=True)
        for arguments in installs:
            run("pip", "install", "-q", *arguments)
        Path(folder, "example.py").write_text(SEARCH)
        run("python", "example.py")
        run("tune-resume", "--version")
        run("tune-resume", "audit", Path.home() / "ray_results/exp")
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
