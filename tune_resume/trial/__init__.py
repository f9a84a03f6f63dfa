"""Saves and restores one trial, in the worker. It imports no Ray. Start reading at `checkpointer.py`."""
