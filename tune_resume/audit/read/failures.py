"""Read a trial's `error.txt`: how often it failed, when, and with what."""

import re
from dataclasses import dataclass

from tune_resume.audit.read.files import open_bytes
from tune_resume.storage.path import StoragePath

MAX_BYTES = 1 << 20  # read from the end of the file
MAX_SUMMARY = 300
_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_HEADING = re.compile(r"^Failure # \d+ \(occurred at ([\d_-]+)\).*$", re.MULTILINE)
_EXCEPTION = re.compile(
    r"^[\w.]{0,200}(?:Error|Exception|Exit|Interrupt)\b.*|^[\w.]{1,200}: .*", re.MULTILINE
)
_RESTORE_FRAME = re.compile(r", in (_restore|load_checkpoint|restore_from_object)\s*$", re.MULTILINE)
# Ray 0.8's HyperBand fails on this line when a trial's iteration goes down.
_HYPERBAND_ASSERTION = "assert delta >= 0"


@dataclass(frozen=True)
class Failure:
    date: str  # in Ray's format, which sorts by time; empty before Ray 0.8
    text: str

    @property
    def summary(self) -> str:
        """The last exception in the traceback, or else its first line."""
        if _HYPERBAND_ASSERTION in self.text:
            return f"AssertionError at `{_HYPERBAND_ASSERTION}` in Ray's HyperBand"
        if exceptions := _EXCEPTION.findall(self.text):
            line = exceptions[-1].strip()
        elif lines := self.text.strip().splitlines():
            line = lines[0].strip()
        else:
            return "no message"
        return line if len(line) <= MAX_SUMMARY else f"{line[:MAX_SUMMARY]}..."

    @property
    def went_back(self) -> tuple[int, int] | None:
        """The iterations before and after a restart that HyperBand's assertion caught. No log has it."""
        _, _, assertion_message = self.text.partition(_HYPERBAND_ASSERTION)
        iterations = re.findall(r"'training_iteration': (\d{1,15})", assertion_message)
        if len(iterations) < 2:
            return None
        after, before = iterations[:2]  # Ray prints the new result first
        return int(before), int(after)

    @property
    def lacks_metadata(self) -> bool:
        lines = self.text.splitlines()
        return any("tune_metadata" in line and re.search("No such file|FileNotFound", line) for line in lines)

    @property
    def lacks_checkpoint(self) -> bool:
        return "Could not recover from checkpoint" in self.text

    @property
    def happened_while_restoring(self) -> bool:
        return bool(_RESTORE_FRAME.search(self.text))


def read_failures(file: StoragePath, size: int) -> list[Failure]:
    """Returns at least one failure, oldest first."""
    with open_bytes(file) as stream:
        stream.seek(max(0, size - MAX_BYTES))
        text = _COLOURS.sub("", stream.read(MAX_BYTES).decode("utf-8-sig", "replace"))
    without_empty_lines = "\n".join(line for line in text.splitlines() if line)
    parts = _HEADING.split(without_empty_lines)  # [text before, date, traceback, date, traceback, ...]
    dates, tracebacks = parts[1::2], parts[2::2]
    if not dates:
        return [Failure(date="", text=text)]
    return [Failure(date, traceback) for date, traceback in zip(dates, tracebacks, strict=True)]
