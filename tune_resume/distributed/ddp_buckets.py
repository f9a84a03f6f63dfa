"""Makes DDP add up gradients in the same order in a resumed run as in an unbroken one.

DDP lays out its gradient buckets anew after its first backward pass. Above two ranks, an element's place
in its bucket decides the order of its sum, and so the rounding. A resumed run would do one step with the
first layout. So every run, resumed or not, does that first pass here, before any step.
"""

import gc
import sys
from typing import Any

from tune_resume.distributed.group import Group
from tune_resume.log import logger
from tune_resume.state.save.walk import Walk


def fix_bucket_layout(tracked: Walk, group: Group) -> None:
    """Collective."""
    if group.size <= 2:  # a + b equals b + a
        return
    wrappers = {path: ddp for path, ddp in _wrappers(tracked).items() if _will_rebuild_buckets(ddp)}
    obstacles = {path: _obstacle(ddp) for path, ddp in wrappers.items()}
    is_same_on_all = all(other == obstacles for other in group.all_gather("preparing DDP", obstacles))
    for path, ddp in wrappers.items():
        if obstacle := obstacles[path] if is_same_on_all else "differs between the ranks":
            logger.warning(
                "After a resume, the last bits of %s can differ from an unbroken run's: on more than two "
                "ranks DDP adds up its first step's gradients in another order, and this model %s.",
                path,
                obstacle,
            )
        else:
            _rebuild_buckets(ddp)


def _wrappers(tracked: Walk) -> dict[str, Any]:
    """DDP's wrappers around tracked modules, by the module's path. They need not be tracked themselves."""
    wrapper_class = sys.modules["torch"].nn.parallel.DistributedDataParallel
    found = {}
    for obj in (*gc.get_objects(), *tracked.objects):  # the first leaves out what `gc.freeze` hid
        if issubclass(type(obj), wrapper_class) and hasattr(obj, "reducer"):
            inside = (tracked.numbers.get(id(module)) for module in obj.module.modules())
            number = next((number for number in inside if number is not None), None)
            if number is not None:
                found[tracked.nodes[number]["path"]] = obj
    return dict(sorted(found.items()))


def _will_rebuild_buckets(ddp: Any) -> bool:
    return (ddp.static_graph or not ddp.find_unused_parameters) and not ddp._has_rebuilt_buckets


def _obstacle(ddp: Any) -> str | None:
    """Why a backward pass that training did not ask for could change the run."""
    if ddp.static_graph:
        return "has static_graph=True"
    if ddp._comm_hooks or ddp.mixed_precision or ddp._delay_all_reduce_params or ddp._use_python_reducer:
        return "has a communication hook, or another reducer than the usual one"
    if any(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in ddp.parameters()):
        return "has hooks on its gradients"
    if any(getattr(module, "sparse", False) is True for module in ddp.modules()):
        return "has sparse gradients"
    return None


def _rebuild_buckets(ddp: Any) -> None:
    """The gradients become ready last layer first, so their sums still overlap the backward pass."""
    import torch

    if not ddp.reducer._rebuild_buckets():  # it does if the user's code has made a backward pass already
        weights = [weight for weight in ddp.parameters() if weight.requires_grad]
        gradients = [weight.grad for weight in weights]
        for weight in weights:
            weight.grad = None
        with torch.enable_grad():
            ddp.reducer.prepare_for_backward([])
            torch.autograd.backward([weight.sum().real for weight in weights])
        ddp.reducer._rebuild_buckets()
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
    ddp._has_rebuilt_buckets = True
