"""Free the last trial's weights in a reused worker, before the next trial allocates its own.

Reference cycles keep them until Python's next full collection, and a GPU that is out of memory asks for none.
"""

import gc
import weakref
from typing import Any

from tune_resume.state.registry import handler_for_node
from tune_resume.state.save.walk import Walk

_weights: list[weakref.ref[Any]] = []


def watch_weights(setup: Walk) -> None:
    """Note the models, and the tensors on devices, that this process's newest `setup` built."""
    _weights[:] = [
        weakref.ref(obj)
        for node, obj in zip(setup.nodes, setup.objects, strict=True)
        if type(obj).__weakrefoffset__
        and (handler_for_node(node).is_model or "in_model" in node or node.get("device", "cpu") != "cpu")
    ]


def free_last_weights() -> None:
    """Collects only if it has to, since with torch imported a collection outlasts a short step."""
    if any(weight() is not None for weight in _weights):
        gc.collect()
