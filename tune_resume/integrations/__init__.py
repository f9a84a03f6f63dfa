"""Callbacks for frameworks that run the training loop themselves. Each module imports its own framework."""
