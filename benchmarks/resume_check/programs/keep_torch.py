"""torch programs that lose nothing that training depends on."""

import os
import time

import torch
from ray import tune
from torch import nn
from torch.utils.data import DataLoader, random_split

from benchmarks.resume_check.programs.common import EPOCHS, rounding_noise
from benchmarks.resume_check.programs.common_torch import (
    evaluate,
    load_checkpoint,
    make_dataset,
    make_model,
    report_with_checkpoint,
    train_epoch,
)
from tune_resume import Loop, ResumableTrainable


class FullRecipe(ResumableTrainable):
    def setup(self, config):
        training, self.validation = random_split(make_dataset(), [0.8, 0.2])
        self.loader = DataLoader(training, batch_size=32, shuffle=True)
        self.model = nn.Sequential(nn.BatchNorm1d(8), make_model(dropout=0.2))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), config["lr"])
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, EPOCHS)

    def step(self):
        train_epoch(self.model, self.optimizer, self.loader)
        self.scheduler.step()
        return {**evaluate(self.model, self.validation), "lr": self.scheduler.get_last_lr()[0]}


class NoisyGradients(ResumableTrainable):
    def setup(self, config):
        self.model, self.loader = make_model(), DataLoader(make_dataset(), batch_size=32, shuffle=True)
        self.optimizer = torch.optim.Adam(self.model.parameters(), config["lr"])

    def step(self):
        for inputs, labels in self.loader:
            self.optimizer.zero_grad()
            nn.functional.cross_entropy(self.model(inputs), labels).backward()
            for parameter in self.model.parameters():
                parameter.grad *= torch.tensor(rounding_noise(parameter.shape))
            self.optimizer.step()
        return evaluate(self.model, make_dataset(seed=1))


def array_metrics(config):
    model, loader = make_model(dropout=0.2), DataLoader(make_dataset(), batch_size=32, shuffle=True)
    optimizer = torch.optim.Adam(model.parameters(), config["lr"])
    start = 0
    if saved := load_checkpoint():
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        torch.set_rng_state(saved["rng"])
        start = saved["epoch"] + 1
    for epoch in range(start, EPOCHS):
        last_loss = train_epoch(model, optimizer, loader)
        norms = torch.stack([parameter.detach().norm() for parameter in model.parameters()]).numpy()
        metrics = {**evaluate(model, make_dataset(seed=1)), "train_loss": last_loss.item(), "norms": norms}
        state = {"epoch": epoch, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
        report_with_checkpoint(metrics, {**state, "rng": torch.get_rng_state()})


class TensorMetrics(tune.Trainable):
    def setup(self, config):
        self.model, self.shuffler = make_model(), torch.Generator()
        self.loader = DataLoader(make_dataset(), batch_size=32, shuffle=True, generator=self.shuffler)
        self.optimizer = torch.optim.SGD(self.model.parameters(), config["lr"], momentum=0.9)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, step_size=2)

    def step(self):
        self.shuffler.manual_seed(self.iteration)  # as DistributedSampler.set_epoch does
        self.last_loss = train_epoch(self.model, self.optimizer, self.loader)  # still has its grad_fn
        self.scheduler.step()
        return {**evaluate(self.model, make_dataset(seed=1)), "train_loss": self.last_loss}

    def save_checkpoint(self, checkpoint_dir):
        state = {name: getattr(self, name).state_dict() for name in ("model", "optimizer", "scheduler")}
        torch.save(state, os.path.join(checkpoint_dir, "checkpoint.pt"))

    def load_checkpoint(self, checkpoint_dir):
        for name, state in torch.load(os.path.join(checkpoint_dir, "checkpoint.pt")).items():
            getattr(self, name).load_state_dict(state)


def loop_with_throughput(config):
    loop = Loop()
    model, loader = make_model(dropout=0.2), DataLoader(make_dataset(), batch_size=32, shuffle=True)
    optimizer = torch.optim.Adam(model.parameters(), config["lr"])
    loop.track(model=model, optimizer=optimizer)
    launched = time.time()
    for epoch in loop.steps(EPOCHS):
        t0 = time.time()
        train_epoch(model, optimizer, loader)
        dt = time.time() - t0
        speed = {"dt": dt, "img/s": round(256 / dt), "eta": dt * (EPOCHS - epoch), "up": t0 - launched}
        loop.report({**evaluate(model, make_dataset(seed=1)), **speed})
