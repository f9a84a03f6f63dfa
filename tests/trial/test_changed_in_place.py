"""An untracked object that steps change in place. Each program that is warned does resume differently."""

import argparse
import collections
import dataclasses
import gc
import io
import logging
import random
import re
import time
import weakref

import numpy as np
import pytest

from tune_resume import Loop

LOSSES = [1.0, 3.0, 2.0, 4.0]


class EarlyStopping:
    def __init__(self):
        self.best, self.bad_epochs = float("inf"), 0

    def __call__(self, loss):
        if loss < self.best:
            self.best, self.bad_epochs = loss, 0
        else:
            self.bad_epochs += 1
        return self.bad_epochs


class ReplayMemory:
    def __init__(self):
        self.memory = collections.deque(maxlen=1000)

    def push(self, items):
        self.memory.extend(items)
        return random.choice(self.memory)


class AverageMeter:
    def __init__(self):
        self.reset()

    def reset(self):
        self.total = self.count = 0

    def update(self, value):
        self.total += value
        self.count += 1


@dataclasses.dataclass(slots=True)
class Settings:
    noise: float = 1.0


def scaler_of_sklearn():
    return pytest.importorskip("sklearn.preprocessing").StandardScaler()


def shuffle(order, step):
    np.random.shuffle(order)
    return order.tolist()


def decay(args, step):
    args.noise *= 0.5
    return args.noise


def append(losses, step):
    losses.append(LOSSES[step])
    return min(losses)


def count(table, step):
    table["seen"][0] += 1
    return table["seen"][0]


def train(folder, make, change, steps, tracked=False, **options):
    loop = Loop(folder, seed=0, **options)
    thing = make()
    if tracked:
        loop.track(thing=thing)
    for step in loop.steps(steps):
        result = change(thing, step)
    return result


CHANGES = {
    "early stopping": (EarlyStopping, lambda stop, step: stop(LOSSES[step])),
    "replay memory": (ReplayMemory, lambda memory, step: memory.push(range(100 * step, 100 * step + 100))),
    "shuffled indices": (lambda: np.arange(100), shuffle),
    "arguments": (lambda: argparse.Namespace(noise=1.0), decay),
    "slots": (Settings, decay),
    "history": (list, append),
    "nested": (lambda: collections.defaultdict(lambda: np.zeros(2)), count),
    "generators in a list": (lambda: [random.Random(0)], lambda generators, _: generators[0].random()),
    "average of weights": (
        lambda: {"weight": pytest.importorskip("torch").zeros(1)},
        lambda average, step: average["weight"].add_(step).item(),
    ),
    "weights written through .data": (
        lambda: pytest.importorskip("torch").nn.Linear(1, 1),
        lambda average, step: average.weight.data.add_(step).item(),
    ),
    "partial_fit": (scaler_of_sklearn, lambda scaler, step: scaler.partial_fit([[step]]).mean_[0]),
}


@pytest.mark.parametrize(("make", "change"), CHANGES.values(), ids=CHANGES)
def test_an_object_that_a_resume_starts_anew_is_named_once(tmp_path, warned, make, change):
    straight = train(tmp_path / "straight", make, change, 4)
    [warning] = warned().splitlines()
    assert "Add loop.track(thing=thing)" in warning
    train(tmp_path / "untracked", make, change, 2)
    assert train(tmp_path / "untracked", make, change, 4) != straight
    assert f"When this checkpoint was saved: {warning}" in warned()

    train(tmp_path / "excused", make, change, 4, not_saved=["thing"])
    train(tmp_path / "tracked", make, change, 2, tracked=True)
    assert train(tmp_path / "tracked", make, change, 4, tracked=True) == straight
    assert warned() == ""


class Trainer:
    def __init__(self, counts_batches):
        self.counts_batches, self.global_step, self.epoch, self.last_loss = counts_batches, 0, 0, None
        self.meter = AverageMeter()

    def train_one_epoch(self):
        self.meter.reset()
        self.last_loss = LOSSES[self.epoch]
        self.meter.update(self.last_loss)
        if self.counts_batches:
            self.global_step += 3

    def fit(self, loop, steps):
        self.loop = loop
        self.loop.restore()
        for epoch in self.loop.steps(steps):
            self.epoch = epoch
            self.train_one_epoch()
        return self.global_step, self.meter.total


def test_an_attribute_of_the_object_that_runs_the_loop_is_named_only_if_it_is_carried(tmp_path, warned):
    Trainer(counts_batches=False).fit(Loop(tmp_path / "a"), 4)
    Trainer(counts_batches=True).fit(Loop(tmp_path / "excused", not_saved=["self.global_step"]), 4)
    assert warned() == ""
    straight = Trainer(counts_batches=True).fit(Loop(tmp_path / "b"), 4)
    assert "Add loop.track(trainer=self)" in warned()

    for steps in (2, 4):
        trainer = Trainer(counts_batches=True)
        resumed = trainer.fit(Loop(tmp_path / "c", trainer=trainer), steps)
    assert (resumed, warned()) == (straight, "")


def overwrites_its_buffers(loop, steps):
    observations, scratch, rollout, metrics = np.zeros((3, 2)), np.zeros(2), [], {}
    for step in loop.steps(steps):
        scratch[:] = step
        for row in range(3):
            observations[row] = scratch + row
            rollout.append(row + step)
        metrics["loss"] = observations.sum() + sum(rollout)
        loop.report(metrics)
        rollout.clear()
    return metrics


def resets_its_meter(loop, steps):
    meter, args, items = AverageMeter(), argparse.Namespace(scale=2.0, epoch=0), []
    for step in loop.steps(steps):
        scale = args.scale
        args.epoch = step
        meter.reset()
        items.clear()
        items.append(LOSSES[args.epoch])
        meter.update(items[0] * scale)
    return meter.total


def resets_a_dict_of_meters(loop, steps):
    meters = {"loss": AverageMeter()}
    for step in loop.steps(steps):
        for meter in meters.values():
            meter.reset()
        meters["loss"].update(LOSSES[step])
    return meters["loss"].total


def times_caches_and_logs(loop, steps):
    epoch_times, cache, log, logger = [], {}, io.StringIO(), logging.getLogger("training")
    batch_time = AverageMeter()
    for step in loop.steps(steps):
        epoch_times.append(time.time())
        batch_time.update(time.time())
        logger.debug("step %d", step)
        log.write("step")
        result = cache.setdefault(step, LOSSES[step])
    return result


def looks_at_saved_objects(loop, steps):
    weights = np.zeros(4)
    loop.track(weights=weights)
    first_half, everything = weights[:2], {"weights": weights}
    for _ in loop.steps(steps):
        everything["weights"] += 1
        result = first_half.sum()
    return result


def looks_at_saved_weights(loop, steps):
    torch = pytest.importorskip("torch")
    loop.track(model=(model := torch.nn.Linear(1, 1)))
    state_dict, as_numpy = model.state_dict(), model.weight.detach().numpy()
    for step in loop.steps(steps):
        torch.nn.init.constant_(model.weight, step)
        result = state_dict["weight"].item(), as_numpy.item()
    return result


def restores_it_by_hand(loop, steps):
    losses = []
    loop.restore()
    losses.extend(loop.state.get("losses", []))
    for step in loop.steps(steps):
        losses.append(LOSSES[step])
        loop.state["losses"] = list(losses)
    return losses


@pytest.mark.parametrize(
    "program",
    [
        overwrites_its_buffers,
        resets_its_meter,
        resets_a_dict_of_meters,
        times_caches_and_logs,
        looks_at_saved_objects,
        looks_at_saved_weights,
        restores_it_by_hand,
    ],
)
def test_a_program_that_resumes_exactly_is_not_warned(tmp_path, warned, program):
    program(Loop(tmp_path / "resumed"), 2)
    assert program(Loop(tmp_path / "resumed"), 4) == program(Loop(tmp_path / "straight"), 4)
    assert warned() == ""


def test_the_advice_for_a_variable_named_state_is_one_that_track_takes(tmp_path, warned):
    state = []
    for step in Loop(tmp_path).steps(1):
        state.append(step)
    assert "Add loop.track(train_state=state)" in warned()


def test_a_subclass_of_loop_is_not_taken_for_training_state(tmp_path, warned):
    class CountingLoop(Loop):
        reports = 0

        def report(self, metrics):
            self.reports += 1
            super().report(metrics)

    loop = CountingLoop(tmp_path)
    for step in loop.steps(2):
        loop.report({"step": step})
    assert (loop.reports, warned()) == (2, "")


def test_a_change_that_comes_late_is_named(tmp_path, warned):
    milestones = []
    for step in Loop(tmp_path, save_every_s=100).steps(64):
        if step == 40:
            milestones.append(step)
    assert re.findall(r"A step has changed (\S+),", warned()) == ["milestones"]


def test_an_odd_object_stops_nothing_and_none_is_kept_alive(tmp_path, warned):
    class Proxy(list):
        def __getattribute__(self, name):
            raise RuntimeError(name)

        __iter__ = __len__ = __eq__ = __getattribute__

    proxy, cycle, cache = Proxy(), [], [np.zeros(3)]
    cycle.append(cycle)
    holder = {"data": cache.pop()}
    reference = weakref.ref(holder["data"])
    for _ in Loop(tmp_path).steps(2):
        id(proxy), id(cycle), len(holder)
        holder.clear()
        gc.collect()
        assert reference() is None
    assert re.findall(r"A step has changed (\S+),", warned()) == ["holder"]
