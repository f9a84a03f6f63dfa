"""A Lightning program whose features the config turns on. A step is one training batch."""

import copy
import os
import random

import lightning
import numpy as np
import torch
import torch._dynamo  # an optimizer imports it, which would take seconds in each forked process
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, GradientAccumulationScheduler, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler, random_split

import tune_resume
from tests.frameworks.harness import mark_step
from tune_resume.integrations.lightning import ResumeCallback

BATCHES = 6  # in an epoch
SCORES = [3.0, 1.0, 2.0, 2.1, 2.2, 2.3, 2.4, 2.5, 2.6, 2.7, 2.8, 2.9]  # by validation: the second is the best


class NoisyRows(Dataset):
    def __init__(self):
        self.x = torch.randn(32, 4)
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = torch.randn(4) + random.random() + np.random.rand() + self.rng.random()
        return self.x[index] + 0.1 * noise, self.x[index].sum(0, keepdim=True)


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        for index in torch.randperm(len(self.rows)).tolist():
            yield self.rows[index]


class Data(lightning.LightningDataModule):
    def __init__(self, config):
        super().__init__()
        self.kind, self.options = config.get("data"), config.get("loader", {})

    def setup(self, stage):
        self.train_rows, self.val_rows = random_split(NoisyRows(), [4 * BATCHES, 8])
        if self.kind == "sampler":  # so that the validation has a generator of its own
            self.val_rows = copy.deepcopy(self.val_rows)

    def train_dataloader(self):
        if self.kind == "stream":
            return DataLoader(Stream(self.train_rows), 4)
        if self.kind == "sampler":
            generator = torch.Generator().manual_seed(1)
            sampler = WeightedRandomSampler(range(1, 4 * BATCHES + 1), 4 * BATCHES, generator=generator)
            return DataLoader(self.train_rows, 4, sampler=sampler, **self.options)
        loader = DataLoader(self.train_rows, 4, shuffle=True, **self.options)
        return [loader, DataLoader(self.val_rows, 4, shuffle=True)] if self.kind == "two" else loader

    def val_dataloader(self):
        return DataLoader(self.val_rows, 4, **self.options)


class Model(lightning.LightningModule):
    def __init__(self, lr=0.05, plateau=None):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))
        self.error = torchmetrics.MeanAbsoluteError()

    def on_train_start(self):
        self.steps, self.val_losses = 0, []  # Lightning does not save these

    def on_train_epoch_start(self):
        self.shift = torch.rand(())

    def training_step(self, batch, index):
        pairs = batch if isinstance(batch[0], list) else [batch]
        loss = sum(nn.functional.mse_loss(self.layers(x + self.shift), y) for x, y in pairs)
        self.steps += 1
        self.log("train_loss", loss, on_epoch=True)
        return loss / self.steps**0.1

    def validation_step(self, batch, index):
        self.log("loss", nn.functional.mse_loss(self.layers(batch[0]), batch[1]))
        self.error(self.layers(batch[0]), batch[1])
        self.log("error", self.error)

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            self.log("score", SCORES[len(self.val_losses)])
            self.val_losses.append(self.trainer.callback_metrics["loss"].item())

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
        if self.hparams.plateau is None:
            self.optimizer = optimizer
            steps = min(self.trainer.estimated_stepping_batches, 100)  # this makes the training loader
            scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps if steps > 0 else 100)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return [optimizer], [{"scheduler": scheduler, "monitor": "score", **self.hparams.plateau}]


class MarkSteps(lightning.Callback):
    def __init__(self, config):
        self.config = config

    def on_train_batch_start(self, trainer, model, batch, index):
        mark_step(self.config, trainer.current_epoch * BATCHES + index)

    def on_train_end(self, trainer, model):
        mark_step(self.config, -1)


def train(config):
    if config.get("split_first"):
        data = Data(config)
        data.setup("fit")
        data.setup = lambda stage: None
    resume = ResumeCallback(config["folder"], not_saved=config.get("not_saved", ()))
    model = Model(config.get("lr", 0.05), config.get("plateau"))
    if config.get("holds_generator"):
        model.numbers = (number for number in range(3))
    best = ModelCheckpoint(monitor="score", save_top_k=2, save_last=True)
    callbacks = [MarkSteps(config), best, resume]
    if config.get("patience"):
        callbacks.append(EarlyStopping("score", patience=config["patience"]))
    if config.get("accumulate"):
        callbacks.append(GradientAccumulationScheduler({0: config["accumulate"]}))
    options = {
        "max_epochs": 4,
        "accelerator": "cpu",
        "enable_model_summary": False,
        **config.get("trainer", {}),
    }
    trainer = lightning.Trainer(callbacks=callbacks, default_root_dir=config["records"], **options)
    ckpt_path = None if config.get("forgets_path") else resume.checkpoint
    trainer.fit(model, datamodule=data if config.get("split_first") else Data(config), ckpt_path=ckpt_path)
    return {
        "weights": model.state_dict(),
        "val_losses": model.val_losses,
        "val_rows": trainer.datamodule.val_rows.indices,
        "counters": [trainer.global_step, trainer.current_epoch, model.steps],
        "lr": trainer.optimizers[0].param_groups[0]["lr"],
        "error": trainer.callback_metrics["error"],
        "best": [os.path.basename(best.best_model_path), best.best_model_score],
        "best_weights": Model.load_from_checkpoint(best.best_model_path).state_dict(),
        "next_random_number": torch.rand(()),
    }


def trainable(config):
    train(config)


def load_both_ways(checkpoint):
    model = Model()
    tune_resume.load(checkpoint, model=model)
    return [model.state_dict(), Model.load_from_checkpoint(f"{checkpoint}/last.ckpt").state_dict()]
