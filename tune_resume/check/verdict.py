"""What the resume check found."""

from dataclasses import dataclass
from typing import Literal

# The journal stores these.
CheckOutcome = Literal["verified", "noisy", "differs", "unverified"]

ENVIRONMENT_VARIABLE = "TUNE_RESUME_CHECK"  # "1" in the check's processes
# Relative differences. A few float32 roundings never count, and others only if they are far above the noise.
FLOAT32_PRECISION = 1e-7
ROUNDING = 1e-6
FAR = 1000


@dataclass(frozen=True)
class Verdict:
    outcome: CheckOutcome
    message: str
    noise: float = 0.0  # the relative difference between two runs of one step


class CannotVerify(Exception):
    """A run gave nothing to compare. The text says why."""


def not_verified(reason: str) -> Verdict:
    return Verdict("unverified", f"Resume not verified: {reason.rstrip('.')}.")
