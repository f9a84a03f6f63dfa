"""Ray's trials, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

Result = dict[str, Any]  # flattened, as Ray gives it to a scheduler


class Status(Enum):
    PENDING = "PENDING"
    RUNNING = "RUNNING"
    PAUSED = "PAUSED"
    TERMINATED = "TERMINATED"
    ERROR = "ERROR"


class Decision(Enum):
    """A scheduler's answer to a result."""

    CONTINUE = "CONTINUE"
    PAUSE = "PAUSE"
    STOP = "STOP"
    NOOP = "NOOP"


@dataclass
class TrialInfo:
    trial_id: str
    tag: str  # Ray's experiment_tag
    folder: str
    status: Status
    last_result: Result  # as of the last change of status; empty if there was none
    checkpoint_frequency: int = 0
    checkpoint_at_end: bool = False
    retries_forever: bool = False  # max_failures=-1

    @property
    def is_finished(self) -> bool:
        return self.status in (Status.TERMINATED, Status.ERROR)

    def ray_saves_after(self, result: Mapping[str, Any], stopping: bool) -> bool:
        """Whether Ray saves after this result without being asked."""
        if result.get("should_checkpoint") or (stopping and self.checkpoint_at_end):
            return True
        frequency = self.checkpoint_frequency
        return bool(frequency) and result["training_iteration"] % frequency == 0
