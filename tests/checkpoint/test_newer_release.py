"""What a newer release wrote is refused by name, and the folder stays as it is."""

import json

import pytest

from tune_resume import Loop, UnsupportedVersion
from tune_resume.storage.layout import IDENTITY, MANIFEST
from tune_resume.storage.records import FORMAT, decode_record, encode_record

NEWEST = "checkpoint_000002"


def train(folder, steps):
    losses = []
    for step in Loop(folder, losses=losses).steps(steps):
        losses.append(step)
    return losses


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_every_file_is_written_in_the_one_format(tmp_path):
    train(tmp_path, 3)
    for name in (IDENTITY, f"{NEWEST}/{MANIFEST}", f"{NEWEST}/tune_resume/state.json"):
        assert json.loads((tmp_path / name).read_bytes())["format"] == FORMAT == 2


def add_field_to_a_file_entry(body):
    files = {name: {**entry, "colour": 1} for name, entry in body["files"].items()}
    return encode_record({**body, "files": files})


@pytest.mark.parametrize(
    ("name", "rewrite", "message"),
    [
        (f"{NEWEST}/{MANIFEST}", lambda body: encode_record(body, 99), "format version 99"),
        (f"{NEWEST}/{MANIFEST}", lambda body: encode_record({**body, "colour": 1}), "field 'colour'"),
        (f"{NEWEST}/{MANIFEST}", add_field_to_a_file_entry, "field 'colour'"),
        (IDENTITY, lambda body: encode_record(body, 99), "format version 99"),
        (IDENTITY, lambda body: encode_record({**body, "colour": 1}), "field 'colour'"),
    ],
)
def test_it_is_refused_though_an_older_checkpoint_would_load(tmp_path, name, rewrite, message):
    train(tmp_path, 3)
    file = tmp_path / name
    original = file.read_bytes()
    file.write_bytes(rewrite(decode_record(original, file)))
    before = contents(tmp_path)
    with pytest.raises(UnsupportedVersion, match=message):
        train(tmp_path, 5)
    assert contents(tmp_path) == before
    file.write_bytes(original)
    assert train(tmp_path, 5) == [0, 1, 2, 3, 4]
