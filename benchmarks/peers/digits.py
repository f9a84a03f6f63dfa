"""The training that every contender tunes: scikit-learn's MLP on its handwritten digits."""

import json
import os
import time

import numpy as np
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

MAX_T, REDUCTION_FACTOR, WORKERS = 27, 3, 2
EPOCHS_A_STEP = 10
# Each is sampled on a log scale.
RANGES = {"lr": (1e-5, 1e-1), "decay": (1e-6, 10.0), "noise": (0.01, 1.0), "width": (8.0, 256.0)}
STEP_LOG = "BENCHMARK_STEP_LOG"
CLASSES = np.arange(10)


class Training:
    def __init__(self, config):
        self.config, self.steps = {name: float(config[name]) for name in RANGES}, 0
        images, labels = load_digits(return_X_y=True)
        split = train_test_split(images / 16, labels, test_size=1 / 3, random_state=0, stratify=labels)
        self.images, self.held_out_images, self.labels, self.held_out_labels = split
        self.generator = np.random.default_rng(0)
        self.model = MLPClassifier(
            [round(config["width"])] * 2,
            learning_rate_init=config["lr"],
            alpha=config["decay"],
            batch_size=64,
            random_state=0,
        )

    def step(self):
        """Returns the validation loss. It is also logged here, so that all contenders are measured alike."""
        images = np.tile(self.images, (EPOCHS_A_STEP, 1))
        images += self.generator.normal(0, self.config["noise"], images.shape)
        self.model.partial_fit(images, np.tile(self.labels, EPOCHS_A_STEP), classes=CLASSES)
        loss = log_loss(self.held_out_labels, self.model.predict_proba(self.held_out_images))
        self.steps += 1
        with open(os.environ[STEP_LOG], "a") as log:
            line = {"time": time.time(), "config": str(self.config), "step": self.steps, "loss": loss}
            log.write(json.dumps(line) + "\n")
        return loss

    def state(self):
        """For the contenders whose checkpoints are written by hand."""
        return {"model": self.model, "generator": self.generator, "steps": self.steps}
