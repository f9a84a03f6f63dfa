"""The journal: the events of a search, one checksummed record a line, in numbered segment files."""

import posixpath
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from tune_resume.search.journal_events import EVENT_TYPES, JournalEvent, Paused, Record, Requeued, Running
from tune_resume.storage.layout import JOURNAL
from tune_resume.storage.path import StoragePath
from tune_resume.storage.records import (
    ChecksumError,
    decode_record,
    encode_record,
    field_names,
    refuse_unknown,
)

# An object store cannot append, so there the open segment is put again, and kept short.
REMOTE_SEGMENT_RECORDS = 200
# No decision rests on these, and a resume sets every trial's status anew. The next fsync covers them.
_STATUS_KINDS = {Running.kind, Paused.kind, Requeued.kind}
_FIELDS = {kind: field_names(event_type) | {"n", "kind"} for kind, event_type in EVENT_TYPES.items()}


@dataclass
class JournalContents:
    records: list[Record] = field(default_factory=list)  # up to the first bad record
    torn_tail: bool = False  # only the end is bad, as a kill leaves it
    damage: str | None = None  # good records follow a bad or missing one


def read_journal(experiment: StoragePath) -> JournalContents:
    """Only reads. A journal that is absent has no records.

    Raises `UnsupportedVersion` if a newer release wrote any record, even one that follows damage.
    """
    contents, first_bad = JournalContents(), None
    folder = experiment / JOURNAL
    for name in _segments(folder):
        segment = folder / name
        for number, line in enumerate(segment.read().split(b"\n"), 1):
            if not line.strip():
                continue
            where = f"{JOURNAL}/{name}, line {number},"
            try:
                record = decode_record(line, segment)
            except ChecksumError as error:
                first_bad = first_bad or f"{where} {error}"
                continue
            _refuse_unknown_event(record, segment)
            if contents.damage:
                continue
            if first_bad or record.get("n") != len(contents.records):
                contents.damage = (
                    first_bad or f"{where} is record {record.get('n')}, not {len(contents.records)}"
                )
            else:
                contents.records.append(record)
    contents.torn_tail = first_bad is not None and contents.damage is None
    return contents


def _refuse_unknown_event(record: Record, segment: StoragePath) -> None:
    kind = record.get("kind")
    if isinstance(kind, str):  # no release writes any other; the replay reports it
        refuse_unknown("kind of record", [kind], EVENT_TYPES, segment)
        refuse_unknown("field", record, _FIELDS[kind], segment)


def _segments(folder: StoragePath) -> list[str]:
    return [name for name in folder.names() if name.endswith(".jsonl") and name[:-6].isdigit()]


def _lines(records: list[Record]) -> bytes:
    return b"".join(encode_record(record) + b"\n" for record in records)


def archive_name(why: str) -> str:
    """A name for a journal that is moved out of the way."""
    return f"{posixpath.basename(JOURNAL)}-{why}-{time.time_ns()}"


def archive_journal(experiment: StoragePath, name: str) -> None:
    """Rename the journal, so that a new one can begin."""
    folder = experiment / JOURNAL
    folder.move_to(folder.parent / name)


class Journal:
    """Appends after the records that were read. Only the holder of the lease may make one."""

    def __init__(self, experiment: StoragePath, records: list[Record]) -> None:
        self._folder = experiment / JOURNAL
        self._count = len(records)
        starts = [int(name[:-6]) for name in _segments(self._folder)]
        self._start = max((start for start in starts if start <= self._count), default=0)
        self._open_segment = records[self._start :]
        for start in starts:
            if start > self._start:  # holds nothing but the torn tail
                self._segment(start).remove()
        lines = _lines(self._open_segment)
        self._segment(self._start).write(lines)
        self._written_bytes = len(lines)  # of the open segment, where it is appended to

    def _segment(self, start: int) -> StoragePath:
        return self._folder / f"{start:09d}.jsonl"

    def append(self, events: Iterable[JournalEvent]) -> None:
        """The events are durable once this returns. If it raises, it can be called again.

        If they only give statuses, they survive a kill at once, and a power cut from the next other event on.
        """
        now = round(time.time(), 3)
        records = [{"n": n, "at": now, **event.to_record()} for n, event in enumerate(events, self._count)]
        if self._folder.backend.can_append:
            lines = _lines(records)
            sync = any(record["kind"] not in _STATUS_KINDS for record in records)
            self._segment(self._start).append(self._written_bytes, lines, sync)
            self._written_bytes += len(lines)
        else:
            if len(self._open_segment) >= REMOTE_SEGMENT_RECORDS:
                self._start, self._open_segment = self._count, []
            self._segment(self._start).write(_lines(self._open_segment + records))
            self._open_segment += records
        self._count += len(records)
