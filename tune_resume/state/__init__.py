"""Saves live objects as a graph of values and arrays, and restores them from it."""
