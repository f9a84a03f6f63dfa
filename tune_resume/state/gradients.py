"""Tell a gradient that training still needs from one that an optimizer step has used up."""

import sys
import weakref
from functools import cache
from typing import Any

# By id of the gradient: a reference that removes the entry, and its version when a step used it.
# The version is None if an earlier step saw one of the same tensors, since the code may never clear them.
_used: dict[int, tuple[Any, int | None]] = {}


def watch() -> None:
    if "torch" in sys.modules:
        _register()


@cache
def _register() -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: Any, *_: Any) -> None:
    if sys.modules["torch"].compiler.is_compiling():
        return
    held = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    lasting = any(id(gradient) in _used for gradient in held)
    for gradient in held:
        _note(gradient, None if lasting else gradient._version)


def _note(gradient: Any, version: int | None) -> None:
    key, used = id(gradient), _used
    used[key] = (weakref.ref(gradient, lambda _: used.pop(key, None)), version)


def is_needed(tensor: Any) -> bool:
    gradient = tensor.grad
    return gradient is not None and _used.get(id(gradient), (None, None))[1] != gradient._version


def is_unused(gradient: Any) -> bool:
    return id(gradient) not in _used


def put(tensor: Any, gradient: Any, unused: bool) -> None:
    tensor.grad = None if gradient is None else gradient.to(tensor.device)
    if gradient is not None and not unused:
        _note(tensor.grad, None)
