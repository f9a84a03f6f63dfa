"""Sharded tensors (`DTensor`) and FSDP2's modules. torch's checkpoint package works out what goes where."""

import sys
from typing import Any

from tune_resume.state.arrays.torch_arrays import TORCH, own_memory
from tune_resume.state.format.document import Node
from tune_resume.state.handlers.base import BuildContext, CannotSave
from tune_resume.state.names import ABSENT

DTENSOR_CLASSES = ("torch.distributed.tensor:DTensor", "torch.distributed.tensor._api:DTensor")


def is_sharded(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_fsdp_hook(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp.")


def reshard_if_fsdp(module: Any) -> None:
    """After a forward pass alone, as in validation, FSDP leaves whole copies in place of the parameters."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if not issubclass(type(module), getattr(fsdp, "FSDPModule", ())):
        return
    module.reshard()
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    for weight in (weight for group in groups for weight in group.fsdp_params):
        whole_gradient = getattr(getattr(weight, "_unsharded_param", None), "grad", None)
        if whole_gradient is not None or weight.unsharded_accumulated_grad is not None:
            raise CannotSave(
                "holds gradients that FSDP has not reduced yet, after set_requires_gradient_sync(False). "
                "Finish the accumulation inside one step of the loop"
            )


def describe_shard(tensor: Any) -> dict[str, Any]:
    """The region of the whole tensor that this rank holds."""
    if any(placement.is_partial() for placement in tensor.placements):
        raise CannotSave("is a DTensor whose ranks hold the terms of a pending sum. Keep its .full_tensor()")
    (chunk,) = tensor.__create_chunk_list__()
    return {"offsets": list(chunk.offsets), "sizes": list(chunk.sizes)}


def describe_layout(tensor: Any, like: Any) -> dict[str, Any] | None:
    """How to lay the tensor out on the mesh of `like`. None if that cannot be written down."""
    from torch.distributed.tensor import Replicate, Shard

    if tensor.placements == like.placements:
        return {"dims": None}
    if any(type(placement) not in (Replicate, Shard) for placement in tensor.placements):
        return None
    return {"dims": [getattr(placement, "dim", None) for placement in tensor.placements]}


def sharded_like(weight: Any, value: Any) -> Any:
    """An optimizer's state that was saved whole must be sharded as its weight is now."""
    if not is_sharded(weight) or is_sharded(value) or value.shape != weight.shape:
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, weight.device_mesh, weight.placements, src_data_rank=None)


def restore(context: BuildContext, dtype: Any, device: Any) -> Any:
    """For a tensor that was sharded at the save, or is now, or both."""
    import torch

    tensor = context.live
    if torch.nn.parameter.is_lazy(tensor):
        tensor.materialize(context.node["shape"])
    if tensor is ABSENT:
        tensor = _new_tensor(context, dtype, device)
    elif list(tensor.shape) != context.node["shape"]:
        raise ValueError(f"training changed its shape to {context.node['shape']}")
    if "view" in context.node:
        raise ValueError("it was saved as a view of another tensor, and a sharded one cannot be")
    _read_into(tensor, dtype, context)
    return tensor


def _new_tensor(context: BuildContext, dtype: Any, device: Any) -> Any:
    """For a sharded tensor that training made. It is whole if the live model's tensors are."""
    import torch

    node = context.node
    like = context.live_object(node["shard"]["like"]) if "like" in node["shard"] else ABSENT
    if not is_sharded(like):
        whole = torch.empty(node["shape"], dtype=dtype, device=device)
        return torch.Tensor._make_subclass(context.saved_class(), whole)

    from torch.distributed.tensor import Replicate, Shard, empty

    placements, dims = like.placements, node["shard"]["dims"]
    if dims is not None:
        if len(dims) != len(placements):  # the mesh has changed
            dims = [None] * len(placements)
        placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    tensor = empty(node["shape"], dtype=dtype, device_mesh=like.device_mesh, placements=placements)
    return torch.nn.Parameter(tensor, False) if context.saved_class() is torch.nn.Parameter else tensor


def _read_into(tensor: Any, dtype: Any, context: BuildContext) -> None:
    """Fill a tensor, whole or sharded, from a saved one, whole or sharded. One piece is read at a time."""
    import torch
    from torch.distributed.checkpoint.metadata import (
        ChunkStorageMetadata,
        TensorProperties,
        TensorStorageMetadata,
    )
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

    def as_chunk(piece: dict[str, Any]) -> Any:
        return ChunkStorageMetadata(torch.Size(piece["offsets"]), torch.Size(piece["sizes"]))

    node, local = context.node, tensor.detach()
    saved = [as_chunk(piece) for piece in node.get("pieces", [_whole(node)])]
    wanted = as_chunk(describe_shard(local) if is_sharded(local) else _whole(node))
    local = local.to_local() if is_sharded(local) else local
    if not local.numel():
        return
    stored = TensorStorageMetadata(TensorProperties(dtype), torch.Size(node["shape"]), saved)
    items = create_read_items_for_chunk_list(node["path"], stored, [wanted])
    if sum(item.lengths.numel() for item in items) != local.numel():
        raise ValueError("its stored pieces do not make up the tensor")
    for item in items:
        index = item.storage_index.index
        target = local[_region(item.dest_offsets, item.lengths)]
        is_whole_piece = item.lengths == saved[index].sizes and target.dtype == dtype
        if is_whole_piece and (memory := own_memory(target)) is not None:
            context.read_array(index, memory)
        else:
            piece = torch.empty(saved[index].sizes, dtype=dtype, device="cpu")
            context.read_array(index, TORCH.to_bytes(piece))
            target.copy_(piece[_region(item.storage_offsets, item.lengths)])


def _whole(node: Node) -> dict[str, Any]:
    return {"offsets": [0] * len(node["shape"]), "sizes": node["shape"]}


def _region(offsets: Any, lengths: Any) -> tuple[slice, ...]:
    return tuple(slice(start, start + length) for start, length in zip(offsets, lengths, strict=True))
