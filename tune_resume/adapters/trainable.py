"""Kept for pickles that name this path."""

from tune_resume import ResumableTrainable

__all__ = ["ResumableTrainable"]
