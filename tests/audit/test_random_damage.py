"""Whatever one file holds, every command ends with an exit code, and only `--apply` changes anything."""

import copy
import json
import math
import random
import shutil

import pytest

from tests.audit.folders import audit, contents, run, sample

ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1.5,
    10**400,
    math.nan,
    -math.inf,
    "",
    "x",
    "\ud800",
    "../..",
    [],
    [[]],
    {},
    {"": {}},
]


def swap_a_value(value, chance):
    """Somewhere in it, even within the JSON that Ray nests as text."""
    if isinstance(value, str) and value.startswith("{"):
        return json.dumps(swap_a_value(json.loads(value), chance))
    if not (isinstance(value, (dict, list)) and value) or chance.random() < 0.1:
        return copy.deepcopy(chance.choice(ODD_VALUES))
    for key in chance.choices(
        list(value) if isinstance(value, dict) else range(len(value)), k=1 + len(value) // 4
    ):
        value[key] = swap_a_value(value[key], chance)
    return value


def spoil(file, chance):
    data, at = file.read_bytes(), chance.randrange(file.stat().st_size + 1)
    kind = chance.choice(["cut", "noise", "folder", *(["value"] * 6 if data.startswith(b"{") else [])])
    if kind == "folder":
        file.unlink()
        file.mkdir()
    elif kind == "value" and file.suffix != ".memory":
        documents = data.splitlines() if file.name == "result.json" or file.suffix == ".jsonl" else [data]
        index = chance.randrange(len(documents))
        documents[index] = json.dumps(swap_a_value(json.loads(documents[index]), chance)).encode()
        file.write_bytes(b"\n".join(documents))
    else:
        file.write_bytes(data[:at] + (chance.randbytes(8) + data[at + 8 :] if kind == "noise" else b""))


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 1000), marks=pytest.mark.soak)])
def test_no_damage_crashes_a_command(interrupted, tmp_path, seeds):
    sources = [interrupted, sample("assertion", tmp_path / "old")]
    for seed in seeds:
        chance = random.Random(seed)
        folder = shutil.copytree(chance.choice(sources), tmp_path / "spoilt")
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        read = [file for file in files if file.parent == folder or file.name in ("result.json", "error.txt")]
        for file in {chance.choice(files), *chance.sample(read, 2)}:
            spoil(file, chance)
        before = contents(folder)
        flags = chance.choice([(), ("--metric", "loss", "--mode", "min")])
        assert len(audit(folder, "--html", tmp_path / "page.html", *flags)["trials"]) >= 9, seed
        codes = [run(*command, folder).code for command in (["audit"], ["repair"], ["gc", *flags])]
        assert contents(folder) == before and max(codes) <= 1, seed
        shutil.rmtree(folder)
