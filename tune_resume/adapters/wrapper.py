"""Kept for pickles that name this path."""

from tune_resume import SafeScheduler

__all__ = ["SafeScheduler"]
