"""Runs a program as a real search with default settings, and reads the verdict from the journal."""

import tempfile

from ray import tune

from benchmarks.resume_check.catalog import CONFIG
from benchmarks.resume_check.programs.common import EPOCHS
from tune_resume import SafeBOHB
from tune_resume.search.journal import read_journal
from tune_resume.storage.path import StoragePath


def search_verdict(program):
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
    return {"outcome": checked["outcome"], "message": checked["message"]}
