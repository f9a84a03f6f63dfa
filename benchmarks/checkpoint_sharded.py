"""A `DistributedLoop` save of sharded state, beside `torch.distributed.checkpoint.save` of the same state.

Two gloo ranks hold an FSDP2 model of 128 MiB and Adam's two moments: 384 MiB. Both savers sync their files;
ours also hashes them. The two take turns, and each time is the median of the slower rank's. The checkpoint
that ours prunes is deleted within its time, so torch's older checkpoint is too.

Memory is the most that a rank's resident size rose during one of our saves, the first one included.
"""

import os
import shutil
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks import rows
from tune_resume import DistributedLoop, load

RANKS, ROUNDS, LAYERS, WIDTH = 2, 9, 8, 2048
STATE_MIB = 3 * LAYERS * WIDTH * WIDTH * 4 // 2**20
TIME_LIMIT, MEMORY_LIMIT = 1.25, 0.25


def network():
    return torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))


def largest_on_any_rank(number):
    found = torch.tensor(number, dtype=torch.float64)
    dist.all_reduce(found, dist.ReduceOp.MAX)
    return found.item()


def seconds_for(save):
    dist.barrier()
    started = time.perf_counter()
    save()
    return largest_on_any_rank(time.perf_counter() - started)


def extra_mib_for(save):
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.001):
            sizes.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    save()
    done.set()
    watcher.join()
    return largest_on_any_rank((max(sizes) - sizes[0]) / 2**20)


def measure(folder):
    loop = DistributedLoop(folder / "ours")
    model = fully_shard(network(), mesh=init_device_mesh("cpu", (RANKS,)))
    optimizer = torch.optim.Adam(model.parameters())
    loop.track(model=model, optimizer=optimizer)
    loop.restore()
    numbers = iter(range(ROUNDS))

    def train():
        model(torch.randn(4, WIDTH)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    def save_ours():
        loop.report({})

    def save_torchs():
        number = next(numbers)
        weights, moments = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder / f"torch-{number}")
        if dist.get_rank() == 0:
            shutil.rmtree(folder / f"torch-{number - 2}", ignore_errors=True)

    extra_mib, ours, torchs = [], [], []
    for _ in range(2):
        train()
        extra_mib.append(extra_mib_for(save_ours))
    for _ in range(ROUNDS):
        train()
        ours.append(seconds_for(save_ours))
        torchs.append(seconds_for(save_torchs))

    last_weight = model[-1].weight.full_tensor()
    if dist.get_rank() == 0:
        load(folder / "ours", model=(plain := network()))
        if not torch.equal(plain[-1].weight, last_weight):
            sys.exit("The checkpoint does not hold the model's weights.")
    # From the third round on, both delete an older checkpoint.
    return statistics.median(ours[2:]), statistics.median(torchs[2:]), max(extra_mib)


def run_rank(rank, folder):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    ours, torchs, extra_mib = measure(Path(folder))
    dist.destroy_process_group()
    if rank == 0:
        what = f"Save {STATE_MIB} MiB on {RANKS} ranks, against `torch.distributed.checkpoint.save`"
        rows.at_most(what, ours / torchs, TIME_LIMIT, f"{ours:.2f} s against {torchs:.2f} s")
        what = "Extra memory on a rank, against the whole state"
        rows.at_most(what, extra_mib / STATE_MIB, MEMORY_LIMIT, f"{extra_mib:.0f} MiB")


def main():
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (folder,), nprocs=RANKS)


if __name__ == "__main__":
    main()
