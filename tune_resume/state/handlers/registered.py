"""Objects of the classes that were given to `tune_resume.register`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tune_resume.state.format.document import Node
from tune_resume.state.handlers.base import CannotSave, Handler, PrepareContext, Registration, SaveContext
from tune_resume.state.handlers.objects import StateFunctionsHandler
from tune_resume.state.names import ABSENT


class StateFunctions(NamedTuple):
    get_state: Callable[[Any], Any]
    set_state: Callable[[Any, Any], object]


class RegisteredHandler(StateFunctionsHandler):
    never_pickled = True
    needs_registration = True

    def __init__(self, kind: str) -> None:
        super().__init__(kind, self._call_getter, self._call_setter, "Fix the get_state that you registered")
        self.functions: dict[type, StateFunctions] = {}

    def functions_for(self, cls: type) -> StateFunctions | None:
        """Those of the class itself, or of its nearest registered base."""
        return next((self.functions[base] for base in cls.__mro__ if base in self.functions), None)

    def _call_getter(self, obj: Any) -> Any:
        functions = self.functions_for(type(obj))
        assert functions
        state = functions.get_state(obj)
        if state is None or state is obj:
            raise TypeError(f"get_state returned {'None' if state is None else 'the object itself'}")
        return state

    def _call_setter(self, obj: Any, state: Any) -> None:
        functions = self.functions_for(type(obj))
        assert functions
        functions.set_state(obj, state)

    def refine(self, obj: Any, from_setup: bool, context: SaveContext) -> Handler:
        if not from_setup:
            raise CannotSave(
                f"is a {type(obj).__qualname__} that was made after setup, so a resumed trial has no object "
                "for set_state to change. Make it in setup and reuse it"
            )
        return self

    def prepare(self, context: PrepareContext) -> None:
        path, name = context.node["path"], context.node["class"]
        if context.live is ABSENT:
            context.add_problem(f"unexpected: {path} needs a registered {name} to be restored into")
        elif not self.functions_for(type(context.live)):  # the run that saved it registered it in a step
            context.add_problem(unregistered(context.node))


def unregistered(node: Node) -> str:
    name = node["class"].rpartition(":")[2]
    return (
        f"unregistered: {node['path']} was saved by the functions registered for {name}. "
        f"Call tune_resume.register({name}, get_state, set_state) before setup"
    )


REGISTERED = RegisteredHandler("registered")

# `Registry` matches its types, ahead of every other handler's.
REGISTRATIONS = [Registration(REGISTERED)]
