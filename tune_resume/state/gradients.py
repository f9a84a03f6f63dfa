"""Tell a gradient that training still needs from one that an optimizer step has already used.

With one optimizer a used gradient is not saved, which keeps a copy of the model's size out of every
checkpoint. To know which ones are used, one hook runs after the step of every torch optimizer in the process.
"""

import sys
import weakref
from functools import cache
from typing import Any, NamedTuple

from tune_resume.state.torch_version import refuse_old_torch


class _Use(NamedTuple):
    reference: Any  # a weak one, which removes the entry
    # The gradient's version counter then. None if it outlived an earlier step: the code may never clear it,
    # so it is always saved.
    version: int | None
    step: object  # the same for the gradients that one optimizer step used


_used: dict[int, _Use] = {}  # by id of the gradient
_BEFORE_RESTORE = object()  # the step that used a restored gradient
# Or a used gradient could not be restored: after `tensor.data = ...`, or as a DTensor's pending sum.
_MUST_MATCH = ("shape", "dtype", "placements")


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
    step = object()
    for gradient in gradients:
        _mark_used(gradient, None if outlived_a_step else gradient._version, step)


def _mark_used(gradient: Any, version: int | None, step: object) -> None:
    key = id(gradient)
    used = _used  # the module's globals may be gone when the callback runs at exit
    used[key] = _Use(weakref.ref(gradient, lambda _: used.pop(key, None)), version, step)


def is_needed(tensor: Any) -> bool:
    """Whether the tensor has a gradient that must be saved."""
    gradient = tensor.grad
    if gradient is None:
        return False
    use = _used.get(id(gradient))
    return use is None or use.version != gradient._version


def is_unused(gradient: Any) -> bool:
    return id(gradient) not in _used


def restore(tensor: Any, gradient: Any, unused: bool) -> None:
    tensor.grad = None if gradient is None else gradient.to(tensor.device)
    if gradient is not None and not unused:
        _mark_used(tensor.grad, None, _BEFORE_RESTORE)


class Leftovers:
    """The used gradients that one walk meets.

    An optimizer clears only its own. Another's stay, and count in `clip_grad_norm_(model.parameters())`.
    """

    def __init__(self) -> None:
        self._left_out: list[tuple[dict[str, Any], Any]] = []  # tensors, with their nodes
        self._steps: set[object] = set()
        self._optimizers: list[Any] = []

    def add_tensor(self, tensor: Any, node: dict[str, Any]) -> None:
        gradient = tensor.grad
        if use := _used.get(id(gradient)):
            self._steps.add(use.step)
            fits = all(getattr(gradient, name, None) == getattr(tensor, name, None) for name in _MUST_MATCH)
            if fits and not is_needed(tensor):
                self._left_out.append((node, tensor))

    def add_optimizer(self, optimizer: Any) -> None:
        if "param_groups" in vars(optimizer):  # one that only wraps another has none
            self._optimizers.append(optimizer)

    def needed(self) -> list[tuple[dict[str, Any], Any]]:
        """The gradients to save after all, by their tensors' nodes: none if each optimizer clears all."""
        tensors = {id(tensor) for _, tensor in self._left_out}
        cleared = (
            {id(p) for group in each.param_groups for p in group["params"]} for each in self._optimizers
        )
        if not tensors or (len(self._steps) == 1 and all(tensors <= own for own in cleared)):
            return []
        return [(node, tensor.grad) for node, tensor in self._left_out]
