"""Experiment folders for the tests, written with the package's own writers, and a way to run commands."""

import contextlib
import io
import json
import shutil
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import xxhash

from tune_resume.checkpoint.history import ensure_identity, next_checkpoint
from tune_resume.checkpoint.manifest import Manifest
from tune_resume.checkpoint.writer import CheckpointWriter, measure
from tune_resume.cli import main
from tune_resume.experiment.driver_files import keep
from tune_resume.search.hyperband.state import HyperBandState, Settings
from tune_resume.search.journal import Journal
from tune_resume.search.journal_events import Extended, Paused, Resumed, Running, Saved, Started
from tune_resume.search.state import Action
from tune_resume.storage.layout import POOL, SEARCHER_STATE
from tune_resume.storage.path import StoragePath
from tune_resume.storage.records import encode_record

SAMPLES = Path(__file__).parent / "samples"
STAMP = "2026-01-02_03-04-05"
SNAPSHOT, SEARCHER = f"experiment_state-{STAMP}.json", f"search_gen_state-{STAMP}.json"
PICKLE = b"\x80\x04\x8c\x05state."
WINNER, SECOND, LOSER = "0000000a", "0000000b", "0000000f"


@dataclass
class Outcome:
    code: int
    out: str
    err: str


def run(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        code = main([str(argument) for argument in arguments])
    return Outcome(code, out.getvalue(), err.getvalue())


def audit(folder, *flags):
    outcome = run("audit", folder, "--json", *flags)
    report = json.loads(outcome.out)
    assert outcome.code == any(finding["severity"] == "error" for finding in report["findings"])
    return report


def found(report, *severities):
    """(code, trial id) of the findings; by default of the errors and warnings."""
    wanted = severities or ("error", "warning")
    return {(f["code"], f["trial_id"]) for f in report["findings"] if f["severity"] in wanted}


def messages(report, code):
    return " | ".join(finding["message"] for finding in report["findings"] if finding["code"] == code)


def contents(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def sample(name, target):
    return Path(shutil.copytree(SAMPLES / f"ray08-bohb-{name}", target))


def cut(file, share=0.5):
    data = file.read_bytes()
    file.write_bytes(data[: int(len(data) * share)])


def flip(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def plain_trial(folder, *rows):
    """A stock trial. A row is an iteration, or a dict with its iteration under "i"."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = [dict(row) if isinstance(row, dict) else {"i": row} for row in rows]
    results = [{"loss": 1 / row["i"], "training_iteration": row.pop("i"), **row} for row in rows]
    (folder / "result.json").write_text(lines(results))
    return folder


def snapshot(statuses, iterations=None, start_time=1.7e9):
    def entry(trial, status):
        known = {"trial_id": trial, "status": status, "relative_logdir": f"Train_{trial}"}
        last = {"training_iteration": iterations[trial]} if iterations and iterations[trial] else {}
        return [json.dumps(known), json.dumps({"last_result": last})]

    entries = [entry(trial, status) for trial, status in statuses.items()]
    run = {"_metric": "loss", "_start_time": start_time}
    return json.dumps({"trial_data": entries, "runner_data": run}).encode()


def save(trial, trial_id, iteration, reason="asked", pool=None):
    """A checkpoint with weights of its own, and with data that `setup` built if there is a pool."""
    identity, target = ensure_identity(trial, trial_id), next_checkpoint(trial)
    with CheckpointWriter(target, pool) as writer:
        writer.write("weights", lambda: [f"{trial_id} at {iteration}. ".encode() * 20])
        if pool:
            data = [b"the training set. " * 50]
            writer.write_from_setup("data", lambda: data, measure(lambda: data), is_input=True)
        writer.commit(Manifest(identity.experiment_id, trial_id, iteration, reason=reason))
    return target


class Study:
    """SafeBOHB's folder, without Ray. By default of nine trials: 0000000a wins, and ...b and ...c reach 3."""

    def __init__(self, address, count=9, max_t=9, steps=None, checkpoints=True, min_t=None, to_come=0):
        self.place, self.rows, self._checkpoints = StoragePath.at(address), {}, checkpoints
        settings = Settings("SafeBOHB", "training_iteration", "loss", "min", max_t, 3, True, min_t)
        self.journal, self.clock = Journal(self.place, []), 1_800_000_000
        self.events = []
        self.search = HyperBandState(settings)
        self.search.on_record = lambda event: self.events.append(replace(event, at=self.clock))
        self.search.record(Started(asdict(settings), count + to_come))
        self._admit(count, is_all=not to_come)
        self._train(steps)
        self.store()

    def grow(self, count, max_t, steps=None, to_come=0):
        """Resume with more trials in all, or a higher `max_t`."""
        self.clock += 1
        self.search.record(Resumed(count + to_come))
        if max_t > self.search.max_t:
            self.search.record(Extended(max_t))
        self._admit(count, is_all=not to_come)
        if steps != 0:
            self.search.decide_promotions()
        self._train(steps)
        self.store()
        return self

    def _admit(self, count, is_all):
        for number in range(len(self.rows), count):
            trial = f"{number + 10:08x}"
            self.rows[trial] = []
            self.search.admit(trial, str(number), f"Train_{trial}")
        if is_all:
            self.search.close_open_bracket()

    def _train(self, steps):
        while running := [trial for trial in reversed(self.rows) if self.search.action(trial) is Action.RUN]:
            for trial in running:
                since_restore, scores = 0, self.search.entries[trial].scores
                rungs_reached = len(scores)
                self.search.record(Running(trial))
                while len(scores) == rungs_reached:
                    if steps is not None and sum(map(len, self.rows.values())) >= steps:
                        return
                    since_restore += 1
                    self._step(trial, since_restore)
                self._end_those_that_should_stop()

    def _end_those_that_should_stop(self):
        for trial in sorted(self.search.unfinished):
            if self.search.action(trial) is Action.STOP:
                self.search.end(trial, "stopped" if self.search.entries[trial].dropped else "finished")

    def _step(self, trial, since_restore):
        iteration, self.clock = len(self.rows[trial]) + 1, self.clock + 1
        loss = int(trial, 16) / 100 + 1 / iteration
        self.rows[trial].append(
            {
                **{"loss": loss, "training_iteration": iteration, "trial_id": trial, "experiment_id": trial},
                **{
                    "timestamp": self.clock,
                    "iterations_since_restore": since_restore,
                    "config": {"x": trial},
                },
            }
        )
        if self.search.report(trial, iteration, iteration, loss):
            name = None
            if self._checkpoints:
                name = save(self.place / f"Train_{trial}", trial, iteration, pool=self.place / POOL).name
            self.search.record(Saved(trial, name, iteration))
            self.search.decide_promotions()
            if self.search.action(trial) is Action.WAIT:
                self.search.record(Paused(trial, iteration))

    def store(self):
        """Write the journal, the logs and the driver's files as they now stand."""
        self.journal.append(self.events)
        self.events = []
        for trial, rows in self.rows.items():
            (self.place / f"Train_{trial}/result.json").write(lines(rows).encode())
        statuses = {
            trial: "PAUSED" if trial in self.search.unfinished else "TERMINATED" for trial in self.rows
        }
        files = {SNAPSHOT: snapshot(statuses), SEARCHER: PICKLE, "tuner.pkl": PICKLE}
        keep(self.place, files)
        for name, data in files.items():
            (self.place / name).write(data)
        (self.place / SEARCHER_STATE).write(
            encode_record({"hash": xxhash.xxh3_128_hexdigest(PICKLE)}, 1) + b"\n" + PICKLE
        )
