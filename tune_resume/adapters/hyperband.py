"""Kept for pickles that name this path."""

from tune_resume import SafeBOHB, SafeHyperBand

__all__ = ["SafeBOHB", "SafeHyperBand"]
