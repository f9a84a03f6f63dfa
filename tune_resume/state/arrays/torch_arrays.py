"""The adapter for torch tensors."""

import math
import threading
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import numpy as np

from tune_resume.state.arrays.base import HOST_MEMORY, Array, MemoryLayout, StackableArrayLibrary
from tune_resume.state.arrays.torch_devices import available_device
from tune_resume.state.values import torch_dtype

_ROWS_AT_ONCE = 1024  # of a long container on a device, which may have no room for a whole copy
_DEVICE_READ = threading.Lock()  # files are written by several threads, and MPS is not safe under them


def own_memory(tensor: Array) -> np.ndarray | None:
    """The tensor's memory as flat bytes. None unless it is contiguous and on the CPU."""
    if not (tensor.is_contiguous() and is_in_host_memory(tensor)):
        return None
    if not tensor.nbytes:
        return np.empty(0, np.uint8)
    return _over_memory(tensor, shape=(tensor.nbytes,), typestr="|u1")


def own_elements(tensor: Array) -> np.ndarray:
    """The memory of a CPU tensor that is not contiguous, with its shape and strides."""
    strides = tuple(stride * tensor.itemsize for stride in tensor.stride())
    return _over_memory(tensor, shape=tuple(tensor.shape), strides=strides, typestr=f"|V{tensor.itemsize}")


def is_in_host_memory(tensor: Array) -> bool:
    """A conjugated or negated view is not: its values differ from the ones in its memory."""
    return tensor.is_cpu and not tensor.is_conj() and not tensor.is_neg()


def _over_memory(tensor: Array, **layout: Any) -> np.ndarray:
    # Not `Tensor.numpy()`, after which the tensor can never be resized.
    interface = {"data": (tensor.data_ptr(), False), "version": 3, **layout}
    return np.asarray(SimpleNamespace(__array_interface__=interface, kept_alive=tensor.untyped_storage()))


def unusual_strides(tensor: Array) -> list[int] | None:
    """In bytes. None if the tensor is laid out as a new one of its shape would be."""
    strides, shape = tensor.stride(), tensor.shape
    if tensor.is_contiguous():
        # A 1x1 convolution's weight is contiguous in `channels_last` too, and yet picks other kernels.
        if len(shape) < 4 or not tensor.numel():
            return None
        if all(stride == math.prod(shape[axis + 1 :]) for axis, stride in enumerate(strides)):
            return None
    return [stride * tensor.itemsize for stride in strides]


class Place:
    """Where a tensor's elements are now. It does not keep that memory alive."""

    def __init__(self, tensor: Array) -> None:
        from torch.multiprocessing.reductions import StorageWeakRef

        self._storage = StorageWeakRef(tensor.untyped_storage())  # so that no later storage gets its id
        self._offset, self._strides = tensor.storage_offset(), unusual_strides(tensor)
        self._address = tensor.data_ptr() if tensor.is_cpu else None

    def holds(self, tensor: Array) -> bool:
        if unusual_strides(tensor) != self._strides:
            return False
        storage = tensor.untyped_storage()
        if storage._cdata == self._storage.cdata:
            return bool(tensor.storage_offset() == self._offset)
        # Each `torch.from_numpy` makes another storage, which cannot be resized, over the same memory.
        return tensor.is_cpu and not storage.resizable() and tensor.data_ptr() == self._address


class TorchArrays(StackableArrayLibrary):
    column_form = "tensors"

    def dtype_name(self, array: Array) -> str:
        return str(array.dtype).removeprefix("torch.")

    def to_bytes(self, array: Array) -> np.ndarray:
        memory = own_memory(array)
        if memory is not None:
            return memory
        with nullcontext() if array.is_cpu else _DEVICE_READ:
            copy = array.detach().resolve_conj().resolve_neg().contiguous().cpu()
        return self.to_bytes(copy)

    def snapshot(self, array: Array, buffer: Array | None) -> Array:
        import torch

        if buffer is None:
            buffer = torch.empty(array.shape, dtype=array.dtype, device="cpu", pin_memory=array.is_cuda)
        buffer.copy_(array.detach(), non_blocking=array.is_cuda)
        return buffer

    def buffer_key(self, array: Array) -> Hashable:
        return array.is_cuda, array.dtype, tuple(array.shape)

    def wait_for_snapshots(self, originals: list[Array]) -> None:
        import torch

        for device in {tensor.device for tensor in originals if tensor.is_cuda}:
            torch.cuda.synchronize(device)

    def memory_layout(self, array: Array) -> MemoryLayout | None:
        if array.is_conj() or array.is_neg():  # its values are not the ones in its memory
            return None
        strides = [stride * array.itemsize for stride in array.stride()]
        if array.is_cpu:  # two storages can overlap there, as those from `torch.from_numpy` do
            return MemoryLayout(HOST_MEMORY, array.data_ptr(), strides, array.is_contiguous())
        # On a device, `data_ptr` need not be an address: on Apple's MPS it is a buffer's handle.
        offset = array.storage_offset() * array.itemsize
        return MemoryLayout(self.storage_id(array), offset, strides, array.is_contiguous())

    def storage_id(self, array: Array) -> int:
        return array.untyped_storage()._cdata  # by which `torch.save` also tells storages apart

    def stack(self, arrays: list[Array]) -> tuple[Array, str, dict[str, Any]]:
        import torch

        first = arrays[0]
        if first.is_cpu:
            stacked = torch.stack(arrays)
        else:
            stacked = torch.empty((len(arrays), *first.shape), dtype=first.dtype, device="cpu")
            for start in range(0, len(arrays), _ROWS_AT_ONCE):
                rows = slice(start, start + _ROWS_AT_ONCE)
                stacked[rows].copy_(torch.stack(arrays[rows]))
        return stacked, self.dtype_name(stacked), {"device": str(first.device)}

    def unstack(self, column: dict[str, Any], read_into: Callable[[np.ndarray], object]) -> list[Array]:
        import torch

        stacked = torch.empty(column["shape"], dtype=torch_dtype(column["dtype"]), device="cpu")
        read_into(self.to_bytes(stacked))
        device = available_device(column["device"])
        return [row.clone() for rows in stacked.split(_ROWS_AT_ONCE) for row in rows.to(device).unbind()]

    def copy_into(self, live: Array, saved: Array) -> bool:
        if (live.shape, live.dtype) != (saved.shape, saved.dtype):
            return False
        # If they are equal, its memory may be read-only: a mapped file or Ray's object store.
        if self.to_bytes(live).tobytes() != self.to_bytes(saved).tobytes():
            live.data.copy_(saved)
        return True


TORCH = TorchArrays()
