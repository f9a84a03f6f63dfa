"""Look inside an object that is not saved, for state that it may hold after all."""

from typing import Any

from tune_resume.state import values
from tune_resume.state.handlers.base import SaveContext

SAMPLES_PER_OBJECT = 256
MAX_QUEUED = 2048


def children(obj: Any, context: SaveContext) -> list[Any]:
    return context.handler_for(obj).children(obj)


def sample_reachable(starts: list[Any], context: SaveContext) -> list[Any]:
    """`starts` and what they hold, except what is saved anyway. Long containers are only sampled."""
    found: list[Any] = []
    seen: set[int] = set()
    queue = list(starts)
    for obj in queue:  # the loop extends it
        if values.encode(obj) is not values.NOT_PLAIN:
            found.append(obj)
        elif id(obj) not in seen and not context.is_known(obj):
            seen.add(id(obj))
            found.append(obj)
            if len(queue) < MAX_QUEUED:
                held = children(obj, context)
                step = len(held) // SAMPLES_PER_OBJECT + 1
                queue += held[::step]
    return found
