"""Run every program here: six steps straight, or the last three after a restore. Many share a process."""

import importlib
import pickle
import sys
import traceback
from pathlib import Path

from tune_resume import ResumableTrainable

MODULES = ("with_python", "with_torch", "with_keras")


def programs_in(module):
    """Every trainable that the module defines, except the one that the others derive from."""
    return [
        cls
        for name, cls in vars(importlib.import_module(module)).items()
        if isinstance(cls, type) and issubclass(cls, ResumableTrainable)
        if cls.__module__ == module and name != "Base"
    ]


def run(cls, folder, resuming):
    trainable = cls({})
    if resuming:
        trainable.restore(str(folder / "straight-3"))
    else:
        for _ in range(3):
            trainable.train()
        trainable.save(str(folder / "straight-3"))
    values = [repr(trainable.train()["value"]) for _ in range(3)]
    trainable.save(str(folder / ("resumed-6" if resuming else "straight-6")))
    return values


if __name__ == "__main__":
    top, mode, *chosen = sys.argv[1:]
    programs = [
        cls for module in MODULES for cls in programs_in(module) if cls.__name__ in chosen or not chosen
    ]
    outcomes = {}
    # In another order, so that nothing can rest on what the process did before.
    for cls in reversed(programs) if mode == "resumed" else programs:
        try:
            outcomes[cls.__name__] = run(cls, Path(top, cls.__name__), mode == "resumed")
        except Exception:
            outcomes[cls.__name__] = traceback.format_exc()
    Path(top, mode).write_bytes(pickle.dumps(outcomes))
