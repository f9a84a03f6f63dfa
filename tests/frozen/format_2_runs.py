"""The runs in `format_2`: a search, a `Loop` and a `DistributedLoop`, each killed. They use public names.

    python -m tests.frozen.format_2_runs freeze FOLDER    run each unbroken, then again until it is killed
    python -m tests.frozen.format_2_runs NAME FOLDER      start or resume one, and write its numbers beside it

Never change a frozen folder.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tune_resume import DistributedLoop, Loop

KILLED_AFTER = {"search": 9, "loop": 3, "sharded": 3}  # results, or steps


def kill_if_due(steps_done):
    if steps_done >= int(os.environ.get("KILLED_AFTER", sys.maxsize)):
        os.kill(os.getpid(), signal.SIGKILL)


def search(folder, numbers):
    import ray
    from ray import tune

    from tests.frozen.tuner_searches import KillsDriver, Walk, write_numbers
    from tune_resume import SafeBOHB

    if os.environ.get("RAY_ADDRESS", "local") == "local":
        ray.init(num_cpus=2, include_dashboard=False)
    space = {"rate": tune.uniform(0, 1)}
    if folder.exists():
        tuner = tune.Tuner.restore(str(folder), Walk, param_space=space)
    else:
        # Random, since another version of hpbandster may suggest other values.
        scheduler = SafeBOHB(max_t=4, reduction_factor=2, seed=0, parallelism=2, sampler="random")
        tuning = tune.TuneConfig("min", "loss", scheduler=scheduler, num_samples=7, reuse_actors=True)
        running = tune.RunConfig(folder.name, str(folder.parent), callbacks=[KillsDriver()], verbose=0)
        tuner = tune.Tuner(Walk, param_space=space, tune_config=tuning, run_config=running)
    write_numbers(tuner.fit(), numbers)


def loop(folder, numbers):
    """It has the stored forms that format 1 lacks: a buffer that is mostly empty, and a list of episodes."""
    run = Loop(folder, seed=0)
    buffer, episodes = np.zeros(2**16), []
    run.track(buffer=buffer, episodes=episodes)
    for step in run.steps(5):
        kill_if_due(step)
        buffer[step] = np.random.random()
        episodes.extend([(step, np.random.random()) for _ in range(2)] for _ in range(130))
        run.state["total"] = run.state.get("total", 0) + np.random.random()
    numbers.write_text(json.dumps([buffer[:6].tolist(), episodes[::50], run.state["total"]]) + "\n")


def sharded(folder, numbers):
    import torch

    with tempfile.TemporaryDirectory() as meeting:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        try:
            torch.multiprocessing.spawn(one_rank, (meeting, folder, numbers), nprocs=2)
        except torch.multiprocessing.ProcessExitedException as killed:
            os.kill(os.getpid(), -killed.exit_code)


def one_rank(rank, meeting, folder, numbers):
    """All values are small multiples of a power of two, so every machine computes the same bits."""
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo", init_method=f"file://{meeting}/store", rank=rank, world_size=2)
    run = DistributedLoop(folder, seed=rank)
    model = torch.nn.Linear(3, 4, bias=False)
    torch.nn.init.zeros_(model.weight)
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25, momentum=0.5)
    run.track(model=model, optimizer=optimizer)
    run.state["weights"] = []
    for step in run.steps(5):
        kill_if_due(step)
        optimizer.zero_grad()
        (model(torch.randint(9, (2, 3)).float()) * torch.randint(9, (2, 4))).sum().backward()
        optimizer.step()
        run.state["weights"].append(model.weight.full_tensor().tolist())
    if rank == 0:
        numbers.write_text(json.dumps(run.state["weights"]) + "\n")
    dist.destroy_process_group()


def freeze(folder):
    import ray

    folder.mkdir(parents=True)
    address = ray.init(num_cpus=2, include_dashboard=False).address_info["address"]
    os.environ["RAY_ADDRESS"] = address
    for name, killed_after in KILLED_AFTER.items():
        command = [sys.executable, "-m", __spec__.name, name]
        with tempfile.TemporaryDirectory() as scratch:
            subprocess.run([*command, scratch], check=True)
            shutil.copy(Path(scratch, f"{name}-numbers.json"), folder / f"{name}-unbroken.json")
        killed = subprocess.run([*command, folder], env={**os.environ, "KILLED_AFTER": str(killed_after)})
        assert killed.returncode == -signal.SIGKILL


if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2]).absolute()
    if name == "freeze":
        freeze(folder)
    else:
        runs = {"search": search, "loop": loop, "sharded": sharded}
        runs[name](folder / name, folder / f"{name}-numbers.json")
