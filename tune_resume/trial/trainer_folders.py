"""Recognizes a trainer's checkpoint in `Loop.report(folder=...)`, which by itself does not resume exactly."""

import sys
from pathlib import Path

LIGHTNING = (
    "This Loop saves a Lightning checkpoint. A resume from it gives other numbers if the data is split at "
    "random in setup() (rows that were trained on are then validated on), and with ReduceLROnPlateau, "
    "EarlyStopping, ModelCheckpoint's best model, persistent workers or val_check_interval. "
    "Use tune_resume.integrations.lightning.ResumeCallback instead."
)
TRANSFORMERS = (
    "This Loop saves a checkpoint of the transformers Trainer. A resume from it can give other numbers with "
    "a random collator, loader workers, EarlyStoppingCallback or load_best_model_at_end. "
    "Use tune_resume.integrations.transformers.ResumeCallback instead."
)


def warning_for(folder: Path) -> str | None:
    if {"lightning.pytorch", "pytorch_lightning"} & sys.modules.keys() and any(folder.rglob("*.ckpt")):
        return LIGHTNING
    if "transformers" in sys.modules and any(folder.rglob("trainer_state.json")):
        return TRANSFORMERS
    return None
