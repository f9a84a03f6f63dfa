"""A search whose trials run Ray Train. As a script, it is the driver, and takes its plan as JSON."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn

import tune_resume

EPOCHS = 4


def train(config, folder=None):
    """Returns the loss of each epoch that it ran. The ranks' data and generators differ."""
    rank = torch.distributed.get_rank()
    loop = tune_resume.DistributedLoop(folder, seed=rank)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1)))
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    loop.track(model=model, optimizer=optimizer)
    losses = []
    for epoch in loop.steps(EPOCHS):
        for x in torch.randn(3, 8, 4):
            optimizer.zero_grad()
            (loss := (model(x) - x.sum(1, keepdim=True)).square().mean()).backward()
            optimizer.step()
        if rank == 1 and "stage" in config:
            _note_and_kill(config, epoch)
        losses.append(config["floor"] + loss.item())
        loop.report({"loss": losses[-1]})
    return losses


def _note_and_kill(config, epoch):
    stage = Path(config["stage"])
    with (stage / "epochs").open("a") as file:
        file.write(f"{config['floor']} {epoch}\n")
    victim = config["kills"].get(str(epoch))
    if victim and not (stage / f"killed-{victim}").exists():
        (stage / f"killed-{victim}").touch()
        os.kill(os.getpid() if victim == "rank" else config[f"{victim}_pid"], signal.SIGKILL)
        time.sleep(600)  # Ray must end this rank; the epoch is not to be saved


def trial(config):
    import ray.train
    from ray.train.torch import TorchTrainer

    from tests.distributed.ray_train_search import train
    from tune_resume.integrations.ray_train import fit

    stage = Path(config["stage"])
    while config["floor"] and not (stage / "epochs").exists():  # the best trial gets the workers first
        time.sleep(0.1)
    process_ids = {"trial_pid": os.getpid(), "driver_pid": int((stage / "driver").read_text())}
    failures = ray.train.FailureConfig(max_failures=config["trains_retries"])
    trainer = TorchTrainer(
        train,
        train_loop_config={**config, **process_ids},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=str(stage / "train"), failure_config=failures),
    )
    fit(trainer)


def search(address, floors, **config):
    import ray
    from ray import tune

    Path(config["stage"], "driver").write_text(str(os.getpid()))
    ray.init(address=address)
    tune.run(
        trial,
        config={**config, "floor": tune.grid_search(floors)},
        metric="loss",
        mode="min",
        scheduler=tune_resume.SafeBOHB(max_t=EPOCHS, reduction_factor=4, verify_resume=False),
        storage_path=config["stage"],
        name="exp",
        resume="AUTO",
        max_failures=2,
        reuse_actors=True,
        verbose=0,
    )


if __name__ == "__main__":
    search(**json.loads(sys.argv[1]))
