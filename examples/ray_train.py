"""A search in which each trial trains on two Ray Train workers. Kill it, and run it again to go on."""

import ray.train
import torch
from ray import tune
from ray.train.torch import TorchTrainer, get_device, prepare_model
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from tune_resume import DistributedLoop, SafeBOHB
from tune_resume.integrations.ray_train import fit

WORKERS = 2


def train_on_each_worker(config):
    loop = DistributedLoop(seed=ray.train.get_context().get_world_rank())
    inputs = torch.randn(256, 8, generator=torch.Generator().manual_seed(0))
    data = TensorDataset(inputs, inputs.sin().sum(1, keepdim=True))
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=16, sampler=sampler)
    model = prepare_model(nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 1)))
    optimizer = torch.optim.Adam(model.parameters(), config["lr"])
    loop.track(model=model, optimizer=optimizer)

    for epoch in loop.steps():
        sampler.set_epoch(epoch)
        total = torch.zeros((), device=get_device())
        for x, y in loader:
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(x.to(get_device())), y.to(get_device()))
            loss.backward()
            optimizer.step()
            total += loss.detach()
        torch.distributed.all_reduce(total)  # Tune gets rank 0's result
        loop.report({"loss": total.item() / len(loader) / WORKERS})


def trial(config):
    scaling = ray.train.ScalingConfig(num_workers=WORKERS)
    fit(TorchTrainer(train_on_each_worker, train_loop_config=config, scaling_config=scaling))


if __name__ == "__main__":
    ray.init(num_cpus=1 + WORKERS)  # one for the trial's own function
    analysis = tune.run(
        trial,
        config={"lr": tune.grid_search([0.03, 0.001])},
        metric="loss",
        mode="min",
        scheduler=SafeBOHB(max_t=4, reduction_factor=4),
        max_concurrent_trials=1,  # Tune does not know of the workers, so this must leave room for them
        name="ray_train",
        resume="AUTO",
        max_failures=3,
        reuse_actors=True,
    )
    print(analysis.best_config, analysis.best_result["loss"])
