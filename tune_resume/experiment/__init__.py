"""The driver's own files in an experiment's folder."""
