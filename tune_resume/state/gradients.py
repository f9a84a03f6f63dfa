"""Tell a gradient that training still needs from one that an optimizer step has already used.

A used gradient is not saved, which keeps a copy of the model's size out of every checkpoint. To know
which ones are used, one hook runs after the step of every torch optimizer in the process.
"""

import sys
import weakref
from functools import cache
from typing import Any

from tune_resume.state.torch_version import refuse_old_torch

# By id of the gradient: a weak reference that removes the entry, and the gradient's version counter when a
# step used it. The version is None if the gradient outlived an earlier step: the code may never clear it,
# so it is always saved.
_used: dict[int, tuple[Any, int | None]] = {}


def install_optimizer_hook() -> None:
    """Does nothing unless torch is imported."""
    if torch := sys.modules.get("torch"):
        refuse_old_torch(torch.__version__)
        _install_once()


@cache
def _install_once() -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: Any, *_: Any) -> None:
    if sys.modules["torch"].compiler.is_compiling():
        return
    gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    outlived_a_step = any(id(gradient) in _used for gradient in gradients)
    for gradient in gradients:
        _mark_used(gradient, None if outlived_a_step else gradient._version)


def _mark_used(gradient: Any, version: int | None) -> None:
    key = id(gradient)
    used = _used  # the module's globals may be gone when the callback runs at exit
    used[key] = (weakref.ref(gradient, lambda _: used.pop(key, None)), version)


def is_needed(tensor: Any) -> bool:
    """Whether the tensor has a gradient that must be saved."""
    gradient = tensor.grad
    if gradient is None:
        return False
    _, version_when_used = _used.get(id(gradient), (None, None))
    return version_when_used != gradient._version


def is_unused(gradient: Any) -> bool:
    return id(gradient) not in _used


def restore(tensor: Any, gradient: Any, unused: bool) -> None:
    tensor.grad = None if gradient is None else gradient.to(tensor.device)
    if gradient is not None and not unused:
        _mark_used(tensor.grad, None)
