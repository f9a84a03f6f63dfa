"""torch programs that lose state at a resume. A comment marks each mistake."""

import os

import torch
from ray import tune
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, random_split

from benchmarks.resume_check.programs.common import EPOCHS
from benchmarks.resume_check.programs.common_torch import (
    evaluate,
    load_checkpoint,
    make_dataset,
    make_model,
    report_with_checkpoint,
    train_epoch,
)
from tune_resume import Loop


def forgets_adam(config):
    torch.manual_seed(0)
    model, loader = make_model(), DataLoader(make_dataset(), batch_size=32)
    optimizer = torch.optim.Adam(model.parameters(), config["lr"])
    start = 0
    if saved := load_checkpoint():
        model.load_state_dict(saved["model"])  # and not the optimizer
        start = saved["epoch"] + 1
    for epoch in range(start, EPOCHS):
        train_epoch(model, optimizer, loader)
        state = {"epoch": epoch, "model": model.state_dict()}
        report_with_checkpoint(evaluate(model, make_dataset(seed=1)), state)


def forgets_step_schedule(config):
    torch.manual_seed(0)
    model, loader = make_model(), DataLoader(make_dataset(), batch_size=32)
    optimizer = torch.optim.SGD(model.parameters(), config["lr"], momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=5, gamma=0.1)  # counts from 0 again
    start = 0
    if saved := load_checkpoint():
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        start = saved["epoch"] + 1
    for epoch in range(start, EPOCHS):
        train_epoch(model, optimizer, loader)
        scheduler.step()
        state = {"epoch": epoch, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
        report_with_checkpoint(evaluate(model, make_dataset(seed=1)), state)


def redraws_split(config):
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), config["lr"], momentum=0.9)
    start = 0
    if saved := load_checkpoint():
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        start = saved["epoch"] + 1
    training, validation = random_split(make_dataset(), [0.8, 0.2])  # nothing is seeded
    loader = DataLoader(training, batch_size=32, shuffle=True)
    for epoch in range(start, EPOCHS):
        train_epoch(model, optimizer, loader)
        state = {"epoch": epoch, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
        report_with_checkpoint(evaluate(model, validation), state)


class SavesModelAndOptimizer(tune.Trainable):
    def save_checkpoint(self, checkpoint_dir):
        state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        torch.save(state, os.path.join(checkpoint_dir, "checkpoint.pt"))

    def load_checkpoint(self, checkpoint_dir):
        state = torch.load(os.path.join(checkpoint_dir, "checkpoint.pt"))
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])


class ForgetsCosineSchedule(SavesModelAndOptimizer):
    def setup(self, config):
        torch.manual_seed(0)
        self.model, self.loader = make_model(), DataLoader(make_dataset(), batch_size=32)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), config["lr"])
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, EPOCHS)  # not saved

    def step(self):
        train_epoch(self.model, self.optimizer, self.loader)
        self.scheduler.step()
        return evaluate(self.model, make_dataset(seed=1))


class ForgetsEma(SavesModelAndOptimizer):
    def setup(self, config):
        torch.manual_seed(0)
        self.model, self.loader = make_model(), DataLoader(make_dataset(), batch_size=32)
        self.optimizer = torch.optim.SGD(self.model.parameters(), config["lr"], momentum=0.9)
        self.ema = AveragedModel(self.model, multi_avg_fn=get_ema_multi_avg_fn(0.9))  # not saved

    def step(self):
        train_epoch(self.model, self.optimizer, self.loader)
        self.ema.update_parameters(self.model)
        return evaluate(self.ema, make_dataset(seed=1))


class ForgetsGenerator(SavesModelAndOptimizer):
    def setup(self, config):
        torch.manual_seed(0)  # each resume repeats the first epoch's order and dropout masks
        self.model = make_model(dropout=0.2)
        self.loader = DataLoader(make_dataset(), batch_size=32, shuffle=True)
        self.optimizer = torch.optim.SGD(self.model.parameters(), config["lr"], momentum=0.9)

    def step(self):
        train_epoch(self.model, self.optimizer, self.loader)
        return evaluate(self.model, make_dataset(seed=1))


def untracked_optimizer(config):
    loop = Loop()
    model, loader = make_model(), DataLoader(make_dataset(), batch_size=32, shuffle=True)
    optimizer = torch.optim.RMSprop(model.parameters(), config["lr"])
    loop.track(model=model)  # and not the optimizer
    for _ in loop.steps(EPOCHS):
        train_epoch(model, optimizer, loader)
        loop.report(evaluate(model, make_dataset(seed=1)))
