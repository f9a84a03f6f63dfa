"""Training by steps, with `batches` and with a bare `StatefulDataLoader`."""

import random

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import tune_resume
from tests.frameworks.harness import mark_step

ROWS = 22


def clean(row):
    return torch.arange(row, row + 4.0).sin()


def augmented(row):
    return clean(row) + torch.randn(4) * random.random() + np.random.normal()


class Rows(Dataset):
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        return self.read(row)


class Stream(IterableDataset):
    def __iter__(self):
        rows = self.share()
        random.shuffle(rows)
        return map(augmented, rows)

    def share(self):
        """The first worker gets fewer rows than the second, so it ends earlier."""
        info = get_worker_info()
        return list(range(ROWS) if info is None else (range(8), range(8, ROWS))[info.id])


class SeekableStream(Stream):
    def __init__(self):
        self.position = 0

    def __iter__(self):
        rows = self.share()
        while self.position < len(rows):
            self.position += 1
            yield augmented(rows[self.position - 1])
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Jitter:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __call__(self, row):
        return clean(row) + self.generator.normal()


PERSISTENT = {"num_workers": 2, "persistent_workers": True}
LOADERS = {
    "plain": lambda: DataLoader(Rows(augmented), 4, shuffle=True),
    "persistent workers": lambda: DataLoader(Rows(augmented), 4, shuffle=True, **PERSISTENT),
    "stream": lambda: DataLoader(Stream(), 4, num_workers=2),
    "stateful": lambda: StatefulDataLoader(Rows(augmented), 4, shuffle=True),
    "stateful, own generators": lambda: StatefulDataLoader(
        Rows(Jitter()), 4, shuffle=True, generator=torch.Generator().manual_seed(1)
    ),
    "stateful, workers": lambda: StatefulDataLoader(Rows(augmented), 4, shuffle=True, num_workers=2),
    "stateful, workers with generators": lambda: StatefulDataLoader(Rows(Jitter()), 4, num_workers=2),
    "stateful, clean workers": lambda: StatefulDataLoader(Rows(clean), 4, shuffle=True, num_workers=2),
    "stateful, distributed": lambda: StatefulDataLoader(
        Rows(augmented), 2, sampler=StatefulDistributedSampler(range(ROWS), 2, 0)
    ),
    "stateful stream": lambda: StatefulDataLoader(SeekableStream(), 4),
    "stateful stream, workers": lambda: StatefulDataLoader(SeekableStream(), 4, **PERSISTENT),
}


def make_model():
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))


def learn(model, optimizer, rows):
    optimizer.zero_grad()
    loss = (model(rows) - 1).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()


def epoch_after_epoch(loader):
    while True:
        yield from loader


class IteratorFirst:
    """`iter(loader)` comes before the restore, and again whenever an epoch ends."""

    def __init__(self, loader):
        self.loader, self.iterator = loader, iter(loader)

    def __next__(self):
        try:
            return next(self.iterator)
        except StopIteration:
            self.iterator = iter(self.loader)
            return next(self.iterator)


class NewEpochEachStep:
    def __init__(self, loader, read):
        self.loader, self.read = loader, read

    def __next__(self):
        return self.read(self.loader)


READERS = {
    "batches": tune_resume.batches,
    "generator": epoch_after_epoch,
    "iterator": IteratorFirst,
    "tracked iterator": IteratorFirst,
    "whole epochs": lambda loader: NewEpochEachStep(loader, lambda loader: torch.cat(list(loader))),
    "first batch": lambda loader: NewEpochEachStep(loader, lambda loader: next(iter(loader))),
}


def train(config):
    loop = tune_resume.Loop(config["folder"])
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    loader = LOADERS[config["loader"]]()
    batches = READERS[config["reader"]](loader)
    loop.track(model=model, optimizer=optimizer, loader=loader)
    if config["reader"] in ("batches", "tracked iterator"):
        loop.track(batches=batches)
    for step in loop.steps(15):
        mark_step(config, step)
        loop.report({"loss": learn(model, optimizer, next(batches))})
    return model.state_dict()


class Train(tune_resume.ResumableTrainable):
    def setup(self, config):
        self.model = make_model()
        self.optimizer = torch.optim.Adam(self.model.parameters(), config["lr"])
        self.batches = tune_resume.batches(LOADERS["persistent workers"]())

    def step(self):
        mark_step(self.config, self.iteration)
        return {"loss": sum(learn(self.model, self.optimizer, next(self.batches)) for _ in range(4))}


def load_weights(checkpoint):
    model = make_model()
    tune_resume.load(checkpoint, model=model)
    return model.state_dict()
