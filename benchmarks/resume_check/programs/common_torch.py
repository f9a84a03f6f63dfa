"""The model, data and training epoch that the torch programs share."""

import os
import tempfile

import torch
from ray import tune
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks.resume_check.programs.common import classification


def make_dataset(rows=256, seed=0):
    x, y = classification(rows, seed)
    return TensorDataset(torch.tensor(x, dtype=torch.float32), torch.tensor(y))


def make_model(dropout=0.0):
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(dropout), nn.Linear(32, 2))


def train_epoch(model, optimizer, loader):
    model.train()
    for inputs, labels in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
    return loss


@torch.no_grad()
def evaluate(model, dataset):
    model.eval()
    inputs, labels = dataset[:]
    outputs = model(inputs)
    return {
        "loss": nn.functional.cross_entropy(outputs, labels).item(),
        "accuracy": (outputs.argmax(1) == labels).float().mean().item(),
    }


def report_with_checkpoint(metrics, state):
    with tempfile.TemporaryDirectory() as folder:
        torch.save(state, os.path.join(folder, "checkpoint.pt"))
        tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))


def load_checkpoint():
    """What `report_with_checkpoint` saved, or None at the start."""
    checkpoint = tune.get_checkpoint()
    if not checkpoint:
        return None
    with checkpoint.as_directory() as folder:
        return torch.load(os.path.join(folder, "checkpoint.pt"))
