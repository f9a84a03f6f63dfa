"""Random nested values come back with the same types, contents, order and sharing."""

import dataclasses
import io
import random
import struct
import types
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch

from tune_resume.state.format.listing import list_contents

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(eq=False)
class Box:
    item: object
    other: object = None


class Maker:
    def __init__(self, seed):
        self.rng, self.mutable = random.Random(seed), []

    def key(self):
        r = self.rng
        n = r.randrange(-50, 50)
        return r.choice([n, str(n), f"a.b[{n}]", f"{n}:key", "", (n, "x"), n / 4, None, b"k", frozenset({n})])

    def leaf(self):
        r = self.rng
        shape = r.choice([(), (0,), (2,), (2, 3)])
        array = np.array(np.random.default_rng(r.getrandbits(32)).random(shape) * 100)
        makers = [
            self.key,
            lambda: r.choice([True, 2**80, -0.0, float("nan"), float("-inf"), 1j, "\ud800é", ..., int, len]),
            lambda: r.choice([range(3), slice(1, None), Path("a/b"), np.dtype("i2"), torch.half, b"x" * 300]),
            lambda: r.choice([np.float16, np.uint8, np.bool_, np.complex64, np.str_])(r.randrange(9)),
            lambda: self.shared(array.astype(r.choice(["f4", "i8", "?", "c16", ">i2", "U4"]))),
            lambda: self.shared(
                torch.tensor(array).to(r.choice([torch.bfloat16, torch.int32, torch.cfloat]))
            ),
            lambda: "\ud800" * r.choice([1, 5000]),
            lambda: r.choice(self.mutable) if self.mutable else None,
        ]
        return r.choice(makers)()

    def shared(self, value):
        self.mutable.append(value)
        return value

    def value(self, depth):
        r = self.rng
        if depth <= 0:
            return self.leaf()
        count = r.choice([0, 1, 2, 3, 3, 300 if depth == 2 else 4])
        items = (self.value(depth - r.choice([1, 1, 2])) for _ in range(count))
        cls = r.choice(
            [list, deque, dict, OrderedDict, defaultdict, Counter, Box, types.SimpleNamespace, 0, 1, 2]
        )
        if cls in (0, 1, 2):
            if cls == 0:
                return self.shared({self.key() for _ in range(count)})
            return tuple(items) if cls == 1 else Pair(self.value(depth - 1), self.leaf())
        # Shared before it is filled, so that cycles come up.
        made = self.shared(Box(None) if cls is Box else defaultdict(list) if cls is defaultdict else cls())
        for index, item in enumerate(items):
            if isinstance(made, dict):
                made[self.key() if count < 9 else (index, self.key())] = item
            elif cls in (list, deque):
                made.append(item)
            else:
                setattr(made, "item" if index else "other", item)
        return made

    def change(self):
        """As training would: in place, and by moving things about."""
        for held in self.rng.sample(self.mutable, min(6, len(self.mutable))):
            if isinstance(held, (list, deque)):
                held.insert(0, self.value(1))
            elif isinstance(held, dict) and held:
                held[self.key()] = held.pop(next(iter(held)))
            elif isinstance(held, Box):
                held.item, held.other = held.other, held.item
            elif isinstance(held, (np.ndarray, torch.Tensor)):
                held[...] = 1


def outline(top):
    """A flat list that is equal for two values only if their types, contents, order and sharing are."""
    seen, lines, stack = {}, [], [top]
    while stack:
        value = stack.pop()
        lines.append(type(value))
        if isinstance(value, (list, deque, dict, set, Box, types.SimpleNamespace, np.ndarray, torch.Tensor)):
            if id(value) in seen:
                lines.append(seen[id(value)])
                continue
            seen[id(value)] = len(seen)
        if isinstance(value, (Box, types.SimpleNamespace, dict)):
            pairs = (value if isinstance(value, dict) else vars(value)).items()
            lines += [len(pairs), getattr(value, "default_factory", None)]
            stack += [part for pair in pairs for part in pair]
        elif isinstance(value, (list, deque, tuple)):
            lines.append(len(value))
            stack += value
        elif isinstance(value, set):
            lines.append(sorted(map(repr, value)))
        elif isinstance(value, (np.ndarray, torch.Tensor)):
            lines.append((value.dtype, tuple(value.shape), value.tolist()))
        else:
            lines.append(struct.pack("d", value) if type(value) is float else repr(value))
    return lines


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 1500), marks=pytest.mark.soak)])
def test_nested_values_come_back(trial, seeds):
    for seed in seeds:
        makers = [Maker(seed), Maker(seed)]
        first, second = (trial(lambda m=m: {"a": m.value(3), "b": m.value(2)}) for m in makers)
        makers[0].change()
        first.roots["late"] = makers[0].value(3)
        before = outline(first.roots)
        saved = first.save()
        assert outline(first.roots) == before, f"seed {seed}: saving changed the values"
        second.restore(saved)
        assert outline(second.roots) == before, f"seed {seed}"
        assert list_contents(second.save()) == list_contents(saved), f"seed {seed}"


def test_a_pickled_object_keeps_the_class_that_the_script_defines(trial):
    def setup():  # as each run of a script defines its classes again
        return {"Move": type("Move", (str,), {"__module__": "__main__"})}

    first, second = trial(setup), trial(setup)
    first.roots["last"] = first["Move"]("e4")
    second.restore(first.save())
    assert second["last"] == "e4" and type(second["last"]) is second["Move"]


class City:
    def __init__(self, name):
        self.name, self.roads, self.near = name, {}, set()

    def __hash__(self):
        return hash(self.name)


def test_keys_in_a_cycle_are_hashed_once_they_are_whole(trial):
    first, second = trial(dict), trial(dict)
    a, b = first.roots["cities"] = City("a"), City("b")
    a.roads[b], b.roads[a], a.near, b.near = 1, 2, {b}, {a}
    second.restore(first.save())
    a, b = second["cities"]
    assert (a.roads[b], b.roads[a], b in a.near, a in b.near) == (1, 2, True, True)


def test_bytes_in_memory_are_not_taken_for_a_file(trial):
    first, second = (trial(lambda: {"best": io.BytesIO()}) for _ in range(2))
    first["best"].write(b"weights")
    second.restore(first.save())
    assert second["best"].getvalue() == b"weights"
