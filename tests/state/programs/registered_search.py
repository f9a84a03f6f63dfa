"""Registers a class at the top of a script, before Ray is imported, and uses it in every kind of process."""

import ctypes
import json
import os
import sys
from pathlib import Path

import tune_resume


class Simulator:
    def __init__(self):
        self.handle = ctypes.pointer(ctypes.c_int(0))

    def advance(self):
        self.handle[0] += 1
        return self.handle[0]


tune_resume.register(Simulator, lambda sim: sim.handle[0], lambda sim, at: sim.handle.__setitem__(0, at))

import ray  # noqa: E402
from ray import tune  # noqa: E402

FOLDER = Path(sys.argv[1])


def die_once(name):
    if not (FOLDER / name).exists():
        (FOLDER / name).touch()
        os.kill(os.getpid(), 9)


@ray.remote(num_cpus=0)
class Child:
    def __init__(self):
        self.simulator = Simulator()

    def advance(self):
        return self.simulator.advance()


class Train(tune_resume.ResumableTrainable):
    def setup(self, config):
        self.simulator, self.child = Simulator(), Child.remote()

    def step(self):
        if self.iteration == 2:
            die_once("class died")
        return {"position": self.simulator.advance() + 10 * ray.get(self.child.advance.remote())}


def train(config):
    from tune_resume import Loop  # so the function's pickle refers to nothing of the package

    loop = Loop(simulator=(simulator := Simulator()))
    for step in loop.steps(3):
        if step == 2:
            die_once("function died")
        loop.report({"position": simulator.advance()})


def search(trainable, samples, **options):
    trials = tune.run(
        trainable,
        num_samples=samples,
        stop={"training_iteration": 3},
        max_failures=1,
        storage_path=str(FOLDER),
        verbose=0,
        **options,
    ).trials
    return [[trial.last_result[key] for key in ("position", "pid")] for trial in trials]


ray.init(num_cpus=1, include_dashboard=False)
found = {
    "class": search(Train, 2, checkpoint_freq=1, reuse_actors=True),
    "function": search(train, 1),
}
(FOLDER / "found.json").write_text(json.dumps(found))
