import json

import numpy as np
import pytest

from tune_resume import UnsupportedVersion
from tune_resume.storage.json_data import to_json
from tune_resume.storage.records import ChecksumError, decode_record, encode_record

BODY = {"trial": "a", "score": 0.25}


def test_a_record_survives_being_reformatted():
    reformatted = json.dumps(json.loads(encode_record(BODY)), indent=2).replace("\n", "\r\n")
    assert decode_record(reformatted.encode(), "file") == BODY


def test_every_cut_and_every_flipped_byte_is_damage():
    data = encode_record(BODY)
    for index in range(len(data)):
        flipped = data[:index] + bytes([data[index] ^ 2]) + data[index + 1 :]
        for damaged in (data[:index], flipped):
            with pytest.raises(ChecksumError):
                decode_record(damaged, "file")


def test_a_newer_format_is_not_damage():
    with pytest.raises(UnsupportedVersion, match="file has format version 99"):
        decode_record(encode_record(BODY, 99), "file")


def test_any_value_becomes_json_data_with_no_address_in_it():
    value = {1: (np.float32(0.5), np.arange(2)), "set": {2, 1}, "function": to_json, "object": object()}
    assert to_json(value) == {
        "1": [0.5, [0, 1]],
        "set": [1, 2],
        "function": "<to_json>",
        "object": "<object>",
    }
