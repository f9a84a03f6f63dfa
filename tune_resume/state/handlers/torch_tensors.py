"""torch tensors and random generators."""

import sys
from collections.abc import Iterable
from typing import Any

from tune_resume.state import gradients
from tune_resume.state.arrays.base import MAX_STACKED_BYTES, Array
from tune_resume.state.arrays.safetensors import fingerprint
from tune_resume.state.arrays.torch_arrays import (
    TORCH,
    Place,
    is_in_host_memory,
    own_elements,
    own_memory,
    unusual_strides,
)
from tune_resume.state.arrays.torch_devices import available_device
from tune_resume.state.format.document import Node
from tune_resume.state.handlers import torch_shards
from tune_resume.state.handlers.base import (
    BuildContext,
    CannotSave,
    Handler,
    Parts,
    Registration,
    SaveContext,
    from_parts,
    to_parts,
)
from tune_resume.state.handlers.objects import PICKLE, USE_REGISTER
from tune_resume.state.handlers.process import LEFT_OUT
from tune_resume.state.names import ABSENT, class_name
from tune_resume.state.values import torch_dtype

# The attribute that holds a tensor's hooks, and the method that adds one.
_HOOKS = {
    "_backward_hooks": "register_hook",
    "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook",
}


class TensorHandler(Handler):
    array_library = TORCH
    holds_weights = True
    releasable = True
    converts_dtype = True
    tied_to_device = True

    def refine(self, obj: Any, from_setup: bool, context: SaveContext) -> Handler:
        import torch

        if torch.nn.parameter.is_lazy(obj):
            return self if from_setup else PICKLE
        if obj.is_meta and from_setup:
            return LEFT_OUT
        if type(obj).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:  # it wraps other tensors
            if obj.requires_grad and torch_shards.is_sharded(obj):
                raise CannotSave("is sharded over several ranks. Use DistributedLoop on every rank")
            if obj.requires_grad:
                raise CannotSave(
                    f"is a {type(obj).__qualname__}, which has no plain memory to save. {USE_REGISTER}"
                )
            return PICKLE
        if obj.layout != torch.strided or obj.is_quantized or obj.is_nested or obj.is_meta:
            return PICKLE
        return self

    def describe(self, obj: Any, node: Node, context: SaveContext) -> tuple[Parts, list[Array]]:
        import torch

        node.update(dtype=TORCH.dtype_name(obj), shape=None, device=str(obj.device))
        if torch.nn.parameter.is_lazy(obj):
            return {}, []
        node["shape"] = list(obj.shape)
        if strides := unusual_strides(obj):  # the layout decides which kernels run, and so the rounding
            node["strides"] = strides
        places = context.memo.setdefault(id(self), {})  # of setup's tensors, by id
        if context.at_setup:
            places[id(obj)] = Place(obj)
        elif "origin" in node and not (id(obj) in places and places[id(obj)].holds(obj)):
            node["rebound"] = True  # as by `weight.data = ...`
        return _describe_parts(obj, node, context), [obj]

    def column_key(self, obj: Any, context: SaveContext) -> tuple[Any, ...] | None:
        import torch

        if type(obj) is not torch.Tensor or obj.requires_grad or vars(obj):
            return None
        if self.refine(obj, False, context) is not self:
            return None
        if obj.nbytes > MAX_STACKED_BYTES or not obj.is_contiguous() or context.shares_storage(obj):
            return None
        return TORCH.column_form, obj.dtype, obj.shape, obj.device

    def pickle_by_reference(self, obj: Any, context: SaveContext) -> bool:
        return obj.requires_grad or super().pickle_by_reference(obj, context)

    def is_weight(self, node: Node) -> bool:
        return "in_model" in node and node["class"].endswith("Parameter")

    def load_skips(self, label: str) -> bool:
        is_hook = label.startswith(":")
        return is_hook or label in (".requires_grad", ".grad")

    def safe_classes(self) -> Iterable[type]:
        torch = sys.modules.get("torch")
        return [torch.Tensor, torch.nn.Parameter] if torch else []

    def create(self, context: BuildContext) -> Any:
        import torch

        node, live = context.node, context.live
        if node["shape"] is None:  # a lazy parameter that was never built
            return live
        dtype, shape = torch_dtype(node["dtype"]), tuple(node["shape"])
        device = available_device(context.device_for(node["device"]))
        keep_live = context.mode.keeps_live_arrays
        if "shard" in node or torch_shards.is_sharded(live):
            return torch_shards.restore(context, dtype, device)
        fits = False  # whether the values can go into the live tensor's memory
        if live is not ABSENT:
            if torch.nn.parameter.is_lazy(live):
                live.materialize(shape, dtype=live.dtype if keep_live else dtype)
            if not context.changed_device():
                device = live.device
            same_type = keep_live or live.dtype == dtype
            fits = same_type and (live.shape, live.device) == (shape, device)
            # Memory that training left may be another's now, as the data's is after `Parameter(data[:3])`.
            left_its_memory = context.stopped_being_view() or ("rebound" in node and not keep_live)
            fits = fits and not left_its_memory

        if "view" in node:
            saved = _view_of(context.view_base(), shape, node["view"], dtype.itemsize)
            if fits and TORCH.memory_layout(live) == TORCH.memory_layout(saved):
                return live
            fits = fits and keep_live
        elif fits and "hashes" in node and node["hashes"] == [fingerprint(live, TORCH).hash]:
            return live  # already equal, and its memory may be read-only: a mapped file or Ray's object store
        elif fits and live.dtype == dtype and (memory := own_memory(live)) is not None:
            context.read_later(memory)
            return live
        elif fits and live.dtype == dtype and is_in_host_memory(live) and not _is_expanded(live):
            context.read(own_elements(live))
            return live
        elif not fits and device.type == "cpu" and "strides" in node:
            strides = [stride // dtype.itemsize for stride in node["strides"]]
            saved = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
            context.read(own_elements(saved))
            return _put_in_place(saved, context)
        else:
            saved = torch.empty(shape, dtype=dtype, device="cpu")
            is_copied_below = fits or device.type != "cpu" or "strides" in node
            if is_copied_below:
                context.read(TORCH.to_bytes(saved))
            else:
                context.read_later(TORCH.to_bytes(saved))

        if fits and not _is_expanded(live):
            live.data.copy_(saved)
            return live
        if "view" not in node:
            saved = _with_strides(saved, node["strides"], device) if "strides" in node else saved.to(device)
        return _put_in_place(saved, context)

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        attributes = from_parts(parts)
        requires_grad, gradient = attributes.pop("requires_grad", None), attributes.pop("grad", None)
        if requires_grad is not None and obj.is_leaf:
            _restore_hooks(obj, parts)
            obj.requires_grad = requires_grad
            gradients.restore(obj, gradient, node.get("unused_grad", False))
        vars(obj).update(attributes)


def _put_in_place(saved: Any, context: BuildContext) -> Any:
    """The node's object, with the memory of `saved`."""
    import torch

    if context.live is ABSENT:
        return torch.Tensor._make_subclass(context.saved_class(), saved)
    context.live.data = saved
    return context.live


class ShardHandler(TensorHandler):
    """Describes a `DTensor` as the whole tensor that it stands for, so that either loads into the other.

    Only `ShardedState` uses it, and adds the shard itself to the walk.
    """

    is_stored = False

    def describe(self, obj: Any, node: Node, context: SaveContext) -> tuple[Parts, list[Array]]:
        import torch

        node.update(dtype=TORCH.dtype_name(obj), shape=list(obj.shape), device=str(obj.device))
        node["class"] = class_name(
            torch.nn.Parameter if isinstance(obj, torch.nn.Parameter) else torch.Tensor
        )
        node["shard"] = torch_shards.describe_shard(obj)
        parts = _describe_parts(obj, node, context)
        parts.pop("._is_param", None)  # how torch marks a DTensor as a parameter
        return parts, []


def _describe_parts(tensor: Any, node: Node, context: SaveContext) -> Parts:
    parts = to_parts(vars(tensor))
    if tensor.is_leaf:
        parts[".requires_grad"] = tensor.requires_grad
        context.leftovers.add_tensor(tensor, node)
        if gradients.is_needed(tensor):
            parts[".grad"] = tensor.grad
            node["unused_grad"] = gradients.is_unused(tensor.grad)
        for name in _HOOKS:
            for position, hook in enumerate(_hooks(tensor, name).values()):
                parts[f":{name}[{position}]"] = hook
    return parts


def _hooks(tensor: Any, name: str) -> dict[int, Any]:
    return getattr(tensor, name, None) or {}


def _restore_hooks(tensor: Any, parts: Parts) -> None:
    for name, register in _HOOKS.items():
        saved = [hook for label, hook in parts.items() if label.startswith(f":{name}[")]
        if saved != list(_hooks(tensor, name).values()):
            _hooks(tensor, name).clear()
            for hook in saved:
                tensor.requires_grad_()  # torch accepts a hook only then
                getattr(tensor, register)(hook)


def _is_expanded(tensor: Any) -> bool:
    """Several of its elements share one address, so it cannot be written to."""
    return 0 in tensor.stride() and tensor.numel() > 1


def _view_of(base: Any, shape: tuple[int, ...], view: dict[str, Any], itemsize: int) -> Any:
    strides = [stride // itemsize for stride in view["strides"]]
    return base.detach().as_strided(shape, strides, base.storage_offset() + view["offset"] // itemsize)


def _with_strides(contiguous: Any, byte_strides: list[int], device: Any) -> Any:
    import torch

    strides = [stride // contiguous.itemsize for stride in byte_strides]
    tensor = torch.empty_strided(contiguous.shape, strides, dtype=contiguous.dtype, device=device)
    # An expanded axis has stride 0 and repeats one element, so only that element is copied.
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
    tensor[distinct].copy_(contiguous[distinct])
    return tensor


class TorchGeneratorHandler(Handler):
    stores_class = False
    is_rng = True

    def describe(self, obj: Any, node: Node, context: SaveContext) -> tuple[Parts, list[Array]]:
        node["device"] = str(obj.device)
        return {":state": obj.get_state()}, []

    def create(self, context: BuildContext) -> Any:
        import torch

        if context.live is not ABSENT:
            return context.live
        return torch.Generator(available_device(context.device_for(context.node["device"])))

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        import torch

        if obj.device.type == torch.device(node["device"]).type:  # each device has its own algorithm
            obj.set_state(parts[":state"])


TENSOR = TensorHandler("tensor")
SHARD = ShardHandler(TENSOR.kind)

REGISTRATIONS = [
    Registration(TENSOR, class_names=["torch.Tensor"]),
    Registration(TorchGeneratorHandler("torch_generator"), class_names=["torch.Generator"]),
]
