"""Training on several `torch.distributed` ranks: every rank writes, and rank 0 commits."""
