"""What a step changes in a dataset is noticed, and comes back in the objects that the script holds."""

import array
import logging
import random
import tempfile
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler, Subset, TensorDataset

from tune_resume import batches
from tune_resume.state.format.listing import list_contents

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Holder(Dataset):
    def __init__(self, held):
        self.held = held


class Scale:
    def __init__(self):
        self.factor = 1

    def __call__(self, x):
        return self.factor * x


def numbers(trial, script, stops=(), warnings=None):
    """`script` returns what to track, and a step. Only the step holds the script's own variables."""

    def start():
        steps = []

        def setup():
            roots, step = script()
            steps.append(step)
            return roots

        return trial(setup), steps[0]

    (run, step), seen, notes = start(), [], []
    for number in range(6):
        if number in stops:
            checkpoint = run.save()
            run, step = start()
            notes += run.restore(checkpoint)
        seen.append(step(number))
    if warnings is None:
        assert notes == []
    else:
        warnings += notes
    return seen


def assert_resumes(trial, script):
    assert numbers(trial, script, stops=(1, 2, 4)) == numbers(trial, script)


def grow(scale, number):
    scale.factor += number + 1


def add(items, number):
    items[number % 3] += number + 1


def mapped():
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, "f4", "w+", shape=(3,))


def frame():
    pandas = pytest.importorskip("pandas")
    columns = {"y": [1.0, 2.0, 3.0], "name": list("abc"), "tags": [[1], [2], [3]]}
    return pandas.DataFrame(columns | {"kind": pandas.Categorical(["u", "v", "w"])})


def rotate(name, table, number):
    table[name] = table[name].array.take([1, 2, 0])


def ragged():
    return np.array([[1], [2, 3], [4]], object)


# How to make an object, and how a step changes it.
CHANGES = {
    "object": (Scale, grow),
    "module": (torch.nn.Dropout, lambda layer, _: setattr(layer, "p", layer.p / 2)),
    "tensor": (lambda: torch.zeros(3), add),
    "array": (lambda: np.zeros(3), add),
    "list": (lambda: list(torch.arange(9)), lambda items, _: random.shuffle(items)),
    "long list": (lambda: [{"y": n} for n in range(600)], lambda items, _: random.shuffle(items)),
    "set": (lambda: {0}, lambda items, _: items.add(items.pop() + 1)),
    "object array": (lambda: np.array(list("abcdefg"), object), lambda items, _: np.random.shuffle(items)),
    "inside an object array": (ragged, lambda items, number: items[1].append(number)),
    "masked array": (lambda: np.ma.array(np.zeros(3), mask=False), add),
    "mask": (lambda: np.ma.array(np.zeros(6), mask=False), lambda items, n: items.mask.put(n, True)),
    "mapped file": (mapped, add),
    "bytearray": (lambda: bytearray(3), add),
    "array.array": (lambda: array.array("i", [0, 0, 0]), add),
    "column of numbers": (frame, partial(rotate, "y")),
    "column of strings": (frame, partial(rotate, "name")),
    "column of lists": (frame, partial(rotate, "tags")),
    "column of categories": (frame, partial(rotate, "kind")),
    "series": (lambda: frame()["y"].copy(), add),
}


def show(obj):
    return obj.factor if isinstance(obj, Scale) else repr(obj)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_through_the_scripts_own_variable_resumes(trial, name, nested):
    make, change = CHANGES[name]

    def script():
        own = [make()]  # a closure would be given any object that took its place
        data = Holder((torch.ones(2), {"own": own[0]}) if nested else own[0])

        def step(number):
            change(own[0], number)
            return show(data.held[1]["own"] if nested else data.held)

        return {"data": data}, step

    assert_resumes(trial, script)


@pytest.mark.parametrize("name", CHANGES)
def test_what_is_only_read_is_left_out(trial, name):
    run = trial(lambda: {"data": Holder(CHANGES[name][0]())})
    show(run["data"].held)
    assert not any(path.startswith("data.held") for path in list_contents(run.save()))


@pytest.mark.parametrize("length", [5, 600])
def test_the_items_of_a_shuffled_list_stay_the_scripts_own(trial, length):
    def script():
        rows = torch.arange(float(length))
        data = Holder([(row, 0) for row in rows])

        def step(number):
            random.shuffle(data.held)
            if number > 2:
                rows.mul_(2)
            return [row.item() for row, _ in data.held]

        return {"data": data}, step

    assert_resumes(trial, script)


def test_an_object_in_a_closure_stays_the_scripts_own(trial):
    def script():
        scale = Scale()
        data = Holder(lambda x: scale(x))
        return {"data": data}, lambda number: (grow(scale, number), data.held(1))

    assert_resumes(trial, script)


def test_a_variable_that_a_closure_shares_with_the_script_is_named(trial):
    def script():
        factor = 1
        data = Holder(lambda x: factor * x)

        def step(number):
            nonlocal factor
            factor += 1

        return {"data": data}, step

    numbers(trial, script, stops=[2], warnings=(warnings := []))
    (warning,) = warnings
    assert warning.startswith("A part of data.held cannot be restored in place")


def test_an_array_that_can_only_be_replaced_is_named(trial):
    def script():
        own = [np.zeros(1)]
        return {"data": Holder(own[0])}, lambda number: own[0].resize(number + 2, refcheck=False)

    numbers(trial, script, stops=[2], warnings=(warnings := []))
    (warning,) = warnings
    assert warning.startswith("data.held is a ndarray, which cannot be restored in place")


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_read_only_rows_beside_changed_labels_are_not_written_to(trial, tmp_path):
    np.save(tmp_path / "x.npy", np.arange(3.0))

    def script():
        labels = torch.zeros(3)
        data = TensorDataset(torch.from_numpy(np.load(tmp_path / "x.npy", mmap_mode="r")), labels)
        return {"data": data}, lambda number: (add(labels, number), repr(data[:]))

    assert_resumes(trial, script)


def test_a_new_config_does_not_overwrite_other_data(trial):
    sources, scales = {"a": torch.zeros(3), "b": torch.ones(3)}, []

    def setup(config):
        scales.append(Scale())
        return {"data": Holder([sources[config["source"]], scales[-1]])}

    first, second = trial(setup, {"source": "a"}), trial(setup, {"source": "b"})
    scales[0].factor = 5
    assert second.restore(first.save()) == []
    assert second["data"].held[1] is scales[1] and scales[1].factor == 5
    assert sources["b"].tolist() == [1, 1, 1]


def test_a_file_that_was_written_to_after_the_save_is_named(trial, tmp_path):
    np.save(tmp_path / "y.npy", np.zeros(3))

    def setup():
        return {"data": Holder(np.load(tmp_path / "y.npy", mmap_mode="r+"))}

    saved = (first := trial(setup)).save()
    first["data"].held[0] = 1
    (warning,) = trial(setup).restore(saved)
    assert warning.startswith("data.held is not what setup made before")


def test_data_that_a_step_replaced_is_freed(trial):
    run = trial(lambda: {"data": Holder(np.zeros(3))})
    old = weakref.ref(run["data"].held)
    run["data"].held = np.ones(3)
    run.save()
    assert old() is None


class Rows(Dataset):
    def __init__(self, length):
        self.length, self.values = length, torch.arange(100.0)

    def __len__(self):
        return self.length

    def __getitem__(self, row):
        return self.values[row].clone()


LOADERS = {
    "in order": lambda data: DataLoader(data, 4),
    "shuffled": lambda data: DataLoader(data, 4, shuffle=True),
    "drop_last": lambda data: DataLoader(data, 4, shuffle=True, drop_last=True),
    "with replacement": lambda data: DataLoader(data, 4, sampler=RandomSampler(data, True)),
}


@pytest.mark.parametrize("change", [2, -1])
@pytest.mark.parametrize("name", LOADERS)
def test_a_length_that_changes_inside_an_epoch_resumes(trial, name, change):
    def script():
        iterator = batches(LOADERS[name](data := Rows(14)))

        def step(number):
            data.length += change
            return next(iterator).tolist()

        return {"batches": iterator}, step

    assert_resumes(trial, script)


def test_a_subset_that_grows_inside_an_epoch_resumes(trial):
    def script():
        chosen = [0, 1, 2, 3, 4]
        iterator = batches(DataLoader(Subset(Rows(100), chosen), 2, shuffle=True))
        return {"batches": iterator}, lambda number: (next(iterator).tolist(), chosen.append(5 + number))

    assert_resumes(trial, script)


@pytest.mark.parametrize("size", [2, None])
def test_an_epoch_goes_on_with_fewer_rows_if_setup_now_makes_fewer(trial, size):
    def setup(config):
        data = TensorDataset(torch.arange(config["rows"]))
        return {"batches": batches(DataLoader(data, size, shuffle=True))}

    first, second = trial(setup, {"rows": 50}), trial(setup, {"rows": 6})
    next(first["batches"])
    second.restore(first.save())
    assert all(next(second["batches"])[0].max() < 6 for _ in range(5))


class Backwards:
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return reversed(range(len(self.data)))


@pytest.mark.parametrize("change", [0, 2])
def test_a_sampler_that_may_read_a_changed_length_is_named(trial, caplog, change):
    def script():
        iterator = batches(DataLoader(data := Rows(14), 2, sampler=Backwards(data)))
        return {"batches": iterator}, lambda _: (next(iterator), setattr(data, "length", 14 + change))

    with caplog.at_level(logging.WARNING):
        numbers(trial, script, stops=[2])
    assert ("length has changed since this epoch began" in caplog.text) == bool(change)


def test_workers_get_the_tensors_that_the_earlier_workers_had(trial):
    def script():
        data = Rows(8)
        iterator = batches(DataLoader(data, 2, shuffle=True, num_workers=1))

        def step(number):
            batch = next(iterator).tolist()
            data.values *= 0.5
            return batch

        return {"batches": iterator}, step

    assert numbers(trial, script, stops=[2]) == numbers(trial, script)
