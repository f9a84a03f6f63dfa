"""What accelerate's `prepare` and Fabric's `setup` return, and the `Accelerator` and `Fabric` themselves.

Most of what these hold belongs to the process: devices, process groups, loggers. Only the rest is saved.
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
from tune_resume.state.handlers.torch_modules import WrapperHandler
from tune_resume.state.names import ABSENT


def _require_setup(obj: Any, from_setup: bool) -> None:
    if not from_setup:
        raise CannotSave(
            f"is a {type(obj).__name__} that was made after setup, so a resumed run lacks it. "
            "Call accelerator.prepare or fabric.setup in setup, or before loop.steps()"
        )


class PreparedHandler(Handler):
    """Saves the named attributes of an object that only its framework can make."""

    never_pickled = True
    older_kinds = ("object", "optimizer")

    def __init__(self, kind: str, attributes: str) -> None:
        super().__init__(kind)
        self._attributes = attributes.split()

    def refine(self, obj: Any, from_setup: bool, context: SaveContext) -> Handler:
        _require_setup(obj, from_setup)
        return self

    def parts(self, obj: Any) -> Parts:
        return {"." + name: getattr(obj, name) for name in self._attributes if hasattr(obj, name)}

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
    """The first attribute is the loader inside."""

    def describe(self, obj: Any, node: Node, context: SaveContext) -> tuple[Parts, list[Array]]:
        # A half-read plain loader refuses by itself. A stateful one would resume, but without its wrapper's
        # count of epochs, or the batch that the wrapper has read ahead.
        inner = getattr(obj, self._attributes[0])
        if hasattr(inner, "next_iter_state"):
            data_loaders.note_reading(inner, node, context)
            data_loaders.warn_if_half_read(inner, node)
        return self.parts(obj), []

    def prepare(self, context: PrepareContext) -> None:
        super().prepare(context)
        data_loaders.refuse_if_half_read(context)


class FabricHandler(PreparedHandler):
    """An object with a strategy, whose only state is the gradient scaler of mixed precision."""

    def parts(self, obj: Any) -> Parts:
        return super().parts(obj) | {":scaler": getattr(obj._strategy.precision, "scaler", None)}


class FabricModuleHandler(WrapperHandler):
    older_kinds = ("module",)

    def refine(self, obj: Any, from_setup: bool, context: SaveContext) -> Handler:
        _require_setup(obj, from_setup)
        return self

    def wrapped_model(self, node: Node) -> int | None:
        return node_ref(node["parts"].get("._original_module"))


def _in_fabric(name: str) -> list[str]:
    return [f"lightning.{name}", f"lightning_fabric.{name}"]


REGISTRATIONS = [
    Registration(
        PreparedHandler(
            "accelerator",
            "step scaler gradient_state _models _optimizers _schedulers _dataloaders _custom_objects",
        ),
        class_names=["accelerate.Accelerator"],
    ),
    Registration(
        PreparedHandler("gradient_state", "sync_gradients"), class_names=["accelerate.GradientState"]
    ),
    Registration(
        AcceleratedOptimizerHandler("accelerated_optimizer", "optimizer scaler gradient_state _is_overflow"),
        class_names=["accelerate.AcceleratedOptimizer"],
    ),
    Registration(
        PreparedLoaderHandler("accelerated_loader", "base_dataloader iteration end_of_dataloader remainder"),
        class_names=["accelerate.DataLoaderAdapter"],
    ),
    Registration(FabricHandler("fabric", ""), class_names=_in_fabric("Fabric")),
    Registration(FabricHandler("fabric_optimizer", "_optimizer"), class_names=_in_fabric("_FabricOptimizer")),
    Registration(FabricModuleHandler("fabric_module"), class_names=_in_fabric("_FabricModule")),
    Registration(
        PreparedLoaderHandler("fabric_loader", "_dataloader _num_iter_calls"),
        class_names=_in_fabric("_FabricDataLoader"),
    ),
]
