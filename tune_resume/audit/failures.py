"""A trial's `error.txt`: how often it failed, when, and with what."""

import os
import re
from dataclasses import dataclass

from tune_resume.audit.files import open_bytes
from tune_resume.storage.path import StoragePath

ERROR_FILE = "error.txt"
TAIL = 1 << 20
_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_HEADING = re.compile(r"^Failure # \d+ \(occurred at ([\d_-]+)\).*$", re.MULTILINE)
_EXCEPTION = re.compile(
    r"^[\w.]{0,200}(?:Error|Exception|Exit|Interrupt)\b.*|^[\w.]{1,200}: .*", re.MULTILINE
)


@dataclass(frozen=True)
class Failure:
    date: str  # as Ray writes it, which sorts; empty before Ray 0.8
    text: str

    @property
    def summary(self) -> str:
        """The exception that came last, or else the first line."""
        lines = _EXCEPTION.findall(self.text) or self.text.strip().splitlines()[:1] or ["no message"]
        line = lines[-1].strip()
        if "assert delta >= 0" in self.text:
            return "AssertionError at `assert delta >= 0` in Ray's HyperBand"
        return line if len(line) <= 300 else f"{line[:300]}..."

    @property
    def went_back(self) -> tuple[int, int] | None:
        """From which iteration to which, if Ray 0.8's HyperBand caught it. No log holds that result."""
        after = self.text.partition("assert delta >= 0")[2]
        found = re.findall(r"'training_iteration': (\d{1,15})", after)
        return (int(found[1]), int(found[0])) if len(found) >= 2 else None

    @property
    def lacks_metadata(self) -> bool:
        lines = self.text.splitlines()
        return any("tune_metadata" in line and re.search("No such file|FileNotFound", line) for line in lines)

    @property
    def lacks_checkpoint(self) -> bool:
        return "Could not recover from checkpoint" in self.text

    @property
    def while_restoring(self) -> bool:
        return bool(re.search(r", in (_restore|load_checkpoint|restore_from_object)\s*$", self.text, re.M))


def read_failures(file: StoragePath, size: int) -> list[Failure]:
    """Oldest first, and never empty. Of a huge file only the end is read."""
    with open_bytes(file) as stream:
        stream.seek(max(0, size - TAIL), os.SEEK_SET)
        text = _COLOURS.sub("", stream.read(TAIL).decode("utf-8-sig", "replace"))
    _, *parts = _HEADING.split("\n".join(filter(None, text.splitlines())))
    return [Failure(*pair) for pair in zip(parts[::2], parts[1::2], strict=True)] or [Failure("", text)]
