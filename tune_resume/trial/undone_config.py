"""Finds values of a new config that the user's own `load_checkpoint` sets back, as can happen under PBT."""

from typing import Any

from tune_resume.checkpoint.verify import Verified
from tune_resume.state import values
from tune_resume.state.format.document import Node, StateFiles, join, node_ref
from tune_resume.state.handlers.learning_rates import is_copy_of_rate
from tune_resume.trial.source import StateSource


def load_user_files_and_compare(source: StateSource, verified: Verified) -> list[str]:
    """Run the user's load code, and return a warning if it undid the new config.

    The values are not put back, since that code may have built other objects to match them.
    """
    assert verified.manifest.returned
    before = _plain_values(source.state.walk(source.roots()).nodes)
    source.load_user_files(verified.folder, verified.manifest.returned)
    after = _plain_values(source.state.walk(source.roots()).nodes)
    saved = _plain_values(StateFiles.of(verified).nodes)
    undone = [
        f"{path} from {values.decode(value)!r} back to {values.decode(saved[path])!r}"
        for path, value in before.items()
        if path in saved and path in after and after[path] == saved[path] != value
    ]
    if not undone:
        return []
    return [
        f"load_checkpoint undid the new config: it set {', '.join(undone)}. These are restored "
        "automatically, so remove them from load_checkpoint, or set them from self.config at its end."
    ]


def _plain_values(nodes: list[Node]) -> dict[str, Any]:
    """The encoded numbers, strings and the like, by path."""
    found = {}
    for node in nodes:
        for label, value in node["parts"].items():
            path = join(node["path"], label)
            if node_ref(value) is None and not is_copy_of_rate(path) and not path.startswith("<generators>"):
                found[path] = value
    return found
