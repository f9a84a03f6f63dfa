"""Data that each process draws anew is lost state, though it makes the results look like noise."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest

from tune_resume.check.inputs import function_variables, input_values
from tune_resume.check.judge import Rules, judge
from tune_resume.check.values import Observation, Run, result_values

UNSEEDED = (0.9182736450918273, 0.4371928374650192, 0.5683506887045251, 0.4809121212115212)
EXACT = (*UNSEEDED[:2], UNSEEDED[1], UNSEEDED[1])


def order(seed):
    return np.random.default_rng(seed).permutation(10_000)


def verdict_on(losses, seeds, hold=order):
    """The seeds are of the step before the save, then of A, B and C."""
    before, a, b, c = (
        Observation(result_values({"loss": loss}) | input_values({"split": hold(seed)}))
        for loss, seed in zip(losses, seeds, strict=True)
    )
    return judge(Run([before, a]), [Run([c]), Run([b])].pop, 1, Rules("loss"))


HOLDERS = {
    "split": order,
    "split.dataset.indices": lambda seed: SimpleNamespace(
        dataset=SimpleNamespace(indices=order(seed).tolist())
    ),
    "split['train'][0]": lambda seed: {"train": (order(seed).reshape(100, 10, 10) / 7, "labels")},
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_split_that_each_process_draws_anew_is_named(name):
    verdict = verdict_on(UNSEEDED, (0, 0, 1, 2), HOLDERS[name])
    assert verdict.outcome == "differs"
    assert f"  {name}: an array that is made" in verdict.message and "Seed the code" in verdict.message


def test_a_fixed_split_a_shuffled_batch_and_an_unused_array_raise_no_alarm():
    assert verdict_on(UNSEEDED, (0, 0, 0, 0)).outcome == "noisy"
    assert verdict_on(UNSEEDED, (0, 1, 2, 3)).outcome == "noisy"
    assert verdict_on(EXACT, (0, 0, 1, 2)).outcome == "verified"


def test_a_waiting_functions_variables_are_found():
    reported, finish = threading.Event(), threading.Event()

    def train():
        split = order(0)
        reported.set()
        finish.wait()
        return split

    thread = threading.Thread(target=train)
    thread.start()
    reported.wait()
    found = function_variables(__name__)
    finish.set()
    thread.join()
    assert np.array_equal(found["split"], order(0))
