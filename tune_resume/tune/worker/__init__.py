"""Runs in a trial's process."""
