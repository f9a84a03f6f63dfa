"""`tune-resume check`: the resume check for a plain script that uses `Loop`.

Each run is the whole script in a new process, which `script_probe.py` stops after the steps that it needs.
"""

import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from tune_resume.check.judge import Rules, judge
from tune_resume.check.values import Observation, Run
from tune_resume.check.verdict import ENVIRONMENT_VARIABLE, CannotVerify, Verdict, not_verified

# How much of the working directory is copied for the script to read.
MAX_FILES_COPIED = 5000
MAX_BYTES_COPIED = 200_000_000

# In the scratch folder
SAVED = "saved"  # the loop's folder as it was at the straight run's save
OBSERVATIONS = "observations.json"


def check_script(script: str, arguments: Sequence[str], steps: int) -> Verdict:
    script_path = Path(script).resolve(strict=True)
    with tempfile.TemporaryDirectory(prefix="tune_resume-check-") as temporary:
        scratch = Path(temporary).resolve()
        workdir = scratch / "workdir"
        copied = _copy_working_directory(workdir, scratch)
        arguments = [_as_seen_from_the_copy(argument, copied) for argument in arguments]
        run_numbers = itertools.count()

        def run() -> Run:
            number = next(run_numbers)
            probe = [sys.executable, "-m", "tune_resume.testing.script_probe", scratch, number, steps]
            return _run([*probe, script_path, *arguments], workdir, "resumed" if number else "straight")

        try:
            straight = run()
            if len(straight.steps) < 2:
                raise CannotVerify(f"the script did not take more than {steps} step(s) of a Loop")
            return judge(straight, run, steps, Rules())
        except CannotVerify as reason:
            return not_verified(str(reason))


def _run(command: list[object], workdir: Path, which: str) -> Run:
    observations = workdir.parent / OBSERVATIONS
    observations.unlink(missing_ok=True)
    environment = {**os.environ, ENVIRONMENT_VARIABLE: "1", "PWD": str(workdir)}
    environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    # The script's output goes to stderr, so that stdout holds only the verdict.
    code = subprocess.call(list(map(str, command)), cwd=workdir, env=environment, stdout=2)
    if code != 0 or not observations.exists():
        raise CannotVerify(f"the script's {which} run exited with code {code}; its output is above")
    return Run([Observation.from_json(step) for step in json.loads(observations.read_text())])


def _copy_working_directory(target: Path, scratch: Path) -> set[Path]:
    """The script may read by relative paths, and must not write over a real run's files.

    Returns the files and folders that were copied whole.
    """
    target.mkdir()
    copied: set[Path] = set()
    incomplete: set[Path] = set()
    budget = MAX_BYTES_COPIED
    for count, file in enumerate(_files_by_depth(scratch)):
        size = file.stat().st_size
        if count >= MAX_FILES_COPIED:
            return {path for path in copied if path.is_file()}  # of the folders, too little is known
        if size > budget or not os.access(file, os.R_OK):
            incomplete.update(file.parents)
            continue
        budget -= size
        (target / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(file, target / file)
        copied.update([file, *file.parents])
    return copied - incomplete


def _files_by_depth(scratch: Path) -> Iterator[Path]:
    """Relative paths, the shallowest first. Hidden folders and links to folders are left out."""
    folders = [Path()]
    for folder in folders:  # the loop extends it
        for path in sorted(folder.iterdir()) if os.access(folder, os.R_OK | os.X_OK) else ():
            if path.is_file():
                yield path
            elif path.is_dir() and not (path.is_symlink() or path.name[0] == "." or path.samefile(scratch)):
                folders.append(path)


def _as_seen_from_the_copy(argument: str, copied: set[Path]) -> str:
    """A path to something that was not copied, such as a large data set, is made absolute."""
    option, equals, value = argument.partition("=") if argument.startswith("-") else ("", "", argument)
    if value and os.path.exists(value) and Path(value) not in copied:
        return option + equals + os.path.abspath(value)
    return argument
