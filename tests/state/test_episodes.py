"""A replay buffer that is kept as episodes is stored as a few arrays, and comes back as it was."""

import argparse
import random
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from tune_resume import load


@dataclass
class Game:
    observations: list
    actions: list


class Pickled:
    def __init__(self, held):
        self.held = held

    def __reduce__(self):
        return Pickled, (self.held,)


def transitions(length, rng):
    states = [np.float32([rng.random(), 1]) for _ in range(length + 1)]
    return [(states[i], rng.randrange(4), rng.random(), states[i + 1]) for i in range(length)]


def document_size(checkpoint):
    return Path(checkpoint.path, "tune_resume/state.json").stat().st_size


def empty_buffer():
    return {"buffer": []}


EPISODES = {
    "list": lambda steps: steps,
    "deque": lambda steps: deque(steps, 500),
    "object": lambda steps: Game([step[0] for step in steps], [step[1] for step in steps]),
    "dict": lambda steps: {"steps": steps, "return": len(steps)},
    "tuple": lambda steps: (steps, "won"),
}


@pytest.mark.parametrize("episode", EPISODES.values(), ids=EPISODES)
@pytest.mark.parametrize(("count", "lengths"), [(260, (8, 14)), (20, (40, 120))])
def test_episodes_become_a_few_arrays(trial, episode, count, lengths):
    first, second, rng = trial(empty_buffer), trial(empty_buffer), random.Random(0)
    first["buffer"].extend(episode(transitions(rng.randint(*lengths), rng)) for _ in range(count))
    saved, live = first.save(), second["buffer"]
    assert document_size(saved) < 6000
    second.restore(saved)
    with np.printoptions(formatter={"float_kind": str}):
        assert second["buffer"] is live and repr(live) == repr(first["buffer"])


@pytest.mark.parametrize("count", [30, 300])
def test_episodes_stay_shared_with_whatever_else_holds_them(trial, count):
    def setup():
        return {"scores": [], "pickled": None, "buffer": []}

    first, second, rng = trial(setup), trial(setup), random.Random(0)
    buffer = first["buffer"]
    first["scores"].extend(range(300))  # a long container with no mutable items
    buffer.extend(transitions(40, rng) for _ in range(count))
    buffer += [buffer[0], [], [1, "a", None] * 5, deque(range(9))]
    buffer[1].append(buffer[1])
    buffer[2].append(buffer)
    first.roots.update(current=buffer[3], best=buffer[4][0][0], pickled=Pickled(buffer[5]))
    second.restore(first.save())

    buffer = second["buffer"]
    assert buffer[count] is buffer[0] and buffer[1][-1] is buffer[1] and buffer[2][-1] is buffer
    assert buffer[-3:] == [[], [1, "a", None] * 5, deque(range(9))] and buffer[-1].maxlen is None
    assert second["current"] is buffer[3] and second["best"] is buffer[4][0][0]
    assert second["pickled"].held is buffer[5] and buffer[6][0][3] is buffer[6][1][0]
    assert [step[1:3] for step in buffer[5]] == [step[1:3] for step in first["buffer"][5]]


def test_lists_that_setup_built_are_still_filled_in_place(trial):
    def setup():
        return {"few": [[0.0] * 100 for _ in range(20)], "many": [[0.0] * 10 for _ in range(300)]}

    first, second = trial(setup), trial(setup)
    first["few"][3][0] = first["many"][3][0] = 1.0
    first["many"].insert(0, [2.0] * 10)
    held = second["few"][3], second["many"][3]
    second.restore(first.save())
    assert second.roots == first.roots
    assert second["few"][3] is held[0] and second["many"][4] is held[1]


def test_not_saved_still_reaches_into_a_short_list(trial):
    first, second = (trial(empty_buffer, not_saved=["buffer[0].cache"]) for _ in range(2))
    first["buffer"].extend(argparse.Namespace(steps=list(range(200)), cache=1) for _ in range(10))
    second.restore(first.save())
    assert [hasattr(item, "cache") for item in second["buffer"][:2]] == [False, True]


def test_load_needs_no_pickle_for_episodes_of_tensors(trial):
    run = trial(empty_buffer)
    run["buffer"].extend(deque(torch.full((2,), 100 * i + j) for j in range(100)) for i in range(11))
    load(run.save().path, buffer=(loaded := []))
    assert [[step[0].item() for step in episode] for episode in loaded] == np.arange(1100).reshape(
        11, -1
    ).tolist()
