"""Fabric's tutorial, by epochs and by steps."""

import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from torch.utils.data import DataLoader, DistributedSampler

import tune_resume
from tests.frameworks.harness import mark_step


def make_model():
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))


def prepare(config):
    plugins = None
    if config.get("has_scaler"):  # Fabric makes one only on a GPU
        plugins = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", growth_interval=2))
    fabric = Fabric(accelerator="cpu", plugins=plugins)
    fabric.launch()
    model = make_model()
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), config.get("lr", 0.01)))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9)
    rows = torch.randn(20, 4)
    loader = fabric.setup_dataloaders(DataLoader(rows, 4, sampler=DistributedSampler(rows, 1, 0)))
    return fabric, model, optimizer, loader, scheduler


def learn(fabric, model, optimizer, scheduler, rows):
    optimizer.zero_grad()
    loss = (model(rows) - 1).square().mean()
    fabric.backward(loss)
    optimizer.step()
    scheduler.step()
    return loss.item()


def train(config):
    loop = tune_resume.Loop(config["folder"])
    fabric, model, optimizer, loader, scheduler = prepare(config)
    loop.track(model=model, optimizer=optimizer, loader=loader, scheduler=scheduler)
    if config["reader"] == "batches":
        loop.track(batches=(batches := tune_resume.batches(loader)))
    else:
        batches = (rows for _ in range(3) for rows in loader)
    for step in loop.steps(10):
        mark_step(config, step)
        for rows in loader if config["reader"] == "epochs" else [next(batches)]:
            learn(fabric, model, optimizer, scheduler, rows)
    scale = config.get("has_scaler") and fabric.strategy.precision.scaler.get_scale()
    return {"weights": model.state_dict(), "rate": scheduler.get_last_lr(), "scale": scale}


class Train(tune_resume.ResumableTrainable):
    def setup(self, config):
        self.fabric, self.model, self.optimizer, self.loader, self.scheduler = prepare(config)

    def step(self):
        mark_step(self.config, self.iteration)
        objects = self.fabric, self.model, self.optimizer, self.scheduler
        return {"loss": sum(learn(*objects, rows) for rows in self.loader)}


def load_weights(checkpoint):
    model = make_model()
    tune_resume.load(checkpoint, model=model)
    return model.state_dict()
