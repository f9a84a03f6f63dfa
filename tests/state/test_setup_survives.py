"""A restore never breaks or strands what `setup` built."""

import array
import copyreg
import ctypes
import itertools
import multiprocessing
import os
import sqlite3
import threading
import weakref
from collections import deque
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tune_resume import Loop, UnsavableState, load, register
from tune_resume.state.handlers.registered import REGISTERED
from tune_resume.state.registry import REGISTRY


@pytest.fixture(autouse=True)
def no_registration_stays():
    yield
    REGISTERED.functions.clear()
    REGISTRY._cached_lookup.cache_clear()


@pytest.fixture
def resumes(trial, caplog):
    """Resume twice in a row, and compare each step with a straight run's. Returns the last trial."""

    def check(setup, step, **options):
        straight = trial(setup, **options)
        expected = [step(straight.roots) for _ in range(6)]
        found, saved = [], None
        for _ in range(3):
            run = trial(setup, **options)
            if saved:
                assert run.restore(saved) == []
            found += [step(run.roots), step(run.roots)]
            saved = run.save()
        assert found == expected and expected[0] != expected[-1]
        return run

    return check


# What can only be pickled


class Tagged(np.ndarray):
    pass


class Reduced:
    def __init__(self, count=0):
        self.count = count

    def __reduce__(self):
        return Reduced, (self.count,)


class KnowsItself(Reduced):
    def __init__(self, count=0):
        self.count, self.me = count, self

    def __reduce__(self):
        return KnowsItself, (self.count,)


def add_to_first(items):
    items[0] += 1
    return float(items[0])


def add_to_count(obj):
    getattr(obj, "me", obj).count += 1
    return obj.count


PICKLED = {
    "array": (lambda: array.array("d", [0]), add_to_first),
    "growing array": (lambda: array.array("d"), lambda items: items.append(1) or len(items)),
    "ndarray subclass": (lambda: np.zeros(2).view(Tagged), add_to_first),
    "masked array": (lambda: np.ma.array([0.0, 0.0], mask=[0, 1]), add_to_first),
    "__reduce__": (Reduced, add_to_count),
}
ONLY_REPLACED = {"count": (itertools.count, next), "self-reference": (KnowsItself, add_to_count)}


@pytest.mark.parametrize("case", PICKLED | ONLY_REPLACED)
def test_a_closure_and_an_attribute_share_a_pickled_object_after_a_restore(resumes, case):
    make, advance = (PICKLED | ONLY_REPLACED)[case]

    def setup():
        obj = make()
        return {"obj": obj, "advance": lambda: advance(obj)}

    resumes(setup, lambda roots: (roots["advance"](), advance(roots["obj"])))


@pytest.mark.parametrize("case", PICKLED)
def test_a_pickled_object_is_restored_in_place(trial, case):
    make, advance = PICKLED[case]
    first, second = (trial(lambda: {"obj": make()}) for _ in range(2))
    held = second["obj"]
    advance(first["obj"])
    assert second.restore(first.save()) == []
    assert second["obj"] is held and advance(held) == 2


def test_a_method_follows_its_replaced_object(resumes):
    def setup():
        numbers = itertools.count()
        return {
            "numbers": numbers,
            "next": numbers.__next__,
            "method": (obj := KnowsItself()).__reduce__,
            "obj": obj,
        }

    def step(roots):
        return roots["next"](), next(roots["numbers"]), add_to_count(roots["obj"]), roots["method"]()[1]

    resumes(setup, step)


def test_a_replaced_object_that_a_variable_still_holds_is_named(trial):
    first, second = (trial(lambda: {"ids": itertools.count()}) for _ in range(2))
    next(first["ids"])
    held = second["ids"]
    (warning,) = second.restore(first.save())
    assert warning.startswith("ids is a count") and "still holds the old one" in warning
    assert (next(held), next(second["ids"])) == (0, 1)


def test_a_shared_constant_is_not_written_over(trial):
    half, third = Fraction(1, 2), Fraction(1, 3)
    second = trial(lambda: {"share": third})
    second.restore(trial(lambda: {"share": half}).save())
    assert second["share"] == half and str(third) == "1/3"


# copyreg and state_dict

POSITIONS = {}  # stands for a C library's own memory


class Native:
    def __init__(self, position=0):
        self.key = max(POSITIONS, default=0) + 1
        POSITIONS[self.key] = position

    def __del__(self):
        del POSITIONS[self.key]

    def advance(self):
        POSITIONS[self.key] += 1
        return POSITIONS[self.key]


copyreg.pickle(Native, lambda native: (Native, (POSITIONS[native.key],)))


def test_copyreg_is_honoured_in_place(tmp_path):
    found = []
    for steps in (2, 4):
        native = Native()
        found += [native.advance() for _ in Loop(tmp_path, native=native).steps(steps)]
    assert found == [1, 2, 3, 4]


class Cursor:
    def __init__(self, lazy=False):
        self.seen, self.rows = [], None if lazy else (row for row in range(99))

    def take(self):
        self.rows = self.rows or (row for row in range(len(self.seen), 99))
        self.seen.append(next(self.rows))
        return list(self.seen)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen.clear()
        self.seen.extend(state["seen"])
        self.rows = None


class Agent:
    """Its `state_dict` has only the weights."""

    def __init__(self, lazy):
        self.weights, self.steps, self.cursor = np.zeros(1), 0, Cursor(lazy)

    def step(self):
        self.steps += 1
        return self.steps, self.cursor.take()

    def state_dict(self):
        return {"weights": self.weights}

    def load_state_dict(self, state):
        self.weights = state["weights"]


@pytest.mark.parametrize("lazy", [False, True])
def test_state_dict_is_used_only_by_the_nearest_holder_of_what_cannot_be_saved(resumes, lazy):
    run = resumes(lambda: {"agent": Agent(lazy)}, lambda roots: roots["agent"].step())
    load(run.save().path, agent=(agent := Agent(lazy)))
    assert agent.step() == (7, list(range(7)))


def test_a_class_with_its_own_save_checkpoint_is_still_walked(trial):
    def setup():
        agent = Agent(lazy=True)
        agent.stream = (x for x in "ab")
        return {"agent": agent}

    first, second = (trial(setup, strict=False) for _ in range(2))
    first["agent"].steps = 5
    second.restore(first.save())
    assert second["agent"].steps == 5


# __getstate__


class Normalizer:
    """Leaves out what it wraps, and expects the caller to put it back after unpickling."""

    def __init__(self):
        self.env, self.returns, self.count = SimpleNamespace(time=0), np.zeros(1), 0
        self.lock, self.table = threading.Lock(), {"stream": (x for x in itertools.repeat(1))}

    def step(self):
        with self.lock:
            self.env.time += next(self.table["stream"])
        self.returns, self.count = self.returns + self.env.time, self.count + 1
        return self.returns.item(), self.count

    def __getstate__(self):
        return {"count": self.count}

    def __setstate__(self, state):
        vars(self).update(state)
        self.env = None
        self.lock = None


class BlanksInState(Normalizer):
    def __getstate__(self):
        return {"count": self.count, "env": None}

    def __setstate__(self, state):
        self.__dict__ = state


@pytest.mark.parametrize("cls", [Normalizer, BlanksInState])
def test_a_part_that_setstate_would_clear_is_saved_with_the_other_omitted_ones(resumes, cls):
    resumes(lambda: {"env": cls()}, lambda roots: roots["env"].step())


class Database:
    def __init__(self):
        self.connection, self.cache, self.count = sqlite3.connect(":memory:"), None, 0

    def step(self):
        self.count += self.connection.execute("select 1").fetchone()[0]
        self.cache = np.zeros(9)
        return self.count

    def __getstate__(self):
        return {"count": self.count}

    def __setstate__(self, state):
        self.count, self.connection = state["count"], None


def test_a_cleared_part_that_cannot_be_saved_is_put_back_and_named(resumes, caplog):
    resumes(lambda: {"db": Database()}, lambda roots: roots["db"].step())
    assert "db.connection is left out by __getstate__" in caplog.text


class Replays:
    def __init__(self):
        self.rng, self.count = np.random.default_rng(0), 0

    def step(self):
        self.count += 1
        return self.rng.random()

    def __getstate__(self):
        return {"count": self.count}

    def __setstate__(self, state):
        for _ in range(state["count"]):
            self.step()


def test_a_setstate_that_clears_nothing_is_the_whole_restore(resumes):
    resumes(lambda: {"obj": Replays()}, lambda roots: roots["obj"].step())


EzPickle = type("EzPickle", (), {"__module__": "gymnasium.utils", "__getstate__": lambda self: {}})


class Emulated(EzPickle):
    def __init__(self):
        self.emulator, self.frames = ctypes.pointer(ctypes.c_int(0)), 0

    def step(self):
        self.emulator[0] += 2
        self.frames += 1
        return self.emulator[0], self.frames

    def __getstate__(self):
        return {"memory": self.emulator[0]}

    def __setstate__(self, state):
        self.emulator[0] = state["memory"]


def test_a_subclass_of_a_library_base_keeps_its_own_getstate(resumes):
    resumes(lambda: {"env": Emulated()}, lambda roots: roots["env"].step())


# Handles


def test_pipes_descriptors_and_pids_stay_the_new_processs_own(trial):
    def setup():
        ours, theirs = multiprocessing.Pipe()
        worker = SimpleNamespace(pid=next(numbers), seed=next(numbers))
        return {"pipes": [ours, theirs], "log_fd": next(numbers), "me": next(pids), "worker": worker}

    numbers, pids = itertools.count(), iter([1, os.getpid()])
    first, second = trial(setup), trial(setup)
    descriptors = [pipe.fileno() for pipe in second["pipes"]]
    assert second.restore(first.save()) == ["worker.seed keeps the checkpoint's 1; setup now gives 4."]
    assert [pipe.fileno() for pipe in second["pipes"]] == descriptors
    assert (second["worker"].pid, second["log_fd"], second["me"]) == (3, 5, os.getpid())


# Long containers

ITEMS = {
    "arrays": (lambda: np.zeros(2), add_to_first),
    "tensors": (lambda: torch.zeros(2), add_to_first),
    "lists": (lambda: [0], add_to_first),
    "objects": (lambda: SimpleNamespace(count=0), add_to_count),
}


@pytest.mark.parametrize("case", ITEMS)
def test_setups_items_of_a_long_dict_are_restored_in_place(resumes, case):
    make, advance = ITEMS[case]

    def setup():
        ema = {f"layer{n}": make() for n in range(256)}
        shadows = list(ema.values())
        return {"ema": ema, "update": lambda: [advance(item) for item in shadows]}

    resumes(setup, lambda roots: (roots["update"](), advance(roots["ema"]["layer9"])))


def test_items_are_followed_when_training_moves_replaces_or_picks_them_out(resumes):
    def setup():
        items = [np.full(1, n) for n in range(300)]
        held = list(items)
        return {"items": items, "held": lambda: held, "best": None}

    def step(roots):
        items = roots["items"]
        items.reverse()
        roots["best"], items[5] = items[7], items[5] + 1000
        for item in items[:100]:
            item += 1
        roots["best"] += 1
        dropped = {id(item) for item in roots["held"]()} - set(map(id, items))
        return [item[0] for item in items + roots["held"]() if id(item) not in dropped]

    resumes(setup, step)


def test_a_dict_whose_keys_come_in_another_order_is_not_filled_by_position(trial):
    first = trial(lambda: {"table": {n: np.full(1, n) for n in range(256)}})
    second = trial(lambda: {"table": {n: np.full(1, n) for n in reversed(range(256))}})
    held = second["table"][3]
    second.restore(first.save())
    assert held[0] == second["table"][3][0] == 3


def test_setups_items_are_freed_once_training_drops_them(trial):
    run = trial(lambda: {"buffer": deque((np.zeros(1) for _ in range(300)), 300)})
    oldest = weakref.ref(run["buffer"][0])
    run["buffer"].append(np.ones(1))
    run.capture()
    assert oldest() is None


# Classes


def test_a_users_own_datasets_module_is_not_taken_for_the_library(resumes):
    cls = type("Dataset", (), {"__module__": "datasets", "count": 0})
    resumes(lambda: {"data": cls()}, lambda roots: add_to_count(roots["data"]))
    library = type("Dataset", (), {"__module__": "datasets.arrow_dataset"})
    assert REGISTRY.for_type(library).stateless


def test_a_class_with_no_module_is_refused_by_name(trial):
    class NoModule(type):
        @property
        def __module__(cls):
            raise AttributeError("__module__")

    swig = NoModule("SwigPyObject", (), {"__reduce__": lambda self: 1 / 0})
    with pytest.raises(UnsavableState, match="env.this is a SwigPyObject"):
        trial(lambda: {"env": SimpleNamespace(this=swig())}).capture()


def test_a_checkpoint_is_restored_as_it_was_saved_after_its_class_is_registered(trial):
    first = trial(lambda: {"agent": Agent(lazy=True)})
    first["agent"].steps, first["agent"].weights[0] = 3, 0.5
    saved = first.save()
    register(Agent, lambda agent: agent.steps, lambda agent, steps: setattr(agent, "steps", steps))
    second, loaded = trial(lambda: {"agent": Agent(lazy=True)}), Agent(lazy=True)
    assert second.restore(saved) == []
    load(saved.path, agent=loaded)
    assert [(agent.steps, agent.weights[0]) for agent in (second["agent"], loaded)] == [(3, 0.5)] * 2


def test_an_object_that_the_checkpoint_left_out_is_named(trial):
    def setup(module):
        data = type("Dataset", (), {"__module__": module})()
        data.rows = np.ones(2)
        return {"data": data}

    first = trial(setup, "datasets.arrow_dataset")
    second = trial(setup, "datasets.arrow_dataset")
    register(type(second["data"]), vars, lambda data, state: None)
    second.state.note_setup(second.roots)
    assert second.restore(first.save()) == ["data is not in the checkpoint, and stays as setup made it."]
