"""Runs a study on real Ray, and checks it against the outcome and numbers that are known beforehand."""

import csv
import io
import json
import multiprocessing
import os
import subprocess
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout

from tests.cluster import driver
from tests.cluster.trainables import undisturbed
from tune_resume import cli
from tune_resume.search.journal import read_journal
from tune_resume.storage.path import StoragePath

# In this order no verdict is certain before the last trial of a rung has reported, so winners pause too.
NINE = [0, 1, 2, 8, 7, 6, 5, 4, 3]
NINE_END_AT = {0: 9, 1: 3, 2: 3, **dict.fromkeys(range(3, 9), 1)}
FOURTEEN = [*NINE, 10, 11, 14, 13, 12]
FOURTEEN_END_AT = {**NINE_END_AT, 10: 9, 11: 9, 12: 3, 13: 3, 14: 3}

# Importing Ray takes seconds, as does the torch that its TensorBoard logger imports. So drivers are
# forked from a process that has done it.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    ["tests.cluster.driver", "tune_resume.tune.driver.schedulers", "tensorboardX"]
)


class Study:
    def __init__(self, stage, address, **plan):
        self.stage, self.address = stage, address
        self.plan = {"qs": NINE, "faults": [], "experiment": str(stage / "results" / "exp"), **plan}
        self.processes = []
        (stage / "steps").touch()

    def start(self, **changes):
        self.plan.update(changes)
        (self.stage / "plan.new").write_text(json.dumps(self.plan))
        (self.stage / "plan.new").replace(self.stage / "plan.json")
        environment = {**os.environ, **self.plan.get("environment", {})}
        arguments = (str(self.stage), self.address, environment, str(self.stage / "log"))
        self.processes.append(PROCESSES.Process(target=driver.main, args=arguments))
        self.processes[-1].start()
        return self.processes[-1]

    def wait(self, process, exit_code=0):
        process.join(self.plan.get("timeout_s", 200))
        assert process.exitcode == exit_code, self.log[-6000:]
        return self

    def run(self, exit_code=0, **changes):
        return self.wait(self.start(**changes), exit_code)

    def resume(self, exit_code=0, **changes):
        return self.run(exit_code, **{"resume": True, **changes})

    def close(self):
        for process in self.processes:
            process.kill()

    def command(self, name, *arguments):
        address = self.plan["experiment"] + self.plan.get("storage_query", "")
        with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
            code = cli.main([name, address, *arguments])
        return subprocess.CompletedProcess(name, code, out.getvalue(), err.getvalue())

    @property
    def experiment(self):
        return StoragePath.at(self.plan["experiment"] + self.plan.get("storage_query", ""))

    @property
    def log(self):
        return (self.stage / "log").read_text()

    @property
    def ending(self):
        return json.loads((self.stage / "ending.json").read_text())

    @property
    def trials(self):
        trials = self.ending["trials"]
        assert len({trial["q"] for trial in trials}) == len(trials), "a configuration ran twice"
        return {trial["q"]: trial for trial in trials}

    @property
    def steps(self):
        return Counter(
            tuple(map(int, line.split())) for line in (self.stage / "steps").read_text().splitlines()
        )

    @property
    def redone(self):
        return sorted((self.steps - Counter(set(self.steps))).elements())

    def events(self, kind):
        return [record for record in read_journal(self.experiment).records if record["kind"] == kind]

    def rows(self, trial):
        return list(map(json.loads, (self.experiment / trial["folder"] / "result.json").read().splitlines()))

    def assert_faults_fired(self):
        assert {path.name for path in self.stage.glob("fired-*")} == {
            f"fired-{number}" for number in range(len(self.plan["faults"]))
        }

    def assert_ends_right(self, end_at=NINE_END_AT, redone=None, at_most_redone=None, failed=()):
        self.assert_faults_fired()
        trials = self.trials
        assert {q: trial["iteration"] for q, trial in trials.items()} == end_at, self.log[-6000:]
        changed = {change["q"] for change in self.plan.get("results", [])}
        for q, trial in trials.items():
            assert trial["status"] == ("ERROR" if q in failed else "TERMINATED")
            if end_at[q] and q not in changed:
                self._assert_numbers(trial, end_at[q])
        if redone is not None:
            assert self.redone == redone
        if at_most_redone is not None:
            assert len(self.redone) <= at_most_redone, self.redone
        return self

    def _assert_numbers(self, trial, last):
        rows, right = self.rows(trial), undisturbed(trial["q"])
        iterations = [row["training_iteration"] for row in rows]
        if self.plan.get("scheduler", "SafeBOHB") in ("stock", None):  # Ray logs a step each time it runs
            iterations = sorted(set(iterations))
        assert iterations == list(range(1, last + 1))
        assert [row["loss"] for row in rows] == [right[row["training_iteration"] - 1] for row in rows]
        assert trial["loss"] == right[last - 1]
        table = (self.experiment / trial["folder"] / "progress.csv").read().decode()
        assert len({len(row) for row in csv.reader(io.StringIO(table))}) == 1, "progress.csv is ragged"
        if self.plan.get("trainable", "Toy").startswith(("Toy", "with_loop")):
            assert len({row["experiment_id"] for row in rows}) == 1
            if last >= self.plan.get("scheduler_arguments", {}).get("max_t", 9) and "Safe" in self.plan.get(
                "scheduler", "Safe"
            ):
                metadata = json.loads(
                    StoragePath(self.experiment.fs, trial["checkpoint"] + "/.metadata.json").read()
                )
                assert metadata["training_iteration"] == last, "a finalist lacks its last checkpoint"

    def assert_searcher_heard_all_once(self, end_at=NINE_END_AT):
        heard = [tuple(what) for what in json.loads((self.stage / "heard.json").read_text())]
        rungs = {q: (1, 3, 9) if q < 10 else (3, 9) for q in end_at}
        right = [
            (q, i, i if i in rungs[q] else None) for q, last in end_at.items() for i in range(1, last + 1)
        ]
        assert Counter(heard) == Counter(right + [(q, "complete", last) for q, last in end_at.items()])

    def audit(self):
        done = self.command("audit", "--json")
        findings = json.loads(done.stdout)["findings"]
        return done.returncode, {(finding["code"], finding["severity"]) for finding in findings}
