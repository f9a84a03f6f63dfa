"""accelerate's quick tour, with gradient accumulation and mixed precision."""

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader, IterableDataset

import tune_resume
from tests.frameworks.harness import mark_step


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.randn(4) for _ in range(20))


def make_model():
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))


def prepare(config):
    accelerator = Accelerator(
        cpu=True,
        gradient_accumulation_steps=3,
        mixed_precision=config.get("precision", "no"),
        dataloader_config=DataLoaderConfiguration(**config.get("loader", {})),
    )
    if config.get("has_scaler"):  # accelerate makes one only on a GPU
        accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters(), config.get("lr", 0.01))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9)
    is_stream = config.get("is_stream", False)
    loader = DataLoader(Stream() if is_stream else torch.randn(20, 4), 4, shuffle=not is_stream)
    return accelerator, *accelerator.prepare(model, optimizer, loader, scheduler)


def learn(accelerator, model, optimizer, scheduler, rows):
    with accelerator.accumulate(model):
        loss = (model(rows) - 1).square().mean()
        accelerator.backward(loss)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return loss.item()


def train(config):
    loop = tune_resume.Loop(config["folder"])
    accelerator, model, optimizer, loader, scheduler = prepare(config)
    if config.get("tracks_accelerator"):
        loop.track(model=model, accelerator=accelerator)
    else:
        loop.track(model=model, optimizer=optimizer, loader=loader, scheduler=scheduler)
    if config["reader"] == "batches":
        loop.track(batches=(batches := tune_resume.batches(loader)))
    else:
        batches = (rows for _ in range(3) for rows in loader)
    for step in loop.steps(10):
        mark_step(config, step)
        for rows in loader if config["reader"] == "epochs" else [next(batches)]:
            learn(accelerator, model, optimizer, scheduler, rows)
    scale = accelerator.scaler and accelerator.scaler.get_scale()
    return {"weights": model.state_dict(), "rate": scheduler.get_last_lr(), "scale": scale}


class Train(tune_resume.ResumableTrainable):
    def setup(self, config):
        self.accelerator, self.model, self.optimizer, self.loader, self.scheduler = prepare(config)

    def step(self):
        mark_step(self.config, self.iteration)
        objects = self.accelerator, self.model, self.optimizer, self.scheduler
        return {"loss": sum(learn(*objects, rows) for rows in self.loader)}


def load_weights(checkpoint):
    model = make_model()
    tune_resume.load(checkpoint, model=model)
    return model.state_dict()
