"""A reused worker frees the last trial's weights before the next trial builds its own."""

import gc
import weakref

import pytest

from tune_resume import ResumableTrainable

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def _no_automatic_collection():
    gc.disable()
    yield
    gc.enable()


class Models:
    def __init__(self):
        self.made, self.alive_before_each = [], []

    def make(self):
        self.alive_before_each.append(sum(weight() is not None for weight in self.made))
        model = torch.nn.Linear(4, 4)
        self.made.append(weakref.ref(model.weight))
        return model


@pytest.mark.parametrize("has_own_cycle", [False, True])
def test_reset_frees_them_and_collects_only_if_it_must(tmp_path, monkeypatch, has_own_cycle):
    models, collections, collect = Models(), [], gc.collect
    monkeypatch.setattr(gc, "collect", lambda: collections.append(collect()))

    class Train(ResumableTrainable):
        def setup(self, config):
            self.model = models.make()
            self.optimizer = torch.optim.Adam(self.model.parameters())
            self.adjacency = torch.eye(4).to_sparse()
            if has_own_cycle:
                self.model.holders = [self.model]

        def step(self):
            self.model(torch.ones(4)).sum().backward()
            self.optimizer.step()
            return {}

    torch.optim.Adam([torch.ones(1)])  # the first one imports modules, which hold on to the caller's frames
    trainable = Train()
    for trial in range(2):
        trainable.train()
        trainable.restore(trainable.save(tmp_path / str(trial)))
        trainable.reset({"trial": trial})
    assert models.alive_before_each == [0, 0, 0]
    assert len(collections) == 2 * has_own_cycle
