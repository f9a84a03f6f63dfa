"""After a restore: find what still holds an object of `setup`'s that could only be replaced."""

import gc
import types
from typing import Any, NamedTuple

from tune_resume.state.handlers.in_place import other_references
from tune_resume.state.save.baseline import Baseline


class Replacement(NamedTuple):
    path: str
    old: list[Any]  # of one item, so that its references can be counted
    new: Any


def update_holders(replacements: list[Replacement], baseline: Baseline) -> list[str]:
    """Give closures the new objects. Returns a warning for each old one that something else holds."""
    for replacement in replacements:
        baseline.replace(replacement.old[0], replacement.new)
    held = [replacement for replacement in replacements if other_references(replacement.old)]
    if not held:
        return []
    _update_closures(held)
    if any(other_references(replacement.old) for replacement in held):
        gc.collect()  # garbage is no holder
    # The baseline also holds containers that exist only for a save, such as the result of `__getstate__`.
    in_baseline = list(map(id, gc.get_referents(*baseline.walk.objects)))
    return [
        f"{path} is a {type(new).__qualname__}, which cannot be restored in place, so it was replaced. "
        f"A variable or an object that is not saved still holds the old one. Reach it only as {path}, or "
        "call tune_resume.register for its class."
        for path, old, new in held
        if other_references(old)
        > in_baseline.count(id(old[0])) + _references_from_own_parts(old[0], baseline)
    ]


def _references_from_own_parts(obj: Any, baseline: Baseline) -> int:
    count, seen, queue = 0, {id(obj), *baseline.walk.numbers}, [obj]
    for holder in queue:  # the loop extends it
        for part in gc.get_referents(holder):
            count += part is obj
            if id(part) not in seen and not isinstance(part, (type, types.ModuleType, types.FunctionType)):
                seen.add(id(part))
                queue.append(part)
    return count


def _update_closures(replacements: list[Replacement]) -> None:
    new_by_id = {id(old[0]): new for _, old, new in replacements}
    for holder in gc.get_referrers(*(old[0] for _, old, _ in replacements)):
        if type(holder) is types.CellType:
            holder.cell_contents = new_by_id[id(holder.cell_contents)]
