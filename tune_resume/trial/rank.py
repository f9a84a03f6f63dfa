"""Whether this process is one of several `torch.distributed` ranks."""

import sys


def current_rank() -> tuple[int, int] | None:
    """This process's rank and the number of ranks. None without a process group. Imports nothing."""
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_available() or not dist.is_initialized():
        return None
    return dist.get_rank(), dist.get_world_size()
