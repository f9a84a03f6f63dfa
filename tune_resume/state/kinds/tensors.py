"""torch tensors and generators."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from tune_resume.state import gradients
from tune_resume.state.arrays import Array, bytes_of, entry_alone, memory_of
from tune_resume.state.format.document import Node
from tune_resume.state.kinds.base import ABSENT, Kind, Parts, Refusal, dotted, undotted
from tune_resume.state.kinds.objects import PICKLE
from tune_resume.state.kinds.process import LEFT_OUT
from tune_resume.state.values import torch_dtype

if TYPE_CHECKING:
    from tune_resume.state.build import Builder
    from tune_resume.state.walk import Walk

_HOOKS = {
    "_backward_hooks": "register_hook",
    "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook",
}


def _hooks(tensor: Any, name: str) -> dict[int, Any]:
    return getattr(tensor, name, None) or {}


def usable(name: str) -> Any:
    """The device, or the CPU on a machine that lacks it."""
    device = torch.device(name)
    module = getattr(torch, device.type, None)
    here = device.type != "cpu" and module and module.is_available()
    return device if here and (device.index or 0) < module.device_count() else torch.device("cpu")  # type: ignore[union-attr]


def _laid_out(dense: Any, strides: list[int], device: Any) -> Any:
    steps = [stride // dense.itemsize for stride in strides]
    tensor = torch.empty_strided(dense.shape, steps, dtype=dense.dtype, device=device)
    once = tuple(slice(None if step else 1) for step in steps)  # an expanded axis repeats one element
    tensor[once].copy_(dense[once])
    return tensor


class Tensor(Kind):
    def refine(self, obj: Any, from_setup: bool, walk: Walk) -> Kind:
        if torch.nn.parameter.is_lazy(obj):
            return self if from_setup else PICKLE
        if obj.is_meta and from_setup:
            return LEFT_OUT
        wraps = type(obj).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if not (wraps or obj.layout != torch.strided or obj.is_quantized or obj.is_nested or obj.is_meta):
            return self
        if wraps and obj.requires_grad:
            raise Refusal(f"is a {type(obj).__qualname__}, which has no plain memory to save")
        return PICKLE

    def describe(self, obj: Any, node: Node, walk: Walk) -> tuple[Parts, list[Array]]:
        node.update(dtype=str(obj.dtype).removeprefix("torch."), shape=None, device=str(obj.device))
        if torch.nn.parameter.is_lazy(obj):
            return {}, []
        node["shape"] = list(obj.shape)
        if not obj.is_contiguous():  # layout picks kernels, and so the last bits
            node["strides"] = [stride * obj.itemsize for stride in obj.stride()]
        parts = dotted(vars(obj))
        if obj.is_leaf:
            parts[".requires_grad"] = obj.requires_grad
            if gradients.is_needed(obj):
                parts[".grad"], node["unused_grad"] = obj.grad, gradients.is_unused(obj.grad)
            for name in _HOOKS:
                parts |= {f":{name}[{i}]": hook for i, hook in enumerate(_hooks(obj, name).values())}
        return parts, [obj]

    def create(self, live: Any, number: int, builder: Builder) -> Any:
        node = builder.nodes[number]
        if node["shape"] is None:
            return live
        dtype, shape = torch_dtype(node["dtype"]), tuple(node["shape"])
        if live is not ABSENT and torch.nn.parameter.is_lazy(live):
            live.materialize(shape, dtype=live.dtype if builder.plan.request.filling else dtype)
        device = usable(node["device"])
        if live is not ABSENT and not builder.plan.left_its_device(number):
            device = live.device
        fits = live is not ABSENT and (live.shape, live.device) == (shape, device)
        fits = (
            fits
            and (live.dtype == dtype or builder.plan.request.filling)
            and not builder.plan.left_its_base(number)
        )
        if "view" in node:
            base, view, width = builder.object(node["view"]["of"]).detach(), node["view"], dtype.itemsize
            strides = [stride // width for stride in view["strides"]]
            saved = base.as_strided(shape, strides, base.storage_offset() + view["offset"] // width)
            if fits and (live.data_ptr(), live.stride()) == (saved.data_ptr(), saved.stride()):
                return live
            fits = fits and builder.plan.request.filling
        elif fits and "hashes" in node and node["hashes"] == [entry_alone(live).hash]:
            return live  # its memory may be read-only: a mapped file, or Ray's object store
        elif fits and live.dtype == dtype and (memory := memory_of(live)) is not None:
            builder.reader.read_soon(number, memory)
            return live
        else:
            saved = torch.empty(shape, dtype=dtype, device="cpu")
            if not fits and device.type == "cpu" and "strides" not in node:
                builder.reader.read_soon(number, bytes_of(saved))
            else:
                builder.reader.read(number, bytes_of(saved))
        if fits and not (0 in live.stride() and live.numel() > 1):  # an expanded tensor cannot be written
            live.data.copy_(saved)
            return live
        if "view" not in node:
            saved = _laid_out(saved, node["strides"], device) if "strides" in node else saved.to(device)
        if live is ABSENT:
            return torch.Tensor._make_subclass(builder.plan.class_of(number), saved)
        live.data = saved
        return live

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        attributes = undotted(parts)
        if "requires_grad" in attributes and obj.is_leaf:
            for name, register in _HOOKS.items():
                wanted = [hook for label, hook in parts.items() if label.startswith(f":{name}[")]
                if wanted != list(_hooks(obj, name).values()):
                    _hooks(obj, name).clear()
                    for hook in wanted:
                        getattr(obj.requires_grad_(), register)(hook)
            obj.requires_grad = attributes["requires_grad"]
            gradients.put(obj, attributes.get("grad"), node.get("unused_grad", False))
        vars(obj).update({k: v for k, v in attributes.items() if k not in ("requires_grad", "grad")})


class Generator(Kind):
    has_class = False

    def describe(self, obj: Any, node: Node, walk: Walk) -> tuple[Parts, list[Array]]:
        node["device"] = str(obj.device)
        return {":state": obj.get_state()}, []

    def create(self, live: Any, number: int, builder: Builder) -> Any:
        return torch.Generator(usable(builder.nodes[number]["device"])) if live is ABSENT else live

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        if obj.device.type == torch.device(node["device"]).type:  # each device has its own algorithm
            obj.set_state(parts[":state"])


TENSOR, TORCH_GENERATOR = Tensor("tensor"), Generator("torch_generator")
