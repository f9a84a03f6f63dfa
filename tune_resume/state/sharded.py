"""A `LiveState` for one of several ranks, which saves its own shard of each `DTensor`."""

from collections import Counter
from typing import Any

from tune_resume.state.handlers.torch_shards import DTENSOR_CLASSES, describe_layout
from tune_resume.state.handlers.torch_tensors import SHARD
from tune_resume.state.save.overrides import Overrides
from tune_resume.state.save.walk import Walk
from tune_resume.state.tracker import LiveState


class ShardedState(LiveState):
    def _walk(
        self,
        roots: dict[str, Any],
        rng_state: dict[str, Any],
        setup: Walk | None,
        overrides: Overrides | None = None,
    ) -> Walk:
        overrides = overrides or self._overrides
        for name in DTENSOR_CLASSES:
            overrides.by_class.setdefault(name, SHARD)
        walk = super()._walk(roots, rng_state, setup, overrides)
        # The shards are left out of the walk after `setup`: whether training changed a tensor is a
        # question about all of its shards, so each counts as changed.
        if setup is not None:
            _add_shards(walk)
        return walk


def _add_shards(walk: Walk) -> None:
    sharded = {number: walk.objects[number] for number, node in enumerate(walk.nodes) if "shard" in node}
    # A device mesh belongs to its process, so a restore takes it from a tensor that `setup` built.
    from_setup: dict[tuple[Any, ...], int] = {}
    for number, tensor in sharded.items():
        if "origin" in walk.nodes[number]:
            for key in _closest_first(tensor):
                from_setup.setdefault(key, number)

    times_named: Counter[str] = Counter()
    for number, tensor in sharded.items():
        node, path = walk.nodes[number], walk.nodes[number]["path"]
        # Ranks on different meshes may give one name to different tensors.
        node["shard"]["tensor"] = f"{path}@{int(tensor.device_mesh.mesh.min())}.{times_named[path]}"
        times_named[path] += 1
        if (local := tensor.detach().to_local()).numel():
            walk.arrays[number] = [local]
        like = next((from_setup[key] for key in _closest_first(tensor) if key in from_setup), None)
        if layout := None if like is None else describe_layout(tensor, sharded[like]):
            node["shard"].update(layout, like=like)
        elif "origin" not in node:
            walk.refusals[path] = (
                "is a DTensor that a step made, laid out like none that was tracked before the first step. "
                "Make it before loop.steps(), and change it in place"
            )


def _closest_first(tensor: Any) -> list[tuple[Any, ...]]:
    mesh, placements = tensor.device_mesh, tuple(tensor.placements)
    return [(mesh, placements, tuple(tensor.shape)), (mesh, placements), (mesh,)]
