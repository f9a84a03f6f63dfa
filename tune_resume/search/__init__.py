"""The driver's core: a state machine from Tune's events to commands. No Ray. Start at `coordinator.py`."""
