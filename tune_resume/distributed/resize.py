"""Resuming on another number of ranks than the checkpoint was saved on."""

from collections import defaultdict
from typing import Any

from tune_resume.checkpoint.verify import Verified
from tune_resume.data.endless import Batches
from tune_resume.distributed.group import Group
from tune_resume.errors import StateMismatch
from tune_resume.log import logger
from tune_resume.state.format.ranks import RankFiles
from tune_resume.state.paths import is_under
from tune_resume.state.registry import handler_for_node
from tune_resume.state.rng import set_rng_state
from tune_resume.trial.source import StateSource

MAX_NAMED = 3  # of each tracked object


def refuse_if_weights_differ(verified: Verified, files: RankFiles, group: Group) -> None:
    """As they do between the stages of a pipeline. No other number of ranks would have them all."""
    differing = files.paths_that_differ()
    weights = {
        node["path"]: None
        for nodes in files.nodes_by_rank
        for node in nodes
        if node["path"] in differing and handler_for_node(node).is_weight(node)
    }
    if weights:
        saved_on = verified.manifest.world_size
        raise StateMismatch(
            f"{verified.source} was saved on {saved_on} ranks that hold different weights "
            f"({_some_of(list(weights))}), so it cannot be loaded on {group.size}. Nothing was loaded. "
            f"Run it on {saved_on} ranks."
        )


def finish(
    verified: Verified, files: RankFiles, source: StateSource, group: Group, own_generators: dict[str, Any]
) -> None:
    """Call it after the restore. `own_generators` is the state that this rank's setup left them in."""
    saved_on = verified.manifest.world_size
    if group.rank >= saved_on:  # with rank 0's, it would draw the same numbers
        set_rng_state(own_generators)
    walk = source.state.walk(source.roots())
    iterators = {
        node["path"]: obj for node, obj in zip(walk.nodes, walk.objects, strict=True) if type(obj) is Batches
    }
    for batches in iterators.values():
        batches.restart_epoch()  # the sampler that it saved deals the rows out to the old ranks
    if group.rank != 0:
        return

    inexact = ["the random numbers", "the batches and the sums of their gradients"]
    inexact += [f"{path}, which starts its epoch again" for path in iterators]
    per_rank = [
        path for path in files.paths_that_differ() if not is_under(path, ["<generators>", *iterators])
    ]
    if per_rank:
        fate = (
            "a new rank gets rank 0's" if group.size > saved_on else "that of the ranks that are gone is lost"
        )
        inexact.append(f"what each rank had of its own ({_some_of(per_rank)}), where {fate}")
    logger.warning(
        "%s was saved on %d ranks, and this run has %d. The weights and what the ranks had in common are "
        "back. These cannot be exact: %s.",
        verified.source.name,
        saved_on,
        group.size,
        "; ".join(inexact),
    )


def _some_of(paths: list[str]) -> str:
    """Every tracked object is named. A list's items count as the list."""
    by_object: dict[str, list[str]] = defaultdict(list)
    for path in dict.fromkeys(path.partition("[")[0] for path in paths):
        by_object[path.partition(".")[0]].append(path)
    named = []
    for name, parts in by_object.items():
        named += parts[:MAX_NAMED]
        if len(parts) > MAX_NAMED:
            named.append(f"{len(parts) - MAX_NAMED} more in {name}")
    return ", ".join(named)
