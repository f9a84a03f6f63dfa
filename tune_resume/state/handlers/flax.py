"""What flax needs beyond JAX's arrays. linen's `TrainState` and optax's states are ordinary objects."""

from typing import Any

from tune_resume.state.handlers.attributes import set_attributes
from tune_resume.state.handlers.base import Handler, Registration, SaveContext
from tune_resume.state.handlers.getstate import GetStateHandler
from tune_resume.state.handlers.objects import OBJECT, StateFunctionsHandler
from tune_resume.state.handlers.process import LEFT_OUT


class NnxModelHandler(GetStateHandler):
    """An nnx module or parameter. `load` leaves its settings, such as `deterministic`, as they are."""

    is_generic = False
    is_model = True
    has_settings = True

    def refine(self, obj: Any, from_setup: bool, context: SaveContext) -> Handler:
        return self


class FrozenDictHandler(StateFunctionsHandler):
    """Its own `__reduce__` would put all of its arrays into one pickle."""

    releasable = True

    def __init__(self, kind: str) -> None:
        super().__init__(kind, lambda frozen: frozen._dict, self._set_items)

    @staticmethod
    def _set_items(frozen: Any, items: dict[Any, Any]) -> None:
        set_attributes(frozen, {"_dict": items, "_hash": None})


class ModuleIdHandler(Handler):
    """linen numbers modules in the order in which a process makes them, so a reused worker's differ."""

    is_stored = False

    def refine(self, obj: Any, from_setup: bool, context: SaveContext) -> Handler:
        return LEFT_OUT if from_setup else OBJECT


REGISTRATIONS = [
    Registration(
        NnxModelHandler("nnx_model"), class_names=["flax.nnx.module.Module", "flax.nnx.variablelib.Param"]
    ),
    Registration(FrozenDictHandler("frozen_dict"), class_names=["flax.FrozenDict"]),
    Registration(ModuleIdHandler("flax_id"), class_names=["flax.FlaxId"]),
]
