"""`batches` gives a resumed run the batches of an unbroken one, wherever it was saved."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)

import tune_resume
from tune_resume import CannotResume, UnsavableState, batches

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
ROWS = 10


def noise():
    return random.random() + np.random.normal() + torch.randn(()).item()


class Augmented(Dataset):
    """A row's first value is its number. The others depend on everything that a dataset may use."""

    def __init__(self):
        self.generator, self.epoch, self.strength, self.opened_by = np.random.default_rng(1), 0, 1, -1

    def __len__(self):
        return ROWS

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, row):
        info = get_worker_info()
        worker = (info.id, info.seed % 1000) if info else (0, 0)
        return torch.tensor(
            [row, self.epoch, self.opened_by, self.strength, *worker, noise(), self.generator.random()]
        )


def open_in_worker(worker):
    get_worker_info().dataset.opened_by = worker


class Stream(IterableDataset):
    def __init__(self):
        self.rows, self.generator, self.passes = list(range(ROWS)), random.Random(1), 0

    def __iter__(self):
        info = get_worker_info()
        self.passes += 1
        self.generator.shuffle(self.rows)
        for row in self.rows[info.id :: info.num_workers] if info else self.rows:
            yield torch.tensor([row, self.passes, noise(), self.generator.random()])


class CountingSampler:
    """Its order depends on its own counter, its own generator and a global one, and is drawn lazily."""

    def __init__(self):
        self.passes, self.generator = 0, np.random.RandomState(1)

    def __iter__(self):
        self.passes += 1
        for _ in range(ROWS):
            yield (self.passes + self.generator.randint(ROWS) + random.randrange(ROWS)) % ROWS


class EndlessSampler:
    def __iter__(self):
        while True:
            yield from torch.randperm(ROWS).tolist()


class Doubling(DataLoader):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


def seeded():
    return torch.Generator().manual_seed(1)


WORKERS = {"num_workers": 2, "worker_init_fn": open_in_worker}
LOADERS = {
    "in order": lambda: DataLoader(Augmented(), 3),
    "shuffled": lambda: DataLoader(Augmented(), 3, shuffle=True),
    "drop_last": lambda: DataLoader(Augmented(), 3, shuffle=True, drop_last=True),
    "own generator": lambda: DataLoader(Augmented(), 3, shuffle=True, generator=seeded()),
    "not batched": lambda: DataLoader(Augmented(), None, sampler=[3, 1, 2, 0]),
    "weighted": lambda: DataLoader(
        Augmented(), 3, sampler=WeightedRandomSampler(range(ROWS), ROWS, generator=seeded())
    ),
    "distributed": lambda: DataLoader(Augmented(), 2, sampler=DistributedSampler(range(ROWS), 2, 1)),
    "batch sampler": lambda: DataLoader(Augmented(), batch_sampler=BatchSampler(CountingSampler(), 3, False)),
    "endless sampler": lambda: DataLoader(Augmented(), 3, sampler=EndlessSampler()),
    "huge sampler": lambda: DataLoader(Augmented(), 3, sampler=RandomSampler(range(ROWS), True, 10**15)),
    "stream": lambda: DataLoader(Stream(), 3),
    "own __iter__": lambda: Doubling(Augmented(), 3, shuffle=True, generator=seeded()),
    "workers": lambda: DataLoader(Augmented(), 3, shuffle=True, **WORKERS),
    "persistent workers": lambda: DataLoader(
        Augmented(), 3, sampler=CountingSampler(), persistent_workers=True, **WORKERS
    ),
    "stream with persistent workers": lambda: DataLoader(Stream(), 3, persistent_workers=True, **WORKERS),
}


def setup_with(make_loader):
    def setup():
        loader = make_loader()
        return {"loader": loader, "batches": batches(loader)}

    return setup


def take(iterator, count):
    return [batch.tolist() for batch in itertools.islice(iterator, count)]


def step(run, number):
    if number == 1 and run["loader"].num_workers:
        run["loader"].dataset.strength = 2  # workers that are running do not see this
    return next(run["batches"]).tolist(), noise()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] if "workers" in name else []) for name in LOADERS]
)
def test_a_resume_is_exact_before_inside_and_at_the_edge_of_an_epoch(trial, name):
    setup = setup_with(LOADERS[name])
    unbroken = trial(setup)
    expected = [step(unbroken, number) for number in range(10)]

    run, seen = trial(setup), []
    for number in range(10):
        if number in (0, 3, 4, 6, 7):
            checkpoint = run.save()
            run = trial(setup)
            assert run.restore(checkpoint) == []
            run.restore(run.save())  # saved again before it has read anything
        seen.append(step(run, number))
    assert seen == expected


@pytest.mark.parametrize("name", ["shuffled", "batch sampler", "stream", "own __iter__", "workers"])
def test_reading_leaves_the_global_generators_alone(trial, name):
    def numbers(read):
        iterator = trial(setup_with(LOADERS[name]))["batches"]
        return [(take(iterator, read), noise())[1] for _ in range(5)]

    assert numbers(read=1) == numbers(read=0)


@pytest.mark.parametrize("name", ["shuffled", "own generator", "stream", "workers"])
def test_each_epoch_has_every_row_once_in_a_new_order_with_new_noise(trial, name):
    iterator = trial(setup_with(LOADERS[name]))["batches"]
    first, second = (sum(take(iterator, 4), []) for _ in range(2))
    assert iterator.epoch == 1
    orders = [[row[0] for row in epoch] for epoch in (first, second)]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(ROWS))
    assert orders[0] != orders[1]
    assert len({row[-2] for row in first + second}) == len({row[-1] for row in first + second}) == 2 * ROWS


@pytest.mark.parametrize("name", ["in order", "not batched", "weighted", "distributed"])
def test_a_sampler_gives_the_rows_that_it_gives_a_bare_loader(name):
    bare, expected = LOADERS[name](), []
    for epoch in range(3):
        if name == "distributed":
            bare.sampler.set_epoch(epoch)
        expected += [batch[..., 0].tolist() for batch in bare]
    iterator = batches(LOADERS[name]())
    assert [next(iterator)[..., 0].tolist() for _ in expected] == expected


def test_persistent_workers_stay_and_are_told_the_epoch():
    loader = DataLoader(Augmented(), ROWS // 2, persistent_workers=True, **WORKERS)
    rows = [batch[0] for batch in take(batches(loader), 4)]
    assert [row[1:3] for row in rows] == [[0, 0], [0, 1], [1, 0], [1, 1]]  # epoch, worker
    assert [row[5] for row in rows[:2]] == [row[5] for row in rows[2:]]  # the worker's seed


@pytest.mark.parametrize("algorithm", [np.random.MT19937, np.random.PCG64])
def test_numpys_global_generator_comes_back_whole(algorithm):
    original, iterator = np.random.get_bit_generator(), batches(DataLoader(Augmented(), 3))
    np.random.set_bit_generator(algorithm(1))
    try:
        for _ in range(4):  # with and without a normal number left over
            before = np.random.get_state(legacy=False)
            next(iterator)
            np.testing.assert_equal(np.random.get_state(legacy=False), before)
            np.random.normal()
    finally:
        np.random.set_bit_generator(original)


def test_two_iterators_shuffle_differently():
    first, second = (batches(DataLoader(range(99), 99, shuffle=True)) for _ in range(2))
    assert take(first, 1) != take(second, 1)


class Counted(Dataset):
    loaded = []

    def __len__(self):
        return 5000

    def __getitem__(self, row):
        self.loaded.append(row)
        if row == 4000:
            raise OSError("corrupt")
        return row


@pytest.mark.parametrize("sampler", [None, range(5000)])
def test_a_resume_loads_no_earlier_row(trial, sampler):
    setup = setup_with(lambda: DataLoader(Counted(), 1, sampler=sampler))
    run = trial(setup)
    take(run["batches"], 1100)
    resumed = trial(setup)
    resumed.restore(run.save())
    Counted.loaded.clear()
    assert take(resumed["batches"], 1) == [[1100]]
    assert Counted.loaded == [1100]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_does_not_end_the_epoch(workers):
    iterator = batches(DataLoader(Counted(), sampler=[1, 2, 4000, 3], num_workers=workers))
    assert take(iterator, 2) == [[1], [2]]
    with pytest.raises(OSError, match="corrupt"):
        next(iterator)
    assert take(iterator, 2) == [[3], [1]]


def test_an_iterator_that_a_step_made_resumes(trial):
    def setup():
        return {"data": Augmented(), "batches": None}

    run = trial(setup)
    run.roots["batches"] = batches(DataLoader(run["data"], 3, shuffle=True))
    next(run["batches"])
    checkpoint, expected = run.save(), take(run["batches"], 5)
    resumed = trial(setup)
    resumed.restore(checkpoint)
    assert take(resumed["batches"], 5) == expected


def test_load_needs_no_pickle_for_the_place(trial):
    run = trial(setup_with(LOADERS["weighted"]))
    next(run["batches"])
    checkpoint, expected = run.save(), take(run["batches"], 5)
    iterator = batches(LOADERS["weighted"]())
    tune_resume.load(str(checkpoint), batches=iterator)
    assert take(iterator, 5) == expected


class Unseeded(IterableDataset):
    def __iter__(self):
        return iter(np.random.default_rng().random(ROWS))


def test_a_replay_is_announced_and_refused_if_the_stream_differs(trial, caplog):
    setup = setup_with(lambda: DataLoader(Unseeded(), 2))
    run = trial(setup)
    take(run["batches"], 3)
    resumed = trial(setup)
    resumed.restore(run.save())
    for _ in range(2):
        with pytest.raises(CannotResume, match="first 3 batches of epoch 0 are not those"):
            next(resumed["batches"])
    assert "Reading 3 batches again" in caplog.text


def test_a_stream_that_is_left_out_is_told_its_epoch_again(trial):
    methods = {
        "set_epoch": lambda self, epoch: vars(self).update(epoch=epoch),
        "__iter__": lambda self: iter(range(10 * self.epoch, 10 * self.epoch + 3)),
    }
    hugging_faces = type(
        "IterableDataset", (IterableDataset,), {"__module__": "datasets", "epoch": 0, **methods}
    )
    setup = setup_with(lambda: DataLoader(hugging_faces(), 1))
    run = trial(setup)
    take(run["batches"], 4)
    resumed = trial(setup)
    resumed.restore(run.save())
    assert next(resumed["batches"]).item() == 11


def test_a_stream_with_a_new_batch_size_starts_a_new_epoch(trial, caplog):
    def setup(config):
        return {"batches": batches(DataLoader(Stream(), config["size"]))}

    run = trial(setup, {"size": 2})
    next(run["batches"])
    resumed = trial(setup, {"size": 5})
    resumed.restore(run.save())
    assert len(next(resumed["batches"])) == 5
    assert resumed["batches"].epoch == 1
    assert "batch size has changed" in caplog.text


@pytest.mark.parametrize(
    "loader", [[], DataLoader([]), DataLoader([1], 2, drop_last=True), DataLoader([1], sampler=[])]
)
def test_an_empty_loader_raises_instead_of_spinning(loader):
    with pytest.raises(ValueError, match="no batches in epoch 0"):
        next(batches(loader))


def test_bad_loaders_are_named():
    for wrong in (iter(DataLoader([1])), 3):
        with pytest.raises(TypeError, match="Pass the DataLoader itself"):
            batches(wrong)
    with pytest.raises(ValueError, match="persistent workers of a Doubling"):
        batches(Doubling([1], num_workers=1, persistent_workers=True))
    with pytest.raises(UnsavableState, match="copy.deepcopy failed"):
        next(batches(DataLoader([1], sampler=(row for row in [0]))))
