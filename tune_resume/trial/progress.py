"""How far a trial has trained. A module of its own, so that the driver can import it cheaply."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Progress:
    iteration: int = 0  # how many steps are done
    counters: dict[str, Any] = field(default_factory=dict)  # Ray's totals, such as `time_total_s`
    result: dict[str, Any] | None = None  # what the last step reported
