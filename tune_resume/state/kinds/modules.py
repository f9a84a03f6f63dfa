"""torch modules, optimizers and loaders."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from tune_resume.state.arrays import Array
from tune_resume.state.format.document import Node
from tune_resume.state.kinds.base import ABSENT, Kind, Parts, Refusal, dotted, undotted
from tune_resume.state.kinds.objects import GETSTATE, OBJECT, PICKLE, STATE_DICT, Object, set_attributes

if TYPE_CHECKING:
    from tune_resume.state.build import Builder
    from tune_resume.state.plan import Plan
    from tune_resume.state.walk import Walk

_TABLES = ("_parameters", "_buffers", "_modules")
_HOOKS = tuple(name for name in vars(torch.nn.Module()) if "_hooks" in name)
_ON_THE_HOST = ("step", "mu_product")  # where torch's optimizers keep these, whatever the weights' device
_MACHINERY = frozenset({*_TABLES, *_HOOKS, "_non_persistent_buffers_set", "_compiled_call_impl"})


class Module(Kind):
    """Parameters, buffers and submodules are parts under their own names, as in a `state_dict`."""

    def parts(self, obj: Any) -> Parts:
        parts = {}
        for table in _TABLES:
            parts.update(dotted(getattr(obj, table)))
        return parts | self.attributes(obj)

    def attributes(self, obj: Any) -> Parts:
        state = vars(obj)
        parts = {"." + name: value for name, value in state.items() if name not in _MACHINERY}
        for name in _HOOKS:
            # A hook's key counts every hook that the process ever made, so its position names it.
            for position, hook in enumerate(state.get(name, {}).values()):
                parts[f":{name}[{position}]"] = hook
        return parts

    def describe(self, obj: Any, node: Node, walk: Walk) -> tuple[Parts, list[Array]]:
        node["tables"] = [list(getattr(obj, table).keys()) for table in _TABLES]
        if hooks := {name: list(vars(obj)[name]) for name in _HOOKS if vars(obj).get(name)}:
            node["hooks"] = hooks
        if transient := vars(obj).get("_non_persistent_buffers_set"):
            node["transient"] = sorted(transient)
        return self.parts(obj), []

    def empty(self, cls: Any) -> Any:
        module = object.__new__(cls)
        torch.nn.Module.__init__(module)
        return module

    def create(self, live: Any, number: int, builder: Builder) -> Any:
        if live is not ABSENT and not builder.plan.keeps_class(
            number
        ):  # as a lazy module's does when it is built
            live.__class__ = builder.plan.class_of(number)
        return super().create(live, number, builder)

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        rest, state = undotted(parts), vars(obj)
        saved = {name: table for table, names in zip(_TABLES, node["tables"], strict=True) for name in names}
        kept = {name: table for table in _TABLES for name, v in state[table].items() if rest.get(name) is v}
        homes = kept | saved
        for table in _TABLES:
            members = {name: rest.pop(name) for name in list(rest) if homes.get(name) == table}
            state[table].clear()
            state[table].update(members)
        set_attributes(obj, rest, [name for name in state if name not in rest and name not in _MACHINERY])
        state["_non_persistent_buffers_set"].update(node.get("transient", ()))
        self._fill_hooks(state, parts, node.get("hooks", {}))

    def _fill_hooks(self, state: dict[str, Any], parts: Parts, saved_keys: dict[str, list[int]]) -> None:
        wanted = {name: [v for label, v in parts.items() if label.startswith(f":{name}[")] for name in _HOOKS}
        if all(list(map(id, state[name].values())) == list(map(id, wanted[name])) for name in _HOOKS):
            return
        handle = torch.utils.hooks.RemovableHandle
        for name in _HOOKS:
            keys = saved_keys.get(name, [])
            handle.next_id = max([handle.next_id, *(key + 1 for key in keys)])
            keys = keys + [handle(state[name]).id for _ in wanted[name][len(keys) :]]
            state[name].clear()
            state[name].update(zip(keys, wanted[name], strict=False))


class Wrapper(Module):
    """A module whose other attributes are its process's: compiled code, devices, process groups."""

    def refine(self, obj: Any, from_setup: bool, walk: Walk) -> Kind:
        if from_setup:
            return self
        return MODULE if isinstance(obj, torch.nn.DataParallel) else PICKLE

    def attributes(self, obj: Any) -> Parts:
        return {".training": obj.training}

    def create(self, live: Any, number: int, builder: Builder) -> Any:
        return live

    def prepare(self, number: int, plan: Plan) -> None:
        if number not in plan.live:
            plan.problems.append(f"{plan.nodes[number]['path']} is a wrapper, which only your code can make")

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        for label, value in self.parts(obj).items():
            if parts.get(label, value) is not value:
                setattr(obj, label[1:], parts[label])


class Optimizer(Object):
    def parts(self, obj: Any) -> Parts:
        # A scheduler wraps `step` only to warn about the order of calls.
        return {label: value for label, value in super().parts(obj).items() if label != ".step"}

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        super().fill(obj, parts, node)
        if hasattr(obj, "defaults"):
            obj._patch_step_function()
        for group in getattr(obj, "param_groups", ()) if hasattr(obj, "state") else ():
            counts_on_device = group.get("capturable") or group.get("fused")
            for parameter in group["params"]:
                state = obj.state.get(parameter, {})
                for key, value in state.items():
                    if torch.is_tensor(value) and (key not in _ON_THE_HOST or counts_on_device):
                        state[key] = value.to(parameter.device)


class Loader(Object):
    def refine(self, obj: Any, from_setup: bool, walk: Walk) -> Kind:
        if hasattr(obj, "load_state_dict"):
            return STATE_DICT.refine(obj, from_setup, walk)
        if obj.persistent_workers:
            raise Refusal(
                "has persistent_workers=True, and the generators inside its workers cannot be saved. "
                "Set persistent_workers=False"
            )
        return OBJECT


class Handle(Kind):
    """One that a step made, whose hook is gone."""

    def refine(self, obj: Any, from_setup: bool, walk: Walk) -> Kind:
        if from_setup:
            return GETSTATE
        if obj.id in (obj.hooks_dict_ref() or ()):
            raise Refusal(
                "is the handle of a hook that a step added, and could not remove it after a restore. "
                "Add the hook in setup and switch it with a flag"
            )
        return self

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        obj.__setstate__((None, 0))


MODULE, WRAPPER, OPTIMIZER = Module("module"), Wrapper("wrapper"), Optimizer("optimizer")
LOADER, HANDLE = Loader("loader"), Handle("handle")
