"""Programs of plain Python, NumPy and scikit-learn. Each class with a docstring is one."""

import dataclasses
import datetime
import enum
import functools
import itertools
import logging
import random
import tempfile
import threading
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from fractions import Fraction

import numpy as np
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import SGDRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.preprocessing import StandardScaler

from tune_resume import ResumableTrainable

Transition = namedtuple("Transition", "obs action reward next_obs done")
START = np.zeros(3)


class Phase(enum.Enum):
    WARM = 1
    HOT = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    x: float
    tags: frozenset


class Branch:
    def __init__(self, parent):
        self.parent, self.children, self.visits = parent, {}, 0.0


class Dots(dict):
    def __init__(self):
        self.__dict__ = self


class Choosy:
    def __init__(self):
        self.total, self.stream = 0.0, (x for x in itertools.count())

    def __getstate__(self):
        return {"total": self.total}


class Containers(ResumableTrainable):
    """Deques, sets, defaultdicts, tuple keys and NumPy scalars."""

    def setup(self, config):
        self.recent, self.seen, self.counts = deque(maxlen=4), set(), Counter()
        self.table, self.order = defaultdict(lambda: np.zeros(2)), OrderedDict(a=1, b=2)
        self.best, self.phase, self.dots = np.float32("inf"), Phase.WARM, Dots()
        self.points, self.blob = [], bytearray()

    def step(self):
        x = random.random()
        self.recent.extend([x, -x])
        self.seen.add(f"{x:.3}")
        self.counts[int(x * 3)] += 1
        self.table[int(x * 3), "left"] += x
        self.order.move_to_end(next(iter(self.order)))
        self.best, self.phase = min(self.best, np.float32(x)), Phase.HOT
        self.dots.x = self.dots.get("x", 0) + x
        self.points.append(Point(x, frozenset({1, 2})))
        self.blob += random.randbytes(200)
        held = (self.recent, sorted(self.seen), self.counts, dict(self.table), self.order, self.best)
        return {"value": (repr(held), self.phase is Phase.HOT, self.dots["x"], self.points[0], self.blob[0])}


class Cycles(ResumableTrainable):
    """A search tree with parents, a list that holds itself, and a way back to the trainable."""

    def setup(self, config):
        self.root = self.here = Branch(None)
        self.loop = [self]
        self.loop.append(self.loop)

    def step(self):
        for _ in range(1500):  # deeper than Python's stack
            self.here = self.here.children.setdefault(random.randrange(2), Branch(self.here))
        branch, total = self.here, 0.0
        while branch:
            branch.visits += random.random()
            total, branch = total + branch.visits, branch.parent
        return {"value": (total, self.root.visits, self.loop[0] is self, self.loop[1] is self.loop)}


class Generators(ResumableTrainable):
    """Global and own generators, seeded or not, with their cached normals and spawned children."""

    def setup(self, config):
        self.new, self.old, self.own = np.random.default_rng(), np.random.RandomState(), random.Random()
        self.draw = self.new.random

    def step(self):
        self.late = getattr(self, "late", None) or np.random.Generator(np.random.Philox())
        self.shared = getattr(self, "shared", np.random.mtrand._rand)
        own = self.draw(), self.new.spawn(1)[0].random(), self.old.randn(), self.own.gauss(0, 1)
        return {
            "value": (*own, self.late.random(), self.shared.rand(), np.random.randn(), random.gauss(0, 1))
        }


class Aliases(ResumableTrainable):
    """Swapped arrays, views, and a module's constant that must not be written over."""

    def setup(self, config):
        self.a, self.b, self.state = np.zeros(4), np.ones(4), START
        first = self.a
        self.read_first = lambda: first.sum()
        self.grid = np.zeros((3, 4))
        self.row = self.grid[0]

    def step(self):
        self.a, self.b = self.b, self.a
        self.a += np.random.rand(4)
        self.state = self.state + 1
        self.row += 1
        self.row = self.grid[::-1, np.random.randint(4)]
        return {"value": (self.read_first(), START.sum(), self.state.sum(), self.grid.tolist())}


class OddArrays(ResumableTrainable):
    """Arrays that safetensors has no type for, read-only ones, empty ones and transposed ones."""

    def setup(self, config):
        self.fixed = np.broadcast_to(np.arange(3.0), (2, 3))
        self.made = []

    def step(self):
        x = np.random.rand(2, 3)
        records = np.array([(x[0, 0], "ab")], [("a", "f4"), ("b", "U3")])
        dates = (x * 99).astype("datetime64[D]")
        ragged = np.array([x, None], object)
        self.made.append(
            [x * 1j, x.astype(">f8"), records, dates, ragged, np.empty((0, 2)), (x + 1).T.copy("F")]
        )
        self.made.append(np.array(x[0, 0]))
        return {"value": (repr(self.made), self.made[0][-1].strides, self.fixed.sum())}


class Replay(ResumableTrainable):
    """Long containers of transitions, which share their observations with each other and with self."""

    def setup(self, config):
        self.buffer, self.dicts, self.values = deque(maxlen=700), [], {}
        self.obs, self.first = np.zeros(3, np.float32), None

    def step(self):
        for i in range(200):
            self.obs += 0.5  # also changes the last transition's next_obs
            after = self.obs + np.random.rand(3).astype(np.float32)
            self.buffer.append(
                Transition(self.obs, np.int64(i), random.random(), after if i % 9 else None, i > 9)
            )
            self.dicts.append(
                {"obs": after, "info": {"n": 2**70 + i}, "at": Branch(None), "phase": Phase.HOT}
            )
            self.values[len(self.values), "x"] = [random.random()]
            self.obs = after
        self.first = self.first or self.dicts[0]
        self.first["info"]["n"] += 1
        self.buffer[300 % len(self.buffer)].obs[:] += 1
        total = sum(
            t.obs.sum() + t.reward + (0 if t.next_obs is None else t.next_obs[0]) for t in self.buffer
        )
        seen = (
            sum(d["obs"][1] for d in self.dicts),
            self.dicts[0]["info"],
            sum(v for (v,) in self.values.values()),
        )
        return {"value": (total, seen, repr(self.buffer[0]))}


class Estimators(ResumableTrainable):
    """scikit-learn estimators that learn a batch at a time."""

    def setup(self, config):
        self.scaler, self.linear = StandardScaler(), SGDRegressor()
        self.network = MLPRegressor(hidden_layer_sizes=(4,))

    def step(self):
        x = self.scaler.partial_fit(raw := np.random.rand(20, 3)).transform(raw)
        return {"value": [m.partial_fit(x, raw.sum(1)).predict(x).sum() for m in (self.linear, self.network)]}


class Pickles(ResumableTrainable):
    """What has no other form: a forest's trees, dates, fractions and iterators over a list on self."""

    def setup(self, config):
        self.forest = RandomForestRegressor(1, warm_start=True)
        self.day, self.share = datetime.date(2020, 1, 1), Fraction(1)
        self.items = list(range(10))
        self.position = iter(self.items)

    def step(self):
        x = np.random.rand(20, 3)
        self.forest.n_estimators += 1
        self.day, self.share = self.day + datetime.timedelta(1), self.share / 3
        random.shuffle(self.items)
        scale = random.random()
        self.late = getattr(self, "late", lambda: scale)
        fitted = self.forest.fit(x, x.sum(1)).predict(x).sum()
        return {"value": (fitted, self.day, self.share, next(self.position), self.late())}


class ProcessThings(ResumableTrainable):
    """Files, locks, loggers and names in not_saved stay the new process's own."""

    not_saved = ("env", "agent.cache")

    def setup(self, config):
        self.file, self.lock, self.log = tempfile.TemporaryFile(), threading.Lock(), logging.getLogger("x")  # noqa: SIM115
        self.env, self.agent, self.choosy = (x for x in itertools.repeat(1)), Branch(None), Choosy()
        self.agent.cache = (x for x in itertools.repeat(2))
        self.passing = "until the first step"

    def step(self):
        vars(self).pop("passing", None) if self.iteration == 0 else None
        with self.lock:
            self.agent.visits += self.file.write(b"x") + next(self.env) + next(self.agent.cache)
        self.choosy.total += random.random() + 0 * next(self.choosy.stream)
        return {"value": (self.agent.visits, self.choosy.total, hasattr(self, "passing"))}


class Closures(ResumableTrainable):
    """Generators that only a closure or a partial holds."""

    def setup(self, config):
        rng = random.Random(0)
        self.noise = lambda: rng.random()
        self.draw = functools.partial(np.random.Generator.random, np.random.default_rng(0))
        self.in_c = functools.partial(random.Random(1).random)
        bits = random.Random(2).getrandbits
        self.bits = lambda: bits(32)

    def step(self):
        return {"value": (self.noise(), self.draw(), self.in_c(), self.bits())}
