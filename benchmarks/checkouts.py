"""Runs a part of a benchmark in a new process, on this checkout's package or on another's."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MARK = "FIGURES "
HELP = "another checkout's folder, or a commit, to measure in turn with this one"


@contextmanager
def package_of(checkout):
    """A folder that holds only the package of that folder or commit. None if there is no such package."""
    with tempfile.TemporaryDirectory() as folder:
        if checkout and Path(checkout, "tune_resume").is_dir():
            shutil.copytree(Path(checkout, "tune_resume"), Path(folder, "tune_resume"))
        elif checkout and shutil.which("git"):
            command = ["git", "archive", "--end-of-options", checkout, "tune_resume"]
            if (done := subprocess.run(command, cwd=ROOT, capture_output=True)).returncode == 0:
                with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
                    archive.extraction_filter = getattr(tarfile, "data_filter", None)
                    archive.extractall(folder)
        yield Path(folder) if os.listdir(folder) else None


@contextmanager
def packages(other):
    """The folders to run in, by the words that end their rows. `other` is None for this checkout alone."""
    with package_of(other) as folder:
        if other and not folder:
            sys.exit(f"{other} is neither a folder with tune_resume in it, nor a commit of this repository.")
        yield {"": ROOT} | ({f", at {Path(other).name}": folder} if folder else {})


def run_in(folder, benchmark, *arguments):
    """Run `benchmark --one ARGUMENTS` with the package in that folder. Returns what it `answer`s."""
    command = [sys.executable, "-m", f"benchmarks.{benchmark}", "--one", *map(str, arguments)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}
    done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    found = done.stdout.partition(MARK)[2].partition("\n")[0]
    if done.returncode or not found:
        sys.exit(f"{' '.join(command)} failed in {folder}:\n{done.stderr[-3000:]}")
    figures = json.loads(found)
    if not Path(figures.pop("package")).parent.samefile(folder):
        sys.exit(f"{benchmark} did not import the package in {folder}.")
    return figures


def answer(**figures):
    package = sys.modules["tune_resume"].__path__[0]
    print(MARK + json.dumps({**figures, "package": package}), flush=True)
