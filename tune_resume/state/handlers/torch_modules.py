"""torch modules, optimizers and hook handles."""

import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

from tune_resume.state.arrays.base import Array
from tune_resume.state.format.document import Node, node_ref
from tune_resume.state.handlers import torch_script
from tune_resume.state.handlers.attributes import get_attributes, set_attributes
from tune_resume.state.handlers.base import (
    BuildContext,
    CannotSave,
    Handler,
    Parts,
    PrepareContext,
    Registration,
    SaveContext,
    from_parts,
    same_objects,
    to_parts,
)
from tune_resume.state.handlers.getstate import GETSTATE
from tune_resume.state.handlers.objects import PICKLE, AttributesHandler
from tune_resume.state.handlers.torch_shards import is_fsdp_hook, reshard_if_fsdp, sharded_like
from tune_resume.state.names import ABSENT

_TABLES = ("_parameters", "_buffers", "_modules")
_STATE_KEPT_ON_CPU = ("step", "mu_product")  # by torch's optimizers, whatever the weights' device


@cache
def _hook_attributes() -> tuple[str, ...]:
    import torch

    return tuple(name for name in vars(torch.nn.Module()) if "_hooks" in name)


@cache
def _internal_attributes() -> frozenset[str]:
    return frozenset({*_TABLES, *_hook_attributes(), "_non_persistent_buffers_set", "_compiled_call_impl"})


def _own_attributes(module: Any) -> dict[str, Any]:
    """Without torch's bookkeeping. FSDP2 keeps its own under names that are new in each process."""
    internal = _internal_attributes()
    return {
        name: value
        for name, value in vars(module).items()
        if name not in internal and not name.startswith("__composable_api_")
    }


def _saved_hooks(state: dict[str, Any], name: str) -> dict[int, Any]:
    """Without those for `state_dict` that FSDP2 adds in its first forward pass, and so in every process."""
    hooks = state.get(name, {})
    if not hooks or "state_dict" not in name:
        return hooks
    return {key: hook for key, hook in hooks.items() if not is_fsdp_hook(hook)}


class BaseModuleHandler(Handler):
    """Parameters, buffers and submodules are parts under their own names, as in a `state_dict`."""

    is_model = True

    def other_parts(self, obj: Any) -> Parts:
        raise NotImplementedError

    def parts(self, obj: Any) -> Parts:
        parts = {}
        for table in _TABLES:
            parts.update(to_parts(getattr(obj, table)))
        return parts | self.other_parts(obj)

    def describe(self, obj: Any, node: Node, context: SaveContext) -> tuple[Parts, list[Array]]:
        reshard_if_fsdp(obj)
        state = vars(obj)
        node["tables"] = [list(getattr(obj, table).keys()) for table in _TABLES]
        if hook_keys := {
            name: list(_saved_hooks(state, name)) for name in _hook_attributes() if state.get(name)
        }:
            node["hooks"] = hook_keys
        if non_persistent := state.get("_non_persistent_buffers_set"):
            node["transient"] = sorted(non_persistent)
        return self.parts(obj), []


class ModuleHandler(BaseModuleHandler):
    releasable = True
    never_pickled = True
    has_settings = True
    code_defines_parts = True
    class_may_change = True  # a lazy module's does when it is built

    def other_parts(self, obj: Any) -> Parts:
        state, parts = vars(obj), to_parts(_own_attributes(obj))
        for name in _hook_attributes():
            # A hook's key counts every hook that the process ever made, so its position is used instead.
            for position, hook in enumerate(_saved_hooks(state, name).values()):
                parts[f":{name}[{position}]"] = hook
        return parts

    def children(self, obj: Any) -> list[Any]:
        return list(get_attributes(obj).values())

    def load_skips(self, label: str) -> bool:
        is_hook = label.startswith(":")
        return is_hook or label == ".training"

    def safe_classes(self) -> Iterable[type]:
        torch = sys.modules.get("torch")
        if not torch:
            return []
        layers = [getattr(torch.nn.modules, name) for name in torch.nn.modules.__all__]
        # A policy may keep the distribution that its last forward pass made.
        members = [getattr(torch.distributions, name) for name in torch.distributions.__all__]
        return layers + [member for member in members if isinstance(member, type)]

    def empty(self, cls: Any) -> Any:
        import torch

        module = object.__new__(cls)
        torch.nn.Module.__init__(module)
        return module

    def create(self, context: BuildContext) -> Any:
        if context.live is not ABSENT and not context.keeps_class():
            context.live.__class__ = context.saved_class()
        return super().create(context)

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        attributes, state = from_parts(parts), vars(obj)
        # A member goes in the table that it was saved from. One that was not saved stays where it is.
        table_of = {}
        for table in _TABLES:
            table_of.update(
                {name: table for name, live in state[table].items() if attributes.get(name) is live}
            )
        for table, names in zip(_TABLES, node["tables"], strict=True):
            table_of.update(dict.fromkeys(names, table))
        for table in _TABLES:
            members = {name: attributes.pop(name) for name in list(attributes) if table_of.get(name) == table}
            state[table].clear()
            state[table].update(members)
        deleted = [name for name in _own_attributes(obj) if name not in attributes]
        set_attributes(obj, attributes, deleted)
        state["_non_persistent_buffers_set"].update(node.get("transient", ()))
        _restore_hooks(state, parts, node.get("hooks", {}))


def _restore_hooks(state: dict[str, Any], parts: Parts, saved_keys: dict[str, list[int]]) -> None:
    import torch

    hook_parts = from_parts(parts, ":")
    if not hook_parts and not any(state[name] for name in _hook_attributes()):
        return
    saved = {}
    for name in _hook_attributes():
        saved[name] = [hook for label, hook in hook_parts.items() if label.startswith(f"{name}[")]
    if all(same_objects(_saved_hooks(state, name).values(), hooks) for name, hooks in saved.items()):
        return
    handle_class = torch.utils.hooks.RemovableHandle
    for name, hooks in saved.items():
        keys = list(saved_keys.get(name, []))
        if keys:  # hooks that are added later must get other keys
            handle_class.next_id = max(handle_class.next_id, max(keys) + 1)
        while len(keys) < len(hooks):
            keys.append(handle_class(state[name]).id)
        for key in list(_saved_hooks(state, name)):
            del state[name][key]
        state[name].update(zip(keys, hooks, strict=False))


class WrapperHandler(BaseModuleHandler):
    """A module whose other attributes belong to its process: compiled code, devices, process groups."""

    def refine(self, obj: Any, from_setup: bool, context: SaveContext) -> Handler:
        import torch

        if from_setup:
            return self
        return MODULE if isinstance(obj, torch.nn.DataParallel) else PICKLE

    def other_parts(self, obj: Any) -> Parts:
        return {".training": obj.training} if hasattr(obj, "training") else {}  # `jit.freeze` removes it

    def describe(self, obj: Any, node: Node, context: SaveContext) -> tuple[Parts, list[Array]]:
        parts, arrays = super().describe(obj, node, context)
        if torch_script.is_scripted(obj):
            parts |= torch_script.changed_attributes(obj, context)
            inner = context.memo.setdefault(id(self), set())  # their code runs as part of their parent's
            inner.update(id(child) for _, child in obj._modules.items())
            if not context.at_setup and id(obj) not in inner and torch_script.was_optimized(obj):
                node["optimized"] = True
        return parts, arrays

    def wrapped_model(self, node: Node) -> int | None:
        parts = node["parts"]
        return node_ref(parts.get("._orig_mod", parts.get(".module")))

    def load_skips(self, label: str) -> bool:
        return label == ".training"

    def prepare(self, context: PrepareContext) -> None:
        if context.live is ABSENT:
            context.add_problem(f"{context.node['path']} is a wrapper, which only your code can make")
        elif "optimized" in context.node and context.mode.expects_same_setup:
            context.add_warning(
                "TorchScript optimizes a module again in each process, so the last bits may differ from an "
                "unbroken run's. For an exact resume, train inside "
                "`with torch.jit.optimized_execution(False):`."
            )

    def create(self, context: BuildContext) -> Any:
        return context.live

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        live = self.parts(obj)
        for label, part in parts.items():
            if (part is not live[label]) if label in live else torch_script.is_scripted(obj):
                setattr(obj, label[1:], part)


class OptimizerHandler(AttributesHandler):
    never_pickled = True

    def parts(self, obj: Any) -> Parts:
        parts = super().parts(obj)
        parts.pop(".step", None)  # a scheduler wraps `step`, only to warn about the order of calls
        return parts

    def describe(self, obj: Any, node: Node, context: SaveContext) -> tuple[Parts, list[Array]]:
        context.leftovers.add_optimizer(obj)
        return super().describe(obj, node, context)

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        super().fill(obj, parts, node)
        # An optimizer that only wraps another may have none of these attributes.
        if hasattr(obj, "defaults"):
            obj._patch_step_function()
        if hasattr(obj, "state"):
            for group in getattr(obj, "param_groups", ()):
                _move_state_to_parameters(obj, group)


def _move_state_to_parameters(optimizer: Any, group: dict[str, Any]) -> None:
    import torch

    all_on_device = group.get("capturable") or group.get("fused")
    for parameter in group["params"]:
        state = optimizer.state.get(parameter, {})
        for key, value in state.items():
            if torch.is_tensor(value) and (all_on_device or key not in _STATE_KEPT_ON_CPU):
                state[key] = sharded_like(parameter, value.to(parameter.device))


class HookHandleHandler(Handler):
    """Stores only a handle that a step made and whose hook has been removed."""

    def refine(self, obj: Any, from_setup: bool, context: SaveContext) -> Handler:
        if from_setup:
            return GETSTATE
        if obj.id in (obj.hooks_dict_ref() or ()):
            raise CannotSave(
                "is the handle of a hook that a step added, and could not remove it after a restore. "
                "Add the hook in setup and switch it with a flag"
            )
        return self

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        obj.__setstate__((None, 0))  # a handle with no hook


MODULE = ModuleHandler("module")

REGISTRATIONS = [
    Registration(MODULE, class_names=["torch.Module"]),
    Registration(
        WrapperHandler("wrapper"),
        class_names=[
            "torch.DataParallel",
            "torch.DistributedDataParallel",
            "torch.OptimizedModule",
            "torch.ScriptModule",
        ],
    ),
    Registration(OptimizerHandler("optimizer"), class_names=["torch.Optimizer"]),
    Registration(HookHandleHandler("handle"), class_names=["torch.RemovableHandle"]),
]
