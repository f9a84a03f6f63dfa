"""Runs in the process that called `tune.run`."""
