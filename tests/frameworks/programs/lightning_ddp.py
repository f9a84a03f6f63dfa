"""The Lightning program on several ranks. As a script, it takes its config as JSON."""

import json
import os
import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.frameworks.programs.ranks import keep_value, mark_ranks_step
from tests.frameworks.programs.with_lightning import Data, Model
from tune_resume.integrations.lightning import ResumeCallback


class Records(lightning.Callback):
    def __init__(self, config):
        self.config = config

    def on_train_batch_start(self, trainer, model, batch, index):
        step = trainer.current_epoch * trainer.num_training_batches + index
        mark_ranks_step(self.config, trainer.global_rank, step)

    def on_train_end(self, trainer, model):
        best = trainer.checkpoint_callback.best_model_path
        value = {
            "weights": model.state_dict(),
            "val_losses": model.val_losses,
            "counters": [trainer.global_step, model.steps],
            "best": [os.path.basename(best), torch.load(best, weights_only=False)["state_dict"]],
            "next_random_number": torch.rand(()),
        }
        keep_value(self.config, trainer.global_rank, value)


def train(config):
    resume = ResumeCallback(config["folder"])
    trainer = lightning.Trainer(
        callbacks=[Records(config), ModelCheckpoint(monitor="score"), resume],
        default_root_dir=config["records"],
        max_epochs=3,
        accelerator="cpu",
        devices=config["ranks"],
        enable_progress_bar=False,
        **{"strategy": "ddp_fork", **config.get("trainer", {})},
    )
    trainer.fit(Model(), datamodule=Data(config), ckpt_path=resume.checkpoint)


if __name__ == "__main__":
    train(json.loads(sys.argv[1]))
