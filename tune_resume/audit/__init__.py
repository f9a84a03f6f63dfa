"""Folder -> facts -> findings -> a report or a plan. No Ray, no torch, no unpickling."""
