"""The global random generators of Python, NumPy, torch, CUDA and Keras."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tune_resume.state import gradients
from tune_resume.state.imports import ImportHook


def seed_everything(seed: int) -> None:
    """Imports no framework. If torch is imported later, such as inside `setup`, it is seeded then."""
    seed %= 2**32
    if tensorflow := sys.modules.get("tensorflow"):
        tensorflow.random.set_seed(seed)
    if "keras" in sys.modules:
        _keras_globals().set_global_attribute(_KERAS_GENERATOR, None)  # Keras reseeds it from Python's
    random.seed(seed)
    np.random.seed(seed)
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _SeedTorchOnImport)]
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
    else:
        sys.meta_path.insert(0, _SeedTorchOnImport(seed))


class _SeedTorchOnImport(ImportHook):
    def __init__(self, seed: int) -> None:
        super().__init__("torch", self._seed_after_import)
        self._seed = seed

    @contextmanager
    def _seed_after_import(self) -> Iterator[None]:
        # Importing torch draws from Python's generator. Undo that, so that the numbers do not depend on
        # whether torch was imported already.
        before = random.getstate()
        yield
        random.setstate(before)
        sys.modules["torch"].manual_seed(self._seed)
        gradients.install_optimizer_hook()


_KERAS_GENERATOR = "global_seed_generator"


def _keras_globals() -> Any:
    return sys.modules["keras.src.backend.common.global_state"]


def is_global_generator(obj: object) -> bool:
    """Whether it is the one behind the functions of `random` or of `np.random`."""
    return obj is random._inst or obj is np.random.mtrand._rand


def get_rng_state() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    state = {
        "python": [version, np.array(words, np.uint32), gauss],
        "numpy": np.random.get_state(legacy=False),
    }
    if torch := sys.modules.get("torch"):
        state["torch"] = torch.get_rng_state()
        if torch.cuda.is_initialized():
            state["cuda"] = torch.cuda.get_rng_state_all()
    if "keras" in sys.modules and (generator := _keras_globals().get_global_attribute(_KERAS_GENERATOR)):
        state["keras"] = np.array(generator.state.numpy())
    return state


def end_step() -> None:
    """Reseed the hidden generator of cuDNN's RNN dropout. Call this after every step.

    Setting CUDA's state reseeds it, and a save or a restore does that. Unless every step does too, the
    numbers depend on which steps were saved.
    """
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.set_rng_state_all(torch.cuda.get_rng_state_all())


def move_cuda_generators(state: dict[str, Any], moves: dict[str, str]) -> None:
    """Where training moves from one GPU to another, give the new one the old one's generator."""
    saved = list(state.get("cuda", ()))
    for old, new in moves.items():
        if saved and old.startswith("cuda:") and new.startswith("cuda:"):
            generator, index = saved[int(old.removeprefix("cuda:"))], int(new.removeprefix("cuda:"))
            state["cuda"] += [generator] * (index + 1 - len(state["cuda"]))
            state["cuda"][index] = generator


def set_rng_state(state: dict[str, Any]) -> None:
    if "keras" in state:
        import keras

        generator = keras.random.SeedGenerator(0)
        generator.state.assign(state["keras"])
        _keras_globals().set_global_attribute(_KERAS_GENERATOR, generator)
    elif "keras" in sys.modules:
        _keras_globals().set_global_attribute(_KERAS_GENERATOR, None)
    if "torch" in state:
        import torch

        torch.set_rng_state(state["torch"])
        if "cuda" in state and torch.cuda.is_available():
            torch.cuda.init()  # or torch's deferred seeding would later overwrite this state
            torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(state["numpy"])
