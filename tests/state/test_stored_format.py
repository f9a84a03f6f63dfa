"""A checkpoint of each released format opens for ever. Never write `format_1` again."""

import copy
import datetime
import random
from collections import deque
from pathlib import Path

import numpy as np
import torch

from tune_resume import load
from tune_resume.state.format.listing import list_contents
from tune_resume.storage.path import StoragePath

FORMAT_1 = StoragePath.at(Path(__file__).parent / "format_1")


def build():
    model = torch.nn.Linear(2, 1)
    torch.nn.init.ones_(model.weight), torch.nn.init.ones_(model.bias)
    opt = torch.optim.SGD(model.parameters(), 0.5, momentum=0.5)
    generators = {"own": random.Random(1), "rng": np.random.default_rng(1)}
    return {"model": model, "opt": opt, "buffer": deque(maxlen=400), "grid": np.zeros((2, 2)), **generators}


def train(roots):
    roots["model"](torch.ones(2)).backward()
    roots["opt"].step()
    roots["own"].random(), roots["rng"].random()
    states = [np.full(2, i, np.float32) for i in range(301)]
    roots["buffer"].extend((states[i], {"n": i, "text": str(i)}, states[i + 1]) for i in range(300))
    roots.update(row=roots["grid"][1], best=copy.deepcopy(roots["model"]), day=datetime.date(2020, 1, 2))
    roots["plain"] = {(1, "a"): np.float32(0.5), "odd": [float("inf"), 2**70, b"x", {1, 2}]}


def test_format_1_restores(trial):
    run, right = trial(build), build()
    train(right)
    run.restore(FORMAT_1)
    assert run["model"].weight.tolist() == run["best"].weight.tolist() == [[0.5, 0.5]]
    assert run["opt"].state[run["model"].bias]["momentum_buffer"].tolist() == [1]
    assert (run["own"].random(), run["rng"].random()) == (right["own"].random(), right["rng"].random())
    assert all(repr(run[name]) == repr(right[name]) for name in ("buffer", "plain", "day"))
    assert run["buffer"][0][2] is run["buffer"][1][0] and np.shares_memory(run["row"], run["grid"])


def test_format_1_loads_and_is_listed():
    load(FORMAT_1.path, best=(model := torch.nn.Linear(2, 1)))
    assert model.bias.tolist() == [0.5]
    assert list_contents(FORMAT_1)["opt.state[model.bias].momentum_buffer"].description == "float32 [1] = 1.0"
