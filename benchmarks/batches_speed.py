"""`batches` against a bare loader, and a resume at batch 100,000 against one at batch 10."""

import itertools
import random
import statistics
import tempfile
import time

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset

from benchmarks import rows
from tune_resume import Loop, batches

BATCH_SIZE, ROUNDS = 32, 31
EARLY, LATE = 10, 100_000
THROUGHPUT_TARGET, RESUME_LIMIT = 0.95, 1.5


class Augmented(Dataset):
    """Cheap rows that use all three global generators, which is the most work for `batches`."""

    def __init__(self):
        self.images = torch.randn(16_384, 3, 8, 8)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, row):
        image = self.images[row].flip(-1) if random.random() < 0.5 else self.images[row]
        return image * np.random.uniform(0.9, 1.1) + torch.randn(3, 8, 8), row % 10


def epoch_after_epoch(loader):
    while True:
        yield from loader


def seconds_to_read(iterator, count, clock):
    started = clock()
    for _ in itertools.islice(iterator, count):
        pass
    return clock() - started


def quartiles(ratios):
    low, _, high = statistics.quantiles(ratios, n=4)
    return f"quartiles {low:.2f} to {high:.2f}"


def throughput(name, dataset, **options):
    """A second bare loader takes its turns too. Its ratio to the first shows the machine's noise."""
    # Without workers, processor time leaves out whatever else the machine is doing.
    clock = time.perf_counter if options else time.process_time
    readers = {"bare": epoch_after_epoch, "again": epoch_after_epoch, "ours": batches}
    iterators = {
        key: read(DataLoader(dataset, BATCH_SIZE, shuffle=True, **options)) for key, read in readers.items()
    }
    count, times = 16 if options else 64, {key: [] for key in readers}
    for _ in range(ROUNDS):
        for key in random.sample(list(readers), 3):
            times[key].append(seconds_to_read(iterators[key], count, clock))
    ours, again = (np.divide(times["bare"], times[key]).tolist() for key in ("ours", "again"))
    per_batch = statistics.median(times["bare"]) / count
    noise = f"bare against bare {statistics.median(again):.2f}x"
    detail = f"{quartiles(ours)}; {noise}; {per_batch * 1e3:.2f} ms a bare batch"
    rows.at_least(
        f"Throughput against a bare loader: {name}", statistics.median(ours), THROUGHPUT_TARGET, detail
    )


class Numbers(Dataset):
    def __len__(self):
        return (LATE + 1000) * BATCH_SIZE  # so that both batches are in the first epoch

    def __getitems__(self, indices):
        return indices


def resume_cost(name, make_options):
    def start(folder):
        loop = Loop(folder)
        iterator = batches(DataLoader(Numbers(), BATCH_SIZE, collate_fn=list, **make_options()))
        loop.track(batches=iterator)
        return loop, iterator

    def seconds_to_resume(folder):
        started = time.process_time()
        loop, iterator = start(folder)
        loop.restore()
        next(iterator)
        return time.process_time() - started

    with tempfile.TemporaryDirectory() as root:
        for position in (EARLY, LATE):
            loop, iterator = start(f"{root}/{position}")
            for _ in loop.steps(1):
                seconds_to_read(iterator, position, time.process_time)
        rounds = [[seconds_to_resume(f"{root}/{position}") for position in (EARLY, LATE)] for _ in range(5)]
    early, late = np.median(rounds, axis=0)
    ratios = [late_s / early_s for early_s, late_s in rounds]
    what = f"Resume at batch {LATE:,} against batch {EARLY}: {name}"
    detail = f"{late * 1e3:.0f} ms against {early * 1e3:.0f} ms"
    rows.at_most(what, statistics.median(ratios), RESUME_LIMIT, detail)


def main():
    torch.set_num_threads(1)
    throughput("tensors in memory", TensorDataset(torch.randn(16_384, 16), torch.zeros(16_384)))
    throughput("random augmentation", Augmented())
    throughput("the same with two persistent workers", Augmented(), num_workers=2, persistent_workers=True)
    resume_cost("shuffled", lambda: {"shuffle": True})
    resume_cost("in order", dict)
    resume_cost("`DistributedSampler`", lambda: {"sampler": DistributedSampler(Numbers(), 1, 0)})


if __name__ == "__main__":
    main()
