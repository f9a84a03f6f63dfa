"""The journal: the facts of a search, one sealed record a line, in numbered segment files."""

import os
import time
from dataclasses import dataclass, field
from typing import Any

from tune_resume.storage.layout import JOURNAL
from tune_resume.storage.path import StoragePath
from tune_resume.storage.records import ChecksumError, decode_record, encode_record

FORMAT = 1
# An object store cannot append, so there the open segment is put again, and kept short.
REMOTE_SEGMENT_RECORDS = 200

# A fact has a "kind", a position "n" and a time "at". docs/formats.md lists the other fields.
Fact = dict[str, Any]


@dataclass
class JournalContents:
    facts: list[Fact] = field(default_factory=list)  # up to the first bad record
    torn_tail: bool = False  # only the end is bad, as a kill leaves it
    damage: str | None = None  # good records follow a bad or missing one


def read_journal(experiment: StoragePath) -> JournalContents:
    """Only reads. A journal that is absent has no facts."""
    reading, first_bad = JournalContents(), None
    folder = experiment / JOURNAL
    for name in _segments(folder):
        for number, line in enumerate((folder / name).read().split(b"\n"), 1):
            if not line.strip():
                continue
            where = f"{JOURNAL}/{name}, line {number},"
            try:
                fact = decode_record(line, FORMAT, folder / name)
            except ChecksumError as error:
                first_bad = first_bad or f"{where} {error}"
                continue
            if first_bad or fact.get("n") != len(reading.facts):
                reading.damage = first_bad or f"{where} is record {fact.get('n')}, not {len(reading.facts)}"
                return reading
            reading.facts.append(fact)
    reading.torn_tail = first_bad is not None
    return reading


def _segments(folder: StoragePath) -> list[str]:
    return [name for name in folder.names() if name.endswith(".jsonl") and name[:-6].isdigit()]


def _lines(facts: list[Fact]) -> bytes:
    return b"".join(encode_record(fact, FORMAT) + b"\n" for fact in facts)


def retire_journal(experiment: StoragePath, why: str) -> StoragePath:
    """Move the journal out of the way, keeping it."""
    target = experiment / f"{JOURNAL}-{why}-{time.time_ns()}"
    (experiment / JOURNAL).move_to(target)
    return target


class Journal:
    """Appends after the facts that were read. Only the holder of the lease may make one."""

    def __init__(self, experiment: StoragePath, facts: list[Fact]) -> None:
        self._folder = experiment / JOURNAL
        self._count = len(facts)
        self._unwritten: list[Fact] = []
        starts = [int(name[:-6]) for name in _segments(self._folder)]
        self._start = max((start for start in starts if start <= self._count), default=0)
        self._open_segment = facts[self._start :]
        for start in starts:
            if start > self._start:  # holds nothing but the torn tail
                self._segment(start).remove()
        self._segment(self._start).write(_lines(self._open_segment))

    def _segment(self, start: int) -> StoragePath:
        return self._folder / f"{start:09d}.jsonl"

    @property
    def has_unwritten(self) -> bool:
        return bool(self._unwritten)

    def add(self, fact: Fact) -> None:
        self._unwritten.append({"n": self._count, "at": round(time.time(), 3), **fact})
        self._count += 1

    def flush(self) -> None:
        """Make every added fact durable."""
        if not self._unwritten:
            return
        if self._folder.is_local:
            with open(self._segment(self._start).path, "ab") as file:
                file.write(_lines(self._unwritten))
                file.flush()
                os.fsync(file.fileno())
        else:
            if len(self._open_segment) >= REMOTE_SEGMENT_RECORDS:
                self._start, self._open_segment = self._unwritten[0]["n"], []
            self._segment(self._start).write(_lines(self._open_segment + self._unwritten))
            self._open_segment += self._unwritten
        self._unwritten = []
