"""GPUs and other devices of torch: waiting for them, and opening on one what was saved on another."""

import inspect
import io
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from tune_resume.state.torch_version import refuse_old_torch

DeviceChoice = Callable[[str], str]  # from the device that something was saved on, to the one it should get

# torch's pickles call these with the saved device as an argument.
_REBUILDERS_WITH_DEVICE = (
    "_rebuild_wrapper_subclass",
    "_rebuild_device_tensor_from_cpu_tensor",
    "_rebuild_device_tensor_from_numpy",
)


def wait_for_devices() -> None:
    """Wait for the work on every stream. A copy to or from a device waits only for its own thread's stream.

    Apple's MPS has one stream, so it needs no wait.
    """
    torch = sys.modules.get("torch")
    if torch is None:
        return
    refuse_old_torch(torch.__version__)  # every save and every restore begins here
    if torch.cuda.is_initialized():
        for index in _cuda_devices_in_use(torch.cuda):
            torch.cuda.synchronize(index)
    if torch.xpu.is_initialized():
        for index in range(torch.xpu.device_count()):
            torch.xpu.synchronize(index)


def _cuda_devices_in_use(cuda: Any) -> list[int]:
    """Waiting for any other would make a CUDA context there, which takes hundreds of megabytes."""
    if cuda.device_count() <= 1:
        return [0]
    keeps_statistics = cuda.get_allocator_backend() != "pluggable"
    return [i for i in range(cuda.device_count()) if not keeps_statistics or cuda.memory_reserved(i)]


def available_device(name: str) -> Any:
    """The named device, or else the first of its type, or else the CPU."""
    import torch

    device = torch.device(name)
    backend = getattr(torch, device.type, None)
    if device.type == "cpu" or backend is None or not _is_available(backend):
        return torch.device("cpu")
    return (
        device if not device.index or device.index < backend.device_count() else torch.device(device.type, 0)
    )


def _is_available(backend: Any) -> bool:
    torch = sys.modules["torch"]
    # `torch.mps.is_available` is newer than the oldest torch that is supported.
    return (torch.backends.mps if backend is torch.mps else backend).is_available()


def on_chosen_device(module: str, name: str, found: Any, choose: DeviceChoice) -> Any:
    """For `Unpickler.find_class`: what it `found`, changed to put tensors on the chosen device.

    This is `map_location` for plain pickles, where torch offers none.
    """
    if (module, name) == ("torch.storage", "_load_from_bytes"):
        return partial(_load_storage, choose)
    if module == "torch._utils" and name in _REBUILDERS_WITH_DEVICE:
        return partial(_rebuild, found, choose)
    return found


def _load_storage(choose: DeviceChoice, data: bytes) -> Any:
    import torch

    def move(storage: Any, saved_device: str) -> Any:
        return torch.serialization.default_restore_location(storage, _target(saved_device, choose))

    return torch.load(io.BytesIO(data), map_location=move, weights_only=False)


def _rebuild(rebuilder: Callable[..., Any], choose: DeviceChoice, *arguments: Any) -> Any:
    named = inspect.signature(rebuilder).bind(*arguments).arguments
    named["device"] = _target(str(named["device"]), choose)
    return rebuilder(**named)


def _target(saved_device: str, choose: DeviceChoice) -> str:
    return saved_device if saved_device == "meta" else str(available_device(choose(saved_device)))
