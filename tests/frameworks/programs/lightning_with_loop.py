"""The recipe of release 0.1.0, which commits Lightning's checkpoint through `Loop`. It must keep working."""

import tempfile

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tune_resume import Loop


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1))

    def training_step(self, batch, index):
        loss = nn.functional.mse_loss(self.layers(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


class Commit(lightning.Callback):
    def __init__(self, loop):
        self.loop = loop

    def on_train_epoch_end(self, trainer, module):
        with tempfile.TemporaryDirectory() as folder:
            trainer.save_checkpoint(f"{folder}/last.ckpt")
            self.loop.report({"loss": trainer.callback_metrics["loss"].item()}, folder=folder)


def train(folder, epochs=6, callbacks=()):
    loop = Loop(folder)  # inside Tune, Loop()
    model, x = Regressor(), torch.randn(128, 8)
    batches = DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), batch_size=32, shuffle=True)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=epochs, callbacks=[Commit(loop), *callbacks], **quiet)
    saved = loop.restore()  # last, since it also sets the generators, which Lightning does not save
    trainer.fit(model, batches, ckpt_path=saved and saved / "last.ckpt")
    return model.state_dict()
