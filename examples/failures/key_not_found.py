"""A checkpoint meets code from another branch. One error lists all that differs, and the ways on."""

import tempfile

import torch
from torch import nn

from tune_resume import ResumableTrainable, StateMismatch


class Before(ResumableTrainable):
    def layers(self):
        return {"body": nn.Linear(4, 16), "head": nn.Linear(16, 1)}

    def setup(self, config):
        self.model = nn.ModuleDict(self.layers())
        self.optimizer = torch.optim.Adam(self.model.parameters(), config["lr"])

    def step(self):
        x = torch.randn(32, 4)
        for layer in self.model.values():
            x = layer(x)
        self.optimizer.zero_grad()
        (loss := x.pow(2).mean()).backward()
        self.optimizer.step()
        return {"loss": loss.item()}


class After(Before):
    def layers(self):
        return {"body": nn.Linear(4, 16), "norm": nn.LayerNorm(16), "head": nn.Linear(16, 3)}


class AfterWithNewParts(After):
    allow_missing = ("model.norm", "model.head")


def main(folder):
    old = Before({"lr": 0.01})
    old.train()
    old.save(folder)
    try:
        After({"lr": 0.02}).restore(folder)
    except StateMismatch as error:
        print(error)
    new = AfterWithNewParts({"lr": 0.02})
    new.restore(folder)
    print("With the new parts named, it goes on to iteration", new.train()["training_iteration"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
