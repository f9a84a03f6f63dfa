"""Choose the device for each restored tensor, where the live objects are not on the saved devices."""

from collections import defaultdict

from tune_resume.state.arrays.torch_devices import DeviceChoice
from tune_resume.state.format.document import Node
from tune_resume.state.restore.columns import all_columns
from tune_resume.state.restore.plan import Plan


class Devices:
    """What has a live partner takes its device. What training made follows the rest of its device."""

    def __init__(self, plan: Plan) -> None:
        self._by_node: dict[int, dict[str, str]] = {}
        destinations: dict[str, set[str]] = defaultdict(set)
        for number in plan.live:
            node = plan.nodes[number]
            saved = _devices_of(node)
            # A dataset's input has no node that shows where it is now.
            if len(saved) != 1 or _training_moved(node, plan) or number in plan.inputs.keeps_live:
                continue
            live = _devices_of(plan.policy.current_node(number))
            if len(live) == 1:
                (old,), (new,) = saved, live
                destinations[old].add(new)
                if old != new:
                    self._by_node[number] = {old: new}
        # Nothing follows from the CPU: a run on a GPU also keeps tensors there, such as Adam's step counts.
        self.moves = {old: min(new) for old, new in destinations.items() if old != "cpu" and old not in new}

    def choice_for(self, number: int) -> DeviceChoice:
        moves = self.moves | self._by_node.get(number, {})
        return lambda saved: moves.get(saved, saved)


def _devices_of(node: Node) -> set[str]:
    if "columns" in node:
        return {column["device"] for column in all_columns(node["columns"]) if "device" in column}
    return {node["device"]} if "device" in node else set()


def _training_moved(node: Node, plan: Plan) -> bool:
    """A resume repeats such a move. `load` does not."""
    if plan.policy.keeps_live_arrays or "origin" not in node:
        return False
    return _devices_of(plan.policy.saved_setup[node["origin"]]) != _devices_of(node)
