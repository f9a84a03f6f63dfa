"""A DDP or FSDP2 script that resumes exactly, whichever rank is killed and whenever.

    torchrun --standalone --nproc-per-node 2 examples/torchrun_resume.py runs/ranks [--fsdp]

Kill a rank, and run the same command again. It ends with the same weights as an unbroken run.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from tune_resume import DistributedLoop, batches, load


def network():
    return nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))


def train(folder, steps, fsdp, device):
    loop = DistributedLoop(folder, seed=dist.get_rank())  # before the model, since it seeds

    model = network().to(device)
    if fsdp:
        fully_shard(model, mesh=init_device_mesh(device.type, (dist.get_world_size(),)))
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)

    inputs = torch.randn(512, 8, generator=torch.Generator().manual_seed(0))  # the same rows on all ranks
    dataset = TensorDataset(inputs, inputs.sum(1, keepdim=True))
    data = batches(DataLoader(dataset, batch_size=32, sampler=DistributedSampler(dataset)))

    loop.track(model=model, optimizer=optimizer, data=data)
    for step in loop.steps(steps):
        x, y = next(data)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
        loop.report({"loss": loss})
        if dist.get_rank() == 0 and step % 10 == 0:
            print(f"step {step}, epoch {data.epoch}: loss {loss.item():.4f}", flush=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--fsdp", action="store_true")
    options = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if device.type == "cpu" else "nccl")
    train(options.folder, options.steps, options.fsdp, device)
    dist.destroy_process_group()

    if os.environ["RANK"] == "0":  # the checkpoint loads into a plain model, with no process group
        model = network()
        load(options.folder, model=model)
        print("sum of the weights:", sum(weight.sum().item() for weight in model.parameters()))


if __name__ == "__main__":
    main()
