"""One adapter for each array library. `base.py` has the interface."""
