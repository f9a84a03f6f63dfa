"""Whatever one file holds, every command ends with an exit code, and `--apply` loses nothing needed."""

import copy
import json
import math
import random
import shutil

import pytest

from tests.audit.folders import WINNER, audit, contents, found, run, sample
from tune_resume.storage.records import decode_record, encode_record

CHECKPOINT = f"Train_{WINNER}/checkpoint_000000"
MANIFEST = f"{CHECKPOINT}/tune_resume/manifest.json"
RECORDS = [
    "tune_resume/journal/*.jsonl",
    "tune_resume/driver_files/index.json",
    "*/tune_resume_trial.json",
    "*/checkpoint_*/tune_resume/manifest.json",
]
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
    """Put an odd value somewhere in it, even within the JSON that Ray nests as text."""
    if isinstance(value, str) and value.startswith("{"):
        return json.dumps(swap_a_value(json.loads(value), chance))
    if not (isinstance(value, (dict, list)) and value) or chance.random() < 0.1:
        return copy.deepcopy(chance.choice(ODD_VALUES))
    for key in chance.choices(
        list(value) if isinstance(value, dict) else range(len(value)), k=1 + len(value) // 4
    ):
        value[key] = swap_a_value(value[key], chance)
    return value


def swap_in_record(document, chance):
    """A record with a checksum usually gets a valid one again, so that the change gets past it."""
    value = json.loads(document)
    if "checksum" not in value or chance.random() < 0.2:
        return json.dumps(swap_a_value(value, chance)).encode()
    version = value.pop("format")
    del value["checksum"]
    key = chance.choice(list(value))
    if chance.random() < 0.1:
        del value[key]
    else:
        value[key] = swap_a_value(value[key], chance)
    return encode_record(value, version)


def spoil(file, chance):
    data = file.read_bytes()
    offset = chance.randrange(len(data) + 1)
    is_json = data.startswith(b"{") and file.suffix != ".memory"
    (kind,) = chance.choices(["cut", "noise", "folder", "value"], weights=[1, 1, 1, 6 if is_json else 0])
    if kind == "cut":
        file.write_bytes(data[:offset])
    elif kind == "noise":
        file.write_bytes(data[:offset] + chance.randbytes(8) + data[offset + 8 :])
    elif kind == "folder":
        file.unlink()
        file.mkdir()
    else:
        documents = data.splitlines() if file.name == "result.json" or file.suffix == ".jsonl" else [data]
        index = chance.randrange(len(documents))
        documents[index] = swap_in_record(documents[index], chance)
        file.write_bytes(b"\n".join(documents))


def spoil_some_files(folder, chance):
    """Any one file, two of Ray's that the audit parses, and two of this package's records."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    rays = [file for file in files if file.parent == folder or file.name in ("result.json", "error.txt")]
    chosen = {chance.choice(files), *chance.sample(rays, 2)}
    for pattern in chance.sample(RECORDS, 2):
        if matches := sorted(folder.glob(pattern)):
            chosen.add(chance.choice(matches))
    for file in sorted(chosen):
        spoil(file, chance)


def check_commands_only_read(folder, flags, page):
    before = contents(folder)
    assert len(audit(folder, "--html", page, *flags)["trials"]) >= 9
    for command in (["audit"], ["repair"], ["gc", *flags]):
        assert run(*command, folder).code in (0, 1)
    for flag in ([], ["--json"]):
        assert run("status", folder, *flag).code in (0, 2)
    assert contents(folder) == before


def check_repair_loses_nothing(folder):
    before = contents(folder)
    outcome = run("repair", folder, "--apply")
    assert outcome.code in (0, 1), outcome.err
    assert set(before.values()) <= set(contents(folder).values())
    assert "Would" not in run("repair", folder).out


def check_gc_frees_only_what_nothing_needs(folder, flags):
    before, report = contents(folder), audit(folder, *flags)
    outcome = run("gc", folder, "--apply", *flags)
    assert outcome.code == 0, outcome.err
    after, new_report = contents(folder), audit(folder, *flags)
    assert after.items() <= before.items()
    for name in before.keys() - after.keys():
        assert "/checkpoint_" in name or name.startswith("tune_resume/pool/")
    assert new_report["experiments"] == report["experiments"]  # which names the best checkpoint
    assert found(new_report) == found(report)


@pytest.mark.parametrize(
    "seeds",
    [
        range(4),
        range(198, 199),  # a number in the journal that is not finite
        pytest.param(range(4, 20), marks=pytest.mark.slow),
        pytest.param(range(20, 500), marks=pytest.mark.soak),
        pytest.param(range(500, 1000), marks=pytest.mark.soak),
    ],
    ids=str,
)
def test_no_damage_crashes_a_command_or_makes_it_lose_data(interrupted, tmp_path, seeds):
    sources = [interrupted, sample("assertion", tmp_path / "old")]
    for seed in seeds:
        print("seed", seed)  # pytest shows this if the test fails
        chance = random.Random(seed)
        folder = shutil.copytree(sources[seed % 2], tmp_path / "spoilt")
        spoil_some_files(folder, chance)
        flags = chance.choice([(), ("--metric", "loss", "--mode", "min")])
        check_commands_only_read(folder, flags, tmp_path / "page.html")
        check_repair_loses_nothing(folder)
        check_gc_frees_only_what_nothing_needs(folder, flags)
        shutil.rmtree(folder)


@pytest.mark.parametrize(
    ("file", "field", "value", "expected"),
    [
        (MANIFEST, "training_iteration", math.nan, {("checkpoint-damaged", WINNER)}),
        (MANIFEST, "config", None, {("checkpoint-damaged", WINNER)}),
        (MANIFEST, "created", math.nan, set()),
        (f"Train_{WINNER}/tune_resume_trial.json", "unverified", None, set()),
        ("tune_resume/driver_files/index.json", "files", [], set()),
        ("tune_resume/journal/000000000.jsonl", "reason", [[]], {("journal-damaged", None)}),
    ],
)
def test_an_odd_value_behind_a_valid_checksum(finished, tmp_path, file, field, value, expected):
    *earlier, last = (finished / file).read_bytes().splitlines()
    record = {**decode_record(last, file), field: value}
    (finished / file).write_bytes(b"\n".join([*earlier, encode_record(record, 1)]))
    assert found(audit(finished, "--html", tmp_path / "page.html")) == expected
    assert run("inspect", finished / CHECKPOINT).code == (("checkpoint-damaged", WINNER) in expected)
