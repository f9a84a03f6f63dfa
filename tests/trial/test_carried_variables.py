"""A variable that one step leaves for the next. Each program that is warned does resume differently."""

import dataclasses
import functools
import io
import itertools
import runpy
import time

import numpy as np
import pytest

from tune_resume import Loop

LOSSES = [3.0, 1.0, 2.0, 4.0]


def counts_batches(loop, steps):
    global_step = 0
    for _ in loop.steps(steps):
        for _ in range(3):
            global_step += 1
    return global_step


def reads_the_state_before_the_restore(loop, steps):
    best = loop.state.get("best", 9.0)
    for step in loop.steps(steps):
        if LOSSES[step] < best:
            best = loop.state["best"] = LOSSES[step]
    return best


def sets_it_before_an_explicit_restore(loop, steps):
    eta = 1.0
    loop.restore()
    for _ in loop.steps(steps):
        eta *= 0.5
    return eta


def rebinds_an_item_of_a_tracked_list(loop, steps):
    weight = np.ones(1)
    loop.track(params=[weight])
    for _ in loop.steps(steps):
        weight = weight / 2
    return weight[0]


def carries_a_hidden_state(loop, steps):
    hidden = None
    for step, _ in enumerate(loop.steps(steps)):
        hidden = np.ones(1) if hidden is None else hidden + step
    return hidden[0]


def changes_it_in_a_closure(loop, steps):
    seen = 0

    def train_one_epoch():
        nonlocal seen
        seen += 10

    for _ in loop.steps(steps):
        train_one_epoch()
    return seen


def cycles(loop, steps):
    data = itertools.cycle("abc")
    for _ in loop.steps(steps):
        batch = next(data)
    return batch


def sets_it_at_one_step(loop, steps):
    rate = 0.1
    for step in loop.steps(steps):
        if step == 1:
            rate = 0.01
        result = step * rate
    return result


def keeps_the_best_weights(loop, steps):
    best_weights = {"step": None}
    for step in loop.steps(steps):
        if LOSSES[step] < loop.state.get("best", 9.0):
            loop.state["best"], best_weights = LOSSES[step], {"step": step}
    return best_weights


def restarts_an_iterator(loop, steps):
    data = iter("abc")
    for _ in loop.steps(steps):
        try:
            batch = next(data)
        except StopIteration:
            batch = next(data := iter("abc"))
    return batch


@dataclasses.dataclass(frozen=True)
class TrainState:
    step: int = 0


def replaces_an_immutable_state(loop, steps):
    train_state = TrainState()
    for _ in loop.steps(steps):
        train_state = dataclasses.replace(train_state, step=train_state.step + 1)
    return train_state


def looks_it_up_in_a_schedule(loop, steps):
    rate, schedule = 0.1, {1: 0.01}
    for step in loop.steps(steps):
        rate = schedule.get(step, rate)
    return rate


def counts_in_a_decorated_function(loop, steps):
    time_step = 0

    @functools.singledispatch
    def advance(_):
        nonlocal time_step
        time_step += 1

    for _ in loop.steps(steps):
        [advance(batch) for batch in range(3)]
    return time_step


def sets_it_on_every_branch(loop, steps):
    rate = scale = 0.1

    def choose_scale(step):
        nonlocal scale
        if step % 2:
            scale = 2
            return
        scale = 3

    for step in loop.steps(steps):
        if step < 1:
            rate = 0.1
        elif step < 9:
            rate = 0.01
        else:
            raise ValueError(step)
        choose_scale(step)
        result = step * rate * scale
    return result, rate, scale


def keeps_it_in_the_state(loop, steps):
    total = 0
    for step in loop.steps(steps):
        total = loop.state.get("total", total) + LOSSES[step]
        loop.state["total"] = total
    return total


def derives_it_after_the_restore(loop, steps):
    global_step = 0
    loop.restore()
    global_step = 3 * loop.iteration
    for _ in loop.steps(steps):
        global_step += 3
    return global_step


def resets_it_in_each_step(loop, steps):
    running_loss = item = 0.0

    def total(items):
        running_loss = 0.0
        for item in items:
            running_loss += item
        return running_loss

    for step in loop.steps(steps):
        items = [item + step for item in LOSSES]
        running_loss = total(items)
        for item in items:
            running_loss += item
    return running_loss


def times_itself_and_opens_a_log(loop, steps):
    t0, total_time, log, unchanged = time.time(), 0.0, None, 0.5
    for step in loop.steps(steps):
        total_time += time.time() - t0
        t0 = time.time()
        if log is None:
            log = io.StringIO()
        unchanged += 0.0
        result = step + unchanged
    return result


def straight_and_resumed(program, folder):
    program(Loop(folder / "resumed"), 2)
    return program(Loop(folder / "straight"), 4), program(Loop(folder / "resumed"), 4)


@pytest.mark.parametrize(
    ("program", "name"),
    [
        (counts_batches, "global_step"),
        (reads_the_state_before_the_restore, "best"),
        (sets_it_before_an_explicit_restore, "eta"),
        (rebinds_an_item_of_a_tracked_list, "weight"),
        (carries_a_hidden_state, "hidden"),
        (changes_it_in_a_closure, "seen"),
        (cycles, "data"),
        (sets_it_at_one_step, "rate"),
        (keeps_the_best_weights, "best_weights"),
        (restarts_an_iterator, "data"),
        (replaces_an_immutable_state, "train_state"),
        (looks_it_up_in_a_schedule, "rate"),
        (counts_in_a_decorated_function, "time_step"),
    ],
)
def test_a_variable_that_a_resume_sets_back_is_named_once(tmp_path, warned, program, name):
    program(Loop(tmp_path / "warned"), 4)
    [warning] = warned().splitlines()
    assert f"list {name!r} in not_saved" in warning

    program(Loop(tmp_path / "excused", not_saved=[name]), 4)
    assert warned() == ""

    straight, resumed = straight_and_resumed(program, tmp_path)
    assert straight != resumed
    assert f"When this checkpoint was saved: {warning}" in warned()


@pytest.mark.parametrize(
    "program",
    [
        keeps_it_in_the_state,
        derives_it_after_the_restore,
        resets_it_in_each_step,
        sets_it_on_every_branch,
        times_itself_and_opens_a_log,
    ],
)
def test_a_program_that_resumes_exactly_is_not_warned(tmp_path, warned, program):
    straight, resumed = straight_and_resumed(program, tmp_path)
    assert (resumed, warned()) == (straight, "")


SCRIPT = """
from tune_resume import Loop

best_acc = 0

def test(epoch):
    global best_acc
    acc = 50 + epoch
    if acc > best_acc:
        best_acc = acc

for epoch in Loop(FOLDER).steps(2):
    test(epoch)
"""


def test_a_global_that_a_script_changes_in_a_function_is_named(tmp_path, warned):
    script = tmp_path / "train.py"
    script.write_text(SCRIPT)
    runpy.run_path(str(script), {"FOLDER": tmp_path / "run"})
    assert warned().startswith("The variable best_acc carries a value from one step to the next")
