"""Checks that the Trainer brought back the whole model. For a PEFT model it saves only the adapter."""

from pathlib import Path
from typing import Any

from tune_resume.errors import StateMismatch
from tune_resume.state.arrays.safetensors import fingerprint
from tune_resume.state.arrays.torch_arrays import TORCH


class WeightsCheck:
    def __init__(self) -> None:
        self._frozen_hashes: dict[str, str] = {}  # so that a large base model is read only once

    def describe(self, model: Any, world_size: int) -> dict[str, Any]:
        """The hash of each weight. Also the buffers, since a frozen batch norm's statistics still change."""
        # The Trainer saves no buffers of a PEFT model, and otherwise only rank 0's.
        buffers = _buffers(model) if hasattr(model, "peft_config") or world_size > 1 else {}
        return {
            "hashes": self._hashes(model),
            "buffers": {name: each.clone() for name, each in buffers.items()},
        }

    def restore(self, model: Any, saved: dict[str, Any], checkpoint: Path) -> None:
        hashes = self._hashes(model)
        differing = [
            name for name in hashes | saved["hashes"] if hashes.get(name) != saved["hashes"].get(name)
        ]
        if differing:
            raise StateMismatch(
                f"After the Trainer loaded {checkpoint}, {len(differing)} weights are not those of the saved "
                f"run, such as {differing[0]}. A frozen base model is not in the checkpoint: load the same "
                "one, or create ResumeCallback before one that is initialized at random."
            )
        for name, buffer in saved["buffers"].items():
            model.get_buffer(name).copy_(buffer)

    def _hashes(self, model: Any) -> dict[str, str]:
        hashes = {}
        for name, weight in model.named_parameters():
            if weight.is_meta:  # offloaded
                continue
            if weight.requires_grad:
                self._frozen_hashes.pop(name, None)
            hashes[name] = self._frozen_hashes.get(name) or fingerprint(weight.data, TORCH).hash
            if not weight.requires_grad:
                self._frozen_hashes[name] = hashes[name]
        return hashes


def _buffers(model: Any) -> dict[str, Any]:
    """Those that are part of its `state_dict`."""
    saved_names = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in saved_names}
