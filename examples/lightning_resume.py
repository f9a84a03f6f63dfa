"""A Lightning program that resumes exactly. Three of its lines are there for that.

Kill it, and run it again to go on: python examples/lightning_resume.py runs/lightning
"""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from tune_resume.integrations.lightning import ResumeCallback  # 1


class Data(lightning.LightningDataModule):
    def setup(self, stage):
        x = torch.randn(160, 8)
        self.train_rows, self.val_rows = random_split(TensorDataset(x, x.sum(1, keepdim=True)), [128, 32])

    def train_dataloader(self):
        return DataLoader(self.train_rows, batch_size=32, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val_rows, batch_size=32)


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1))

    def training_step(self, batch, index):
        return nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("val_loss", nn.functional.mse_loss(self.layers(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"}}


def train(folder, epochs=6, callbacks=()):
    resume = ResumeCallback(folder)  # 2: first, since it seeds. Inside Tune, ResumeCallback()
    model = Regressor()
    callbacks = [EarlyStopping("val_loss"), ModelCheckpoint(monitor="val_loss"), *callbacks]
    trainer = lightning.Trainer(max_epochs=epochs, default_root_dir=folder, callbacks=[resume, *callbacks])
    trainer.fit(model, datamodule=Data(), ckpt_path=resume.checkpoint)  # 3
    return model


if __name__ == "__main__":
    train(sys.argv[1] if sys.argv[1:] else "runs/lightning")
