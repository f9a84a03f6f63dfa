"""A plain loader that is saved in the middle of an epoch, without `batches`."""

import pytest
from torch.utils.data import DataLoader

from tune_resume import Loop, StateMismatch


def endless(loader):
    while True:
        yield from loader


def train(folder, steps, *, before=lambda loader: None, read):
    loop, loader = Loop(folder), DataLoader(range(12), 2, shuffle=True)
    loop.track(loader=loader)
    iterator, seen = before(loader), []
    for _ in loop.steps(steps):
        iterator, rows = read(loader, iterator)
        seen.append([row.tolist() for row in rows])
    return seen


def go_on(loader, iterator):
    iterator = iterator or iter(loader)
    return iterator, [next(iterator)]


@pytest.mark.parametrize(
    ("before", "steps"), [(iter, 1), (iter, 6), (endless, 1), (endless, 7), (lambda loader: None, 2)]
)
def test_one_that_steps_go_on_reading_is_refused(tmp_path, caplog, before, steps):
    train(tmp_path, steps, before=before, read=go_on)
    assert caplog.text.count("will not be able to resume") == 1
    with pytest.raises(StateMismatch, match=r"half read: loader .* tune_resume.batches\(loader\)"):
        train(tmp_path, 8, before=before, read=go_on)


def test_it_is_a_warning_while_only_one_step_has_been_seen(tmp_path, caplog):
    train(tmp_path, 1, read=go_on)
    train(tmp_path, 1, read=go_on)
    assert "too early to see" in caplog.text


def peek(loader):
    iterator = iter(loader)
    next(iterator)
    return iterator


@pytest.mark.parametrize(
    "program",
    [
        {"read": lambda loader, _: (None, list(loader))},
        {"read": lambda loader, _: (None, [next(iter(loader))])},
        {"read": lambda loader, _: go_on(loader, None)},
        {"read": lambda loader, iterator: (iterator, list(loader)), "before": peek},
        {"read": lambda loader, _: (None, list(loader)), "before": peek},
    ],
    ids=[
        "whole epochs",
        "dropped iterator",
        "new iterator in each step",
        "kept first look",
        "dropped first look",
    ],
)
def test_one_that_each_step_starts_again_resumes(tmp_path, caplog, program):
    expected = train(tmp_path / "unbroken", 5, **program)
    assert sum((train(tmp_path / "resumed", steps, **program) for steps in (2, 3, 5)), []) == expected
    assert "batches" not in caplog.text
