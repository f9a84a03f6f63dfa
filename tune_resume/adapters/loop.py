"""Kept for pickles that name this path."""

from tune_resume import Loop

__all__ = ["Loop"]
