"""What `setup` built. Every checkpoint stores it, so that a restore can tell what training changed."""

from typing import Any

from tune_resume.checkpoint.manifest import FileEntry
from tune_resume.state.arrays.base import Array
from tune_resume.state.arrays.safetensors import fingerprint
from tune_resume.state.format.document import Node, to_compact_json
from tune_resume.state.registry import handler_for_node, library_of
from tune_resume.state.save.walk import Walk


class Baseline:
    def __init__(self, walk: Walk) -> None:
        self.walk = walk
        self._changed: set[int] = set()  # nodes whose arrays are known to differ, and are not hashed again
        for number, arrays in walk.arrays.items():
            walk.nodes[number]["hashes"] = [fingerprint(array, library_of(array)).hash for array in arrays]
        walk.arrays.clear()
        self.json = to_compact_json(walk.nodes)

    def release_unreachable(self, current: Walk) -> None:
        """Stop holding what training has dropped, or a replaced model would stay in memory."""
        for object_id in self.walk.numbers.keys() - current.numbers.keys():
            number = self.walk.numbers[object_id]
            if handler_for_node(self.walk.nodes[number]).releasable:
                del self.walk.numbers[object_id]
                self.walk.objects[number] = None
        packer = self.walk.packer
        still_rows = sum(count for node in current.nodes for _, _, count in node.get("origin_rows", ()))
        if still_rows < len(packer.rows):
            for object_id in packer.rows.keys() - current.packer.rows.keys() - current.numbers.keys():
                packer.row_objects[packer.rows.pop(object_id)] = None

    def replace(self, old: Any, new: Any) -> None:
        """A restore made `new` in place of `old`, so it now counts as what `setup` built."""
        if id(old) in self.walk.numbers:
            number = self.walk.numbers[id(new)] = self.walk.numbers.pop(id(old))
            self.walk.objects[number] = new

    def fingerprints_if_unchanged(self, node: Node, arrays: list[Array]) -> list[FileEntry] | None:
        """None unless the node's arrays still have the bytes that `setup` gave them."""
        origin = node.get("origin")
        if origin is None or origin in self._changed:
            return None
        at_setup = self.walk.nodes[origin]
        if node.get("shape") == at_setup.get("shape") and node.get("columns") == at_setup.get("columns"):
            fingerprints = [fingerprint(array, library_of(array)) for array in arrays]
            if [entry.hash for entry in fingerprints] == at_setup.get("hashes"):
                return fingerprints
        self._changed.add(origin)
        return None

    def forget_changes(self) -> None:
        """A restore may bring an array back to what `setup` built."""
        self._changed.clear()
