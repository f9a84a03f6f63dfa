"""A BOHB search for a small network on scikit-learn's digits. Kill it, and run it again to go on."""

import torch
from ray import tune
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from tune_resume import ResumableTrainable, SafeBOHB

SPACE = {
    "lr": tune.loguniform(1e-4, 1e-1),
    "width": tune.lograndint(16, 256),
    "dropout": tune.uniform(0, 0.5),
}


class Digits(ResumableTrainable):
    seed = 0  # the same split for every trial

    def setup(self, config):
        images, labels = load_digits(return_X_y=True)
        data = TensorDataset(torch.tensor(images / 16).float(), torch.tensor(labels))
        train, self.held_out = random_split(data, [0.8, 0.2])
        self.batches = DataLoader(train, batch_size=32, shuffle=True)
        width, dropout = config["width"], nn.Dropout(config["dropout"])
        self.model = nn.Sequential(nn.Linear(64, width), nn.ReLU(), dropout, nn.Linear(width, 10))
        self.optimizer = torch.optim.Adam(self.model.parameters(), config["lr"])

    def step(self):
        self.model.train()
        for images, labels in self.batches:
            self.optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(self.model(images), labels)).backward()
            self.optimizer.step()
        images, labels = self.held_out[:]
        right = self.model.eval()(images).argmax(1) == labels
        return {"accuracy": right.float().mean().item(), "loss": loss.item()}


def search(max_t=9, name="digits", **options):
    return tune.run(
        Digits,
        config=SPACE,
        num_samples=17,
        metric="accuracy",
        mode="max",
        scheduler=SafeBOHB(max_t=max_t, seed=0),
        name=name,
        resume="AUTO",
        reuse_actors=True,
        **options,
    )


if __name__ == "__main__":
    print(search().best_config)
