"""The wrappers that accelerate's `prepare` and Fabric's `setup` return.

The `Accelerator` and `Fabric` themselves, and a prepared scheduler, are saved as ordinary objects.
"""

import gc
import sys
import weakref
from typing import Any

from tune_resume.state.arrays.base import Array
from tune_resume.state.format.document import Node, node_ref
from tune_resume.state.handlers import data_loaders
from tune_resume.state.handlers.attributes import set_attributes
from tune_resume.state.handlers.base import (
    CannotSave,
    Handler,
    Parts,
    PrepareContext,
    Registration,
    SaveContext,
    from_parts,
)
from tune_resume.state.handlers.torch_modules import ModuleHandler
from tune_resume.state.names import ABSENT


def _require_setup(obj: Any, from_setup: bool) -> None:
    if not from_setup:
        raise CannotSave(
            f"is a {type(obj).__name__} that was made after setup, so a resumed run lacks it. "
            "Call accelerator.prepare or fabric.setup in setup, or before loop.steps()"
        )


class PreparedHandler(Handler):
    """Saves the attributes of an object that only its framework can make, except those in `left_out`.

    Format 1 stored some of these as `older_kinds`, with all attributes. Their restore deletes an attribute
    that is not a part here, so such a handler must leave out none that format 1 stored.
    """

    never_pickled = True

    def __init__(self, kind: str, left_out: tuple[str, ...] = (), older_kinds: tuple[str, ...] = ()) -> None:
        super().__init__(kind)
        self._left_out, self.older_kinds = left_out, older_kinds

    def refine(self, obj: Any, from_setup: bool, context: SaveContext) -> Handler:
        _require_setup(obj, from_setup)
        return self

    def parts(self, obj: Any) -> Parts:
        return {"." + name: value for name, value in vars(obj).items() if name not in self._left_out}

    def prepare(self, context: PrepareContext) -> None:
        if context.live is ABSENT:
            context.add_problem(f"{context.node['path']} is a wrapper, which only your code can make")

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        set_attributes(obj, from_parts(parts))


class AcceleratedOptimizerHandler(PreparedHandler):
    """The accelerator counts the batches of an accumulation. That is saved here, as few people track it."""

    def parts(self, obj: Any) -> Parts:
        accelerator = _accumulating_accelerator(obj)
        return super().parts(obj) | {":accumulated": accelerator.step if accelerator else 0}

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        super().fill(obj, parts, node)
        if accelerator := _accumulating_accelerator(obj):
            accelerator.step = parts[":accumulated"]


_accelerators: weakref.WeakKeyDictionary[Any, weakref.ref | None] = weakref.WeakKeyDictionary()


def _accumulating_accelerator(optimizer: Any) -> Any:
    """An optimizer has no reference to its accelerator, so all objects are searched, once."""
    if optimizer not in _accelerators and optimizer.gradient_state.num_steps > 1:
        cls = sys.modules["accelerate"].Accelerator
        _accelerators[optimizer] = None
        for found in gc.get_objects():
            if issubclass(type(found), cls) and optimizer in getattr(found, "_optimizers", ()):
                _accelerators[optimizer] = weakref.ref(found)
    reference = _accelerators.get(optimizer)
    return reference() if reference else None


class PreparedLoaderHandler(PreparedHandler):
    def describe(self, obj: Any, node: Node, context: SaveContext) -> tuple[Parts, list[Array]]:
        # A half-read plain loader refuses by itself. A stateful one would resume, but without its wrapper's
        # count of epochs, or the batch that the wrapper has read ahead.
        inner = vars(obj).get("base_dataloader", vars(obj).get("_dataloader"))
        if hasattr(inner, "next_iter_state"):
            data_loaders.note_reading(inner, node, context)
            data_loaders.warn_if_half_read(inner, node)
        return self.parts(obj), []

    def prepare(self, context: PrepareContext) -> None:
        super().prepare(context)
        data_loaders.refuse_if_half_read(context)


class GradientStateHandler(PreparedHandler):
    def parts(self, obj: Any) -> Parts:
        # It also lists the loaders that a `break` left, which need not be tracked.
        return super().parts(obj) | {"._dataloader_references_ref": [None]}


class FabricModuleHandler(ModuleHandler):
    older_kinds = ("module",)

    def wrapped_model(self, node: Node) -> int | None:
        return node_ref(node["parts"].get("._original_module"))


def _in_fabric(name: str) -> list[str]:
    return [f"lightning.{name}", f"lightning_fabric.{name}"]


_PATCHED_STEPS = ("step", "_optimizer_original_step_method", "_optimizer_patched_step_method")

REGISTRATIONS = [
    Registration(
        GradientStateHandler("gradient_state", older_kinds=("object",)),
        class_names=["accelerate.GradientState"],
    ),
    Registration(
        AcceleratedOptimizerHandler("accelerated_optimizer", left_out=("accelerator_state", *_PATCHED_STEPS)),
        class_names=["accelerate.AcceleratedOptimizer"],
    ),
    Registration(
        PreparedLoaderHandler("accelerated_loader", left_out=("dl_state_dict", "state", "torch_device_mesh")),
        class_names=["accelerate.DataLoaderAdapter"],
    ),
    Registration(
        PreparedHandler("fabric_optimizer", left_out=("step",), older_kinds=("optimizer",)),
        class_names=_in_fabric("_FabricOptimizer"),
    ),
    Registration(FabricModuleHandler("fabric_module"), class_names=_in_fabric("_FabricModule")),
    Registration(
        PreparedLoaderHandler("fabric_loader", older_kinds=("object",)),
        class_names=_in_fabric("_FabricDataLoader"),
    ),
]
