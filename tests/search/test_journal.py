import os

import pytest
from pyarrow import fs

from tune_resume import UnsupportedVersion
from tune_resume.search.journal import REMOTE_SEGMENT_RECORDS, Journal, read_journal
from tune_resume.search.journal_events import Paused, Requeued, Running, Saved
from tune_resume.storage.path import StoragePath
from tune_resume.storage.records import encode_record


def write(experiment, count):
    journal = Journal(experiment, read_journal(experiment).records)
    for number in range(count):
        journal.append([Paused("a", iteration=number)])


@pytest.fixture
def segment(tmp_path):
    write(StoragePath.at(tmp_path), 4)
    return tmp_path / "tune_resume/journal/000000000.jsonl"


def test_a_cut_at_any_byte_loses_only_the_tail_and_the_journal_goes_on(tmp_path, segment):
    whole = segment.read_bytes()
    for length in range(0, len(whole), 3):
        segment.write_bytes(whole[:length])
        write(StoragePath.at(tmp_path), 1)
        reading, kept = read_journal(StoragePath.at(tmp_path)), whole[: length + 1].count(b"\n")
        assert [record["iteration"] for record in reading.records] == [*range(kept), 0]
        assert not (reading.damage or reading.torn_tail)


def test_statuses_are_written_at_once_and_synced_with_the_next_other_event(tmp_path, segment, monkeypatch):
    experiment, synced = StoragePath.at(tmp_path), []
    journal = Journal(experiment, read_journal(experiment).records)
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(segment.read_bytes().count(b"\n")))
    journal.append([Running("a"), Requeued("a"), Paused("a", 1)])
    assert (len(read_journal(experiment).records), synced) == (7, [])
    journal.append([Saved("a", "checkpoint_000000", 1), Running("a")])
    assert synced == [9]


def test_no_flipped_bit_changes_a_record_unnoticed(tmp_path, segment):
    whole, records = segment.read_bytes(), read_journal(StoragePath.at(tmp_path)).records
    for index in range(len(whole)):
        segment.write_bytes(whole[:index] + bytes([whole[index] ^ 1]) + whole[index + 1 :])
        reading = read_journal(StoragePath.at(tmp_path))
        assert reading.records == records[: len(reading.records)]
        assert reading.records == records or reading.damage or reading.torn_tail


def test_windows_line_ends_change_nothing(tmp_path, segment):
    before = read_journal(StoragePath.at(tmp_path))
    segment.write_bytes(segment.read_bytes().replace(b"\n", b"\r\r\n"))
    assert read_journal(StoragePath.at(tmp_path)) == before


@pytest.mark.parametrize("before", [b"", b"damaged\n" + encode_record({"n": 7, "kind": "resumed"}) + b"\n"])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        (encode_record({"n": 4, "kind": "resumed"}, 99), "format version 99"),
        (encode_record({"n": 4, "kind": "teleported"}), "kind of record 'teleported'"),
        (encode_record({"n": 4, "kind": "resumed", "colour": 1}), "field 'colour'"),
    ],
)
def test_a_record_of_a_newer_release_is_refused_by_name(tmp_path, segment, before, line, message):
    segment.write_bytes(segment.read_bytes() + before + line)
    with pytest.raises(UnsupportedVersion, match=message):
        read_journal(StoragePath.at(tmp_path))


def test_without_append_it_is_written_in_segments_and_a_lost_one_is_damage(tmp_path):
    experiment = StoragePath(fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem()), "exp")
    folder = tmp_path / "exp/tune_resume/journal"
    write(experiment, REMOTE_SEGMENT_RECORDS + 5)
    write(experiment, REMOTE_SEGMENT_RECORDS)
    assert len(read_journal(experiment).records) == 2 * REMOTE_SEGMENT_RECORDS + 5
    sorted(folder.iterdir())[1].unlink()
    assert f"not {REMOTE_SEGMENT_RECORDS}" in read_journal(experiment).damage
