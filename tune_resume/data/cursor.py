"""Where an endless iterator is in its loader. This is all that a checkpoint needs of it."""

from dataclasses import dataclass, field
from typing import Any

from tune_resume.data.seeding import derive_seed


@dataclass
class Cursor:
    """The names of the fields are stored in checkpoints."""

    seed: int
    epoch: int = 0
    position: int = 0  # how many batches of this epoch have been handed out
    notes: dict[str, Any] = field(default_factory=dict)  # what else the reader needs to continue

    def seed_for(self, *keys: int | str) -> int:
        return derive_seed(self.seed, self.epoch, *keys)
