"""What the ranks run: a training script, with faults that a test can switch on."""

import errno
import os
import random
import signal
import threading
import time
from pathlib import Path

import numpy as np
import torch
import torch._dynamo  # optimizers import it, and this is before the fork
import torch.distributed as dist
import torch.distributed.checkpoint
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from tune_resume import DistributedLoop, Loop, TuneResumeError, batches
from tune_resume.checkpoint.writer import CheckpointWriter

ROWS = 48


def network():
    """The odd widths make uneven shards, and the last bias leaves every rank but the first with none."""
    return nn.Sequential(
        nn.Linear(6, 33), nn.BatchNorm1d(33), nn.ReLU(), nn.Dropout(0.2), nn.Linear(33, 17), nn.Linear(17, 1)
    )


def parallel(net, how):
    if how == "plain":
        return net
    if how.startswith("ddp"):
        return nn.parallel.DistributedDataParallel(net, static_graph=how == "ddp_static")
    if how == "hsdp":
        mesh = init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("copies", "shards"))
    else:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(net[4], mesh=mesh)
    return fully_shard(net, mesh=mesh)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).tolist()


def learned(net, optimizer):
    """The weights and Adam's state. Collective, if they are sharded."""
    weights = optimizer.param_groups[0]["params"]
    adam = [{key: whole(value) for key, value in optimizer.state[weight].items()} for weight in weights]
    return {"weights": list(map(whole, weights)), "adam": adam, "lr": optimizer.param_groups[0]["lr"]}


def train(folder, how, steps=6, fault=None, save_every_s=None, start_from=None):
    """`fault` is (name of a function in this module, rank, step)."""
    rank = dist.get_rank()
    loop = DistributedLoop(
        folder, seed=0 if how == "hsdp" else rank, save_every_s=save_every_s, not_saved=["ran"]
    )
    net = network()
    model = parallel(net, how)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    inputs = torch.randn(ROWS, 6, generator=torch.Generator().manual_seed(1))
    dataset = TensorDataset(inputs, inputs.sum(1, keepdim=True), torch.arange(ROWS))
    data = batches(DataLoader(dataset, batch_size=6, sampler=DistributedSampler(dataset)))
    noise = np.random.default_rng(100 + rank)
    loop.track(model=model, optimizer=optimizer, schedule=schedule, data=data, noise=noise)
    if rank == 1:
        loop.track(only_here=(only_here := []))
    if start_from:
        loop.initialize_from(start_from, only=["model", "optimizer"])
    loop.state.update(losses=[], rows=[])
    ran = []
    for step in loop.steps(steps):
        if fault and fault[1:] == (rank, step):
            globals()[fault[0]](loop)
        x, y, rows = next(data)
        x = x + 0.1 * (noise.normal() + random.random() + np.random.rand())
        model.train()
        optimizer.zero_grad()
        loss = (model(x) - y).square().mean()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 2:  # validation leaves FSDP's outer parameters unsharded
            with torch.no_grad():
                model.eval()(inputs)
        loop.state["losses"].append(loss.item())
        loop.state["rows"].append(rows.tolist())
        if rank == 1:
            only_here.append(step)
        loop.report({"loss": loss})
        ran.append(step)
    own = {"state": loop.state, "mean": whole(net[1].running_mean), "next": torch.rand(1).item()}
    own["only_here"] = only_here if rank == 1 else None
    return {"ran": ran, "learned": learned(net, optimizer), "own": own}


def in_turn(*runs):
    """Several runs in one launch. Each is (function, arguments, options); a refusal is a result."""
    results = []
    for function, arguments, options in runs:
        before = dict(vars(CheckpointWriter))
        try:
            results.append(function(*arguments, **options))
        except (TuneResumeError, ValueError) as error:
            results.append(error)
        for name in ("write", "commit"):
            setattr(CheckpointWriter, name, before[name])
    return results


# Faults


def kill(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def kill_in_a_file(loop):
    write = CheckpointWriter.write

    def first_piece_only(chunks):
        yield next(iter(chunks()))
        kill()

    CheckpointWriter.write = lambda self, name, chunks: write(self, name, lambda: first_piece_only(chunks))


def kill_before_commit(loop):
    CheckpointWriter.commit = kill


def kill_after_commit(loop):
    commit = CheckpointWriter.commit
    CheckpointWriter.commit = lambda self, manifest: kill(commit(self, manifest))


def kill_soon(loop):
    threading.Timer(random.SystemRandom().uniform(0, 0.15), kill).start()


def fill_disk(loop):
    def write(self, name, chunks):
        raise OSError(errno.ENOSPC, "No space left on device")

    CheckpointWriter.write = write


def keep_an_iterator(loop):
    loop.state["lines"] = (line for line in "ab")


def report_no_folder(loop):
    loop.report({}, folder="no/such/folder")


# Other programs


def count(folder, steps=2, **objects):
    """Each argument is a list, by rank."""
    rank = dist.get_rank()
    loop = DistributedLoop(folder[rank] if isinstance(folder, list) else folder)
    loop.track(**{name: by_rank[rank] for name, by_rank in objects.items()})
    return list(loop.steps(steps[rank] if isinstance(steps, list) else steps))


def count_with_plain_loop(folder):
    loop = Loop(folder)
    dist.barrier()
    if dist.get_rank() == 1:
        dist.barrier()  # rank 0 is inside its step
    try:
        for _ in loop.steps(1):
            dist.barrier()
            dist.barrier()
    finally:
        if dist.get_rank() == 1:
            dist.barrier()


def with_clocks_that_disagree(folder):
    """By its own clock, rank 1 would save at every step. Rank 0's timer runs out in step 2."""
    rank, monotonic, ahead = dist.get_rank(), time.monotonic, [0.0]
    loop = DistributedLoop(folder, save_every_s=1000, not_saved=["ahead"])
    time.monotonic = lambda: monotonic() + ahead[0]
    try:
        for step in loop.steps(5):
            ahead[0] += 2000 if rank == 1 or step == 2 else 0
    finally:
        time.monotonic = monotonic


def with_own_files(folder, name):
    loop = DistributedLoop(folder)
    restored = loop.restore()
    found = {file.name: file.read_text() for file in restored.iterdir()} if restored else None
    own = Path(f"{folder}-of-{dist.get_rank()}")
    own.mkdir(exist_ok=True)
    for _ in loop.steps(1):
        (own / "same").write_text("on all ranks")
        (own / name.format(rank=dist.get_rank())).write_text(f"rank {dist.get_rank()}")
        loop.report({}, folder=own)
    return found


def with_many_weights(folder, steps):
    """A frozen layer, and enough parameters for the optimizer's state to be stored as columns."""
    loop = DistributedLoop(folder)
    model = nn.Sequential(nn.Linear(300, 300).requires_grad_(False), nn.Linear(300, 3))
    model.extend(nn.Linear(3, 3) for _ in range(130))
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model, mesh=mesh, ignored_params=set(model[0].parameters()))
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 0.01)
    loop.track(model=model, optimizer=optimizer)
    for step in loop.steps(steps):  # an update takes two steps, so every other save holds gradients
        model(torch.randn(2, 300)).sum().backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
    return [weight.to_local().tolist() for weight in optimizer.param_groups[0]["params"]]


def with_unreduced_gradients(folder):
    model = parallel(network(), "fsdp")
    model.set_requires_gradient_sync(False)
    for _ in DistributedLoop(folder, model=model).steps(1):
        model(torch.randn(4, 6)).sum().backward()


def with_shards_on_one_rank(folder):
    model, loop = parallel(network(), "fsdp"), DistributedLoop(folder)
    if dist.get_rank() == 0:
        loop.track(model=model)
    return list(loop.steps(1))


def with_a_stage_on_each_rank(folder):
    loop = DistributedLoop(folder, seed=dist.get_rank())
    loop.track(stage=nn.Linear(2, 2))
    return list(loop.steps(1))
