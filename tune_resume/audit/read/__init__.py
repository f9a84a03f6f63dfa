"""Stage 1: read a folder into `Experiment` and `Trial` objects. Start at `experiment.py`."""
