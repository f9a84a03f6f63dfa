"""The resume check's core, which needs no Ray: what a run gave, and what its differences mean."""
