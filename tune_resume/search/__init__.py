"""Brackets, the guard and the journal: plain data, no Ray."""
