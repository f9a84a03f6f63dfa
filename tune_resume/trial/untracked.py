"""Notices training state that a `Loop` does not save, by looking at the variables of the user's code.

What it finds is only a warning, since the user's code may save that state in some other way.
"""

import gc
import sys
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

from tune_resume.trial.frames import MISSING, Variable, callers_variables

WRAPPER_DEPTH = 4  # references from a wrapper, such as `torch.compile`'s, to the model inside it


class ReboundVariables:
    """Finds `params = update(params)`, after which the tracked object is no longer the one that trains."""

    def __init__(self) -> None:
        self._holders: dict[str, list[Variable]] = {}  # by tracked name

    def watch(self, objects: Mapping[str, Any]) -> None:
        """Note which of the caller's variables hold these objects, unless visible ones are known."""
        unwatched = {name: tracked for name, tracked in objects.items() if not self._visible_holders(name)}
        variables = callers_variables() if unwatched else []
        for name, tracked in unwatched.items():
            holders = [variable for variable, value in variables if value is tracked]
            # Other holders, such as `initial = params` or `scheduler.optimizer`, would hide a rebinding.
            plain = [variable for variable in holders if variable.attribute is None]
            same_name = [variable for variable in plain if variable.name == name]
            self._holders[name] = same_name or plain or holders

    def new_warnings(self, objects: Mapping[str, Any]) -> list[str]:
        warnings = []
        for name in list(self._holders):
            holders, tracked = self._visible_holders(name), objects[name]
            if not holders or any(value is tracked for value in holders.values()):
                continue
            del self._holders[name]
            variable, value = next(iter(holders.items()))
            # A variable with another name may have been a temporary one, such as a `for` loop's.
            was_temporary = name not in (variable.name, variable.attribute) and _is_held_by_caller(tracked)
            if not was_temporary and not _wraps(value, tracked):
                warnings.append(
                    f"The variable {variable} now holds another object than the one tracked as {name!r}, "
                    "so a resume does not bring its value back. Change the tracked object in place, or "
                    f"keep the value in loop.state[{name!r}] and read it from there."
                )
        return warnings

    def _visible_holders(self, name: str) -> dict[Variable, Any]:
        values = {variable: variable.value() for variable in self._holders.get(name, [])}
        return {variable: value for variable, value in values.items() if value is not MISSING}


def _is_held_by_caller(tracked: Any) -> bool:
    values = [value for _, value in callers_variables()]
    items = gc.get_referents(*(value for value in values if type(value) in (list, tuple, dict)))
    return any(value is tracked for value in values + items)


def _wraps(value: Any, tracked: Any) -> bool:
    if isinstance(value, type(tracked)):
        return False
    level = [value]
    for _ in range(WRAPPER_DEPTH):
        # Classes and modules lead to everything in the process.
        level = [item for item in gc.get_referents(*level) if not issubclass(type(item), (type, type(sys)))]
        if any(item is tracked for item in level):
            return True
    return False


class UntrackedOptimizers:
    """Finds a torch optimizer or scheduler that trains tracked weights, and is not tracked itself."""

    def __init__(self) -> None:
        # The variable's name, its object, and for a scheduler the step that it was at.
        self._suspects: list[tuple[str, weakref.ref[Any], int | None]] = []

    def watch(self, saved_ids: Callable[[], Collection[int]], not_saved: Collection[str]) -> None:
        """Call it before the first step: one that a step makes for itself carries nothing over."""
        if "torch.optim" not in sys.modules:
            return
        found: dict[int, Any] = {}
        names: dict[int, list[Variable]] = {}
        for variable, value in callers_variables():
            if is_optimizer_or_scheduler(value):
                found[id(value)] = value
                names.setdefault(id(value), []).append(variable)
        saved = saved_ids() if found else ()
        self._suspects = []
        for key, value in found.items():
            if key in saved or any(str(variable) in not_saved for variable in names[key]):
                continue
            groups = getattr(getattr(value, "optimizer", value), "param_groups", ())
            if any(id(weight) in saved for group in groups for weight in group["params"]):
                name = min(map(str, names[key]), key=len)
                self._suspects.append((name, weakref.ref(value), getattr(value, "last_epoch", None)))

    def new_warnings(self) -> list[str]:
        stateful = [suspect for suspect in self._suspects if _has_state(suspect[1](), suspect[2])]
        self._suspects = [suspect for suspect in self._suspects if suspect not in stateful]
        return [
            f"{name} trains tracked weights but is not tracked, so a resume starts it anew and gives other "
            f"numbers. Add loop.track({name.rpartition('.')[2]}={name}), or list {name!r} in not_saved."
            for name, _, _ in stateful
        ]


def is_optimizer_or_scheduler(value: Any) -> bool:
    if (optim := sys.modules.get("torch.optim")) is None:
        return False
    classes = (optim.Optimizer, optim.lr_scheduler.LRScheduler, optim.lr_scheduler.ReduceLROnPlateau)
    return issubclass(type(value), classes)


def _has_state(value: Any, first_epoch: int | None) -> bool:
    if value is None:
        return False
    if first_epoch is not None:
        return bool(value.last_epoch != first_epoch)
    # SGD without momentum has none.
    states = getattr(value, "state", {}).values()
    return any(item is not None for state in states for item in state.values())
