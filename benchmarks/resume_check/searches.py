"""Runs a program as a real search with default settings, and reads the verdict from the journal."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor

import ray
from ray import tune

from benchmarks.resume_check.catalog import CONFIG
from benchmarks.resume_check.programs.common import EPOCHS
from tune_resume import SafeBOHB
from tune_resume.search.journal import read_journal
from tune_resume.storage.path import StoragePath

AT_ONCE = 2  # a search mostly waits for one process to start, and no verdict depends on timing


def search_verdicts(programs):
    """Yields them in order. The searches share a cluster, with two of its CPUs for each."""
    cluster = ray.init(address="local", num_cpus=2 * AT_ONCE, include_dashboard=False, log_to_driver=False)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(AT_ONCE, context, _connect, (cluster["gcs_address"],)) as drivers:
        yield from drivers.map(_search_verdict, programs)
    ray.shutdown()


def _connect(address):
    ray.init(address=address, log_to_driver=False)


def _search_verdict(program):
    with tempfile.TemporaryDirectory() as folder:
        analysis = tune.run(
            program.trainable(),
            config=CONFIG,
            scheduler=SafeBOHB(max_t=EPOCHS),
            metric="loss",
            mode="min",
            storage_path=folder,
            verbose=0,
        )
        records = read_journal(StoragePath.at(analysis.experiment_path)).records
    [checked] = [record for record in records if record["kind"] == "checked"]
    return checked["outcome"]
