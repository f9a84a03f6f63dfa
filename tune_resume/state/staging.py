"""Copy a capture's arrays aside, so that training can go on while they are written."""

import sys
from collections import defaultdict
from typing import Any

import numpy as np

from tune_resume.state.arrays import Array


class Staging:
    """Its buffers are reused, since allocating them, and above all pinning them, costs more than the copy.

    So one capture must be written before the next is detached.
    """

    def __init__(self) -> None:
        self._buffers: dict[Any, list[Array]] = {}

    def detach(self, arrays: dict[int, list[Array]]) -> None:
        spare, self._buffers = self._buffers, defaultdict(list)
        devices = set()
        for held in arrays.values():
            for index, array in enumerate(held):
                in_numpy = isinstance(array, np.ndarray)
                on_gpu = not in_numpy and array.is_cuda
                key = (in_numpy, on_gpu, array.dtype, tuple(array.shape))
                copy = spare[key].pop() if spare.get(key) else _allocate(array, on_gpu)
                if in_numpy:
                    np.copyto(copy, array)
                else:
                    copy.copy_(array.detach(), non_blocking=on_gpu)
                if on_gpu:
                    devices.add(array.device)
                self._buffers[key].append(copy)
                held[index] = copy
        for device in devices:
            sys.modules["torch"].cuda.synchronize(device)


def _allocate(array: Array, pinned: bool) -> Array:
    if isinstance(array, np.ndarray):
        return np.empty(array.shape, array.dtype)
    return sys.modules["torch"].empty(array.shape, dtype=array.dtype, device="cpu", pin_memory=pinned)
