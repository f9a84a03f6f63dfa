"""A dataset is not saved, except for its random generators, a split's indices, and what training changed."""

from collections.abc import Iterator
from typing import Any

from tune_resume.state.arrays.base import Array
from tune_resume.state.format.document import Node
from tune_resume.state.handlers.attributes import get_attributes, set_attributes
from tune_resume.state.handlers.base import (
    BuildContext,
    Handler,
    Parts,
    PrepareContext,
    Registration,
    SaveContext,
    from_parts,
)
from tune_resume.state.handlers.dataset_inputs import Input
from tune_resume.state.handlers.objects import OBJECT
from tune_resume.state.handlers.process import LEFT_OUT
from tune_resume.state.handlers.sampling import sample_reachable
from tune_resume.state.names import ABSENT, class_name

_FILES = ":files"  # ends the key of the digest of an attribute's writable mapped files


def _has_state(obj: Any, context: SaveContext) -> bool:
    handler = context.handler_for(obj)
    return handler.is_rng or handler.is_dataset or (isinstance(obj, Iterator) and handler is not LEFT_OUT)


class DatasetHandler(Handler):
    is_dataset = True
    may_use_state_dict = True

    def refine(self, obj: Any, from_setup: bool, context: SaveContext) -> Handler:
        return self if from_setup else OBJECT

    def describe(self, obj: Any, node: Node, context: SaveContext) -> tuple[Parts, list[Array]]:
        inputs: dict[str, Input] = context.memo.setdefault(id(obj), {})
        is_subset = class_name(type(obj)) == "torch.utils.data.dataset:Subset"
        parts = {}
        for name, value in get_attributes(obj).items():
            is_split_indices = is_subset and name == "indices"
            if context.at_setup and not is_split_indices and context.is_saved(node, "." + name):
                reachable = sample_reachable([value], context)
                if not any(_has_state(item, context) for item in [value, *reachable]):
                    inputs[name] = Input(value, reachable, context)
                    node.setdefault("inputs", {})[name] = inputs[name].digest
                    if inputs[name].digest_of_files is not None:
                        node["inputs"][name + _FILES] = inputs[name].digest_of_files
            elif name in inputs and not (inputs[name].is_saved or inputs[name].is_unchanged(value, context)):
                inputs[name].start_saving()
            if name not in inputs or inputs[name].is_saved:
                parts["." + name] = value
            if name in inputs and inputs[name].is_saved:
                context.kept_out_of_pickles.update(inputs[name].held_by_code)
        return parts, []

    def prepare(self, context: PrepareContext) -> None:
        super().prepare(context)
        if context.live is ABSENT or not context.mode.expects_same_setup:
            return
        saved_setup, current_setup = context.setup_nodes()
        current_digests = current_setup.get("inputs", {})
        differing = [
            key.removesuffix(_FILES)
            for key, digest in saved_setup.get("inputs", {}).items()
            if current_digests.get(key, digest) != digest
        ]
        for name in dict.fromkeys(differing):
            if "." + name not in context.node["parts"]:
                context.add_warning(
                    f"{context.node['path']}.{name} is not what setup made before, and a dataset is not "
                    "saved, so training continues with different data. Seed its randomness, and sort sets "
                    "and lists of files."
                )

    def create(self, context: BuildContext) -> Any:
        if context.live is not ABSENT:
            # An attribute that was saved once must be in every later checkpoint too.
            for name, attribute in context.memo.get(id(context.live), {}).items():
                if "." + name in context.node["parts"]:
                    attribute.start_saving()
        return super().create(context)

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        set_attributes(obj, from_parts(parts))


REGISTRATIONS = [Registration(DatasetHandler("dataset"), class_names=["torch.Dataset", "keras.PyDataset"])]
