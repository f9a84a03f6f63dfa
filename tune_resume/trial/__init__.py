"""Saves and restores one trial, in the worker. No Ray."""
