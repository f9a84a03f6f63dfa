"""How each type of object is saved and restored. `base.py` has the interface."""
