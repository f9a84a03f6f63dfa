"""Synchronous successive halving."""
