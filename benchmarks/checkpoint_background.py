"""How long a timed save through `Loop` holds training up, beside a bare copy to buffers that exist already.

With a GPU it copies 3 GiB to pinned memory. Without one it takes the same path with 768 MiB on the CPU.
Each figure is a median. The first save, which also allocates the buffers, is shown apart.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import rows
from tune_resume import Loop, load

GPU = torch.cuda.is_available()
ROUNDS, GPU_LIMIT, CPU_LIMIT = 7, 1.2, 2.0
TENSORS = 192 if GPU else 48  # of 16 MiB


def settle():
    if GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def measure(folder):
    weights = [torch.rand(2048, 2048, device="cuda" if GPU else "cpu") for _ in range(TENSORS)]
    buffers = [torch.zeros(2048, 2048, pin_memory=GPU) for _ in weights]
    loop, bare, held = Loop(folder, save_every_s=1e-9, weights=weights), [], []
    loop.restore()
    for step in range(ROUNDS + 1):
        started = settle()
        for buffer, weight in zip(buffers, weights, strict=True):
            buffer.copy_(weight, non_blocking=True)
        bare.append(settle() - started)
        for weight in weights:
            weight.add_(1)
        expected, started = weights[-1].sum().item(), settle()
        loop.report({})
        held.append(settle() - started)
        weights[-1].neg_()  # training goes on, and must not reach the checkpoint
        while not (checkpoint := Path(folder, f"checkpoint_{step:06d}")).exists():
            time.sleep(0.05)
        time.sleep(1)  # for the pruning of the old one
    load(checkpoint, weights=weights)
    if weights[-1].sum().item() != expected:
        sys.exit("The background save does not hold the state of its step.")
    return statistics.median(bare[1:]), statistics.median(held[1:]), held[0]


def main():
    with tempfile.TemporaryDirectory() as folder:
        bare, held, first = measure(folder)
    where = torch.cuda.get_device_name() if GPU else "the CPU"
    what = f"Training held up by a timed save of {TENSORS * 16:,} MiB on {where}, against a bare copy"
    rows.at_most(what, held / bare, GPU_LIMIT if GPU else CPU_LIMIT, f"{held:.3f} s against {bare:.3f} s")
    rows.record("The first such save, which also allocates the buffers", f"{first:.2f} s")
    if not GPU:
        rows.record("3 GiB on a GPU, against a pinned copy", "Not measured", f"{GPU_LIMIT}x or less")


if __name__ == "__main__":
    main()
