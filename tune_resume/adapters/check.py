"""Kept for pickles that name this path."""

from tune_resume import check_resume

__all__ = ["check_resume"]
