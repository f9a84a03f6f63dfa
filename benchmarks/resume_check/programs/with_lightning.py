"""Two Lightning programs: the first loses state at a resume, and the second does not."""

import tempfile

import lightning
import torch
from ray.tune.integration.pytorch_lightning import TuneReportCheckpointCallback
from torch.utils.data import DataLoader

from benchmarks.resume_check.programs.common import EPOCHS
from benchmarks.resume_check.programs.common_torch import make_dataset, make_model
from tune_resume import Loop

QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Classifier(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.lr, self.layers = lr, make_model(dropout=0.1)

    def training_step(self, batch, index):
        return torch.nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("val_loss", torch.nn.functional.cross_entropy(self.layers(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


def loaders():
    return DataLoader(make_dataset(), batch_size=32, shuffle=True), DataLoader(make_dataset(seed=1), 256)


def lightning_restarts(config):
    report = TuneReportCheckpointCallback({"loss": "val_loss"}, on="validation_end")
    trainer = lightning.Trainer(max_epochs=EPOCHS, callbacks=[report], **QUIET)
    trainer.fit(Classifier(config["lr"]), *loaders())  # with no ckpt_path


class Commit(lightning.Callback):
    def __init__(self, loop):
        self.loop = loop

    def on_train_epoch_end(self, trainer, module):
        with tempfile.TemporaryDirectory() as folder:
            trainer.save_checkpoint(f"{folder}/last.ckpt")
            self.loop.report({"loss": trainer.callback_metrics["val_loss"].item()}, folder=folder)


def lightning_with_loop(config):
    loop = Loop()
    model = Classifier(config["lr"])
    trainer = lightning.Trainer(max_epochs=EPOCHS, callbacks=[Commit(loop)], **QUIET)
    saved = loop.restore()
    trainer.fit(model, *loaders(), ckpt_path=saved and saved / "last.ckpt")
