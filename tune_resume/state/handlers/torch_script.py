"""What a TorchScript module holds besides its weights, and whether its compiled code changes as it runs."""

import sys
from contextlib import suppress
from typing import Any

from tune_resume.state import values
from tune_resume.state.arrays.safetensors import fingerprint
from tune_resume.state.arrays.torch_arrays import TORCH
from tune_resume.state.handlers.base import Parts, SaveContext, to_parts

# In a graph, these show that the executor has replaced operations by its own, or is about to.
_OPTIMIZED_NODES = ("prim::DifferentiableGraph", "prim::TensorExprGroup", "prim::profile")


def is_scripted(module: Any) -> bool:
    return isinstance(module, sys.modules["torch"].jit.ScriptModule)


def changed_attributes(module: Any, context: SaveContext) -> Parts:
    """The plain attributes that differ from setup's.

    The others are no parts: each read of a list gives a new copy, which would pass for training's work.
    """
    if not hasattr(module, "_concrete_type"):  # `jit.freeze` has made its attributes constants
        return {}
    names = [*module._concrete_type.get_attributes(), *(name for name in vars(module) if name[0] != "_")]
    members = {"training", *module._parameters.keys(), *module._buffers.keys()}
    attributes, summaries = {}, {}
    for name in names:
        if name not in members:
            with suppress(TypeError, RuntimeError):  # not plain data, or of a type that Python lacks
                attributes[name] = getattr(module, name)
                summaries[name] = _summary(attributes[name])
    if context.at_setup:
        context.memo[id(module)] = summaries
    at_setup = context.memo.get(id(module), {})
    return to_parts({name: attributes[name] for name in summaries if summaries[name] != at_setup.get(name)})


def _summary(value: Any) -> Any:
    """Equal for equal data. Raises `TypeError` for anything else."""
    import torch

    if isinstance(value, torch.nn.Parameter):  # an RNN lists its weights, which are saved anyway
        return id(value)
    if torch.is_tensor(value) and value.layout == torch.strided and not value.is_quantized:
        return value.dtype, value.shape, fingerprint(value, TORCH).hash
    if isinstance(value, (list, tuple, dict)):
        return [_summary(item) for item in (value.items() if isinstance(value, dict) else value)]
    if values.encode(value) is values.NOT_PLAIN:
        raise TypeError(type(value))
    return repr(value)


def was_optimized(module: Any) -> bool:
    """torch optimizes the code after its first call. So a new process makes one call with other rounding."""
    import torch

    graphs = [torch.jit.last_executed_optimized_graph()]  # the only trace of a first call
    with suppress(RuntimeError):  # it has no optimized `forward`
        graphs += [plan.graph for plan in module._c.get_debug_state().execution_plans.values()]
    return any(graph.findNode(kind) for graph in graphs if graph is not None for kind in _OPTIMIZED_NODES)
