"""Give each batch random numbers of its own, so that it does not depend on the batches before it."""

import ctypes
import random
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import xxhash

T = TypeVar("T")
_MT19937_STATE = ctypes.c_uint32 * 625  # 624 words, then the position in them
_ANY_KEY: Any = [1] * 624


class GlobalGenerator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]
    seed: Callable[[int], Any]


def _numpy_words() -> memoryview | None:
    """The memory of NumPy's global generator. None if the user has put another algorithm there."""
    bit_generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(bit_generator) is not np.random.MT19937:
        return None
    return memoryview(_MT19937_STATE.from_address(bit_generator.ctypes.state_address)).cast("B")


def _get_numpy_state() -> Any:
    """As `np.random.get_state`, whose round trip takes as long as loading a small batch.

    It may advance the generator, so set the state afterwards.
    """
    words = _numpy_words()
    if words is None:
        return np.random.get_state(legacy=False)
    saved = bytes(words)
    # NumPy makes normal numbers in pairs. If one is left over, it comes without a new draw.
    normal = np.random.standard_normal()
    return (saved, 1, normal) if bytes(words) == saved else (saved, 0, 0.0)


def _set_numpy_state(state: Any) -> None:
    words = _numpy_words()
    if words is None:
        np.random.set_state(state)
    else:
        saved, has_normal, normal = state
        np.random.set_state(("MT19937", _ANY_KEY, 0, has_normal, normal))
        words[:] = saved


def _torch_generator() -> Any:
    return sys.modules["torch"].default_generator


# The three use one algorithm, so equal seeds would give them related numbers.
_GLOBAL_GENERATORS = {
    "random": GlobalGenerator(random.getstate, random.setstate, random.seed),
    "numpy": GlobalGenerator(_get_numpy_state, _set_numpy_state, lambda seed: np.random.seed(seed ^ 1)),
    "torch": GlobalGenerator(
        lambda: _torch_generator().get_state(),
        lambda state: _torch_generator().set_state(state),
        lambda seed: _torch_generator().manual_seed(seed),
    ),
}


def imported_libraries() -> list[str]:
    return [name for name in _GLOBAL_GENERATORS if name in sys.modules]


def derive_seed(*keys: int | str) -> int:
    """A 32-bit seed, which is all that the global generators of NumPy and torch take in."""
    return xxhash.xxh32_intdigest(repr(keys).encode())


def seed_globals(seed: int) -> None:
    for name in imported_libraries():
        _GLOBAL_GENERATORS[name].seed(seed)


def call_seeded(seed: int, function: Callable[[], T], libraries: Iterable[str] | None = None) -> T:
    """Call it with the libraries' global CPU generators seeded, and then put them back as they were."""
    names = imported_libraries() if libraries is None else libraries
    states = [(_GLOBAL_GENERATORS[name], _GLOBAL_GENERATORS[name].get_state()) for name in names]
    try:
        for generator, _ in states:
            generator.seed(seed)
        return function()
    finally:
        for generator, state in states:
            generator.set_state(state)


def call_and_find_draws(seed: int, function: Callable[[], T]) -> tuple[T, list[str]]:
    """As `call_seeded`. Also returns the libraries whose global generator the function drew from."""

    def next_numbers() -> dict[str, float]:
        numbers = {"random": random.random(), "numpy": np.random.random()}
        if torch := sys.modules.get("torch"):
            numbers["torch"] = torch.rand((), dtype=torch.float64, device="cpu").item()
        return numbers

    def call() -> tuple[T, list[str]]:
        untouched = next_numbers()
        seed_globals(seed)
        value = function()
        after = next_numbers()
        return value, [name for name in untouched if after[name] != untouched[name]]

    return call_seeded(seed, call)


def reseed(generator: Any, seed: int) -> None:
    """Seed a generator object of Python's, NumPy's or torch's in place."""
    if isinstance(generator, np.random.Generator):
        generator = generator.bit_generator
    if isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed).state
    elif hasattr(generator, "manual_seed"):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)
