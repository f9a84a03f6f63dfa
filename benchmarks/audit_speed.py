"""The audit's time against bare `json.loads`, and how its time and memory grow with the trials; and `status`.

One trial is run on Ray, and its folder and its entry in the snapshot are copied under new ids.
Each figure is the best of five, in CPU seconds of this process, with the files in the page cache.
`status` is timed as a user meets it: in wall seconds of a new process.
"""

import contextlib
import io
import json
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from benchmarks import rows
from tune_resume.cli import main as cli
from tune_resume.search.hyperband.state import HyperBandState, Settings
from tune_resume.search.journal import Journal
from tune_resume.search.journal_events import JournalEvent, Paused, Running, Saved, Started
from tune_resume.search.state import Action, SearchState
from tune_resume.storage.path import StoragePath

SMALL, LARGE, RESULTS = 500, 5000, 50
TIME_LIMIT, GROWTH_LIMIT = 1.2, 1.3
WATCHED, STATUS_LIMIT_S = 1000, 1.0

ONE_TRIAL = f"""
import sys, ray
from ray import tune

def train(config):
    for step in range(1, {RESULTS} + 1):
        tune.report({{"loss": config["lr"] + 1 / step, "accuracy": 1 - 1 / (step + 1)}})

ray.init(address="local", num_cpus=1, include_dashboard=False, log_to_driver=False)
space = {{"lr": tune.uniform(0, 1), "width": 64, "optimizer": "adam"}}
tune.run(train, config=space, metric="loss", mode="min", name="one", storage_path=sys.argv[1], verbose=0)
"""


def multiply(source: Path, target: Path, count: int) -> None:
    (snapshot,) = source.glob("experiment_state-*.json")
    (trial,) = (path for path in source.iterdir() if path.is_dir())
    state = json.loads(snapshot.read_text())
    (entry,) = state["trial_data"]
    old, state["trial_data"] = json.loads(entry[0])["trial_id"], []
    files = {path.name: path.read_bytes() for path in trial.iterdir()}
    for index in range(count):
        new = f"{old[:5]}_{index:05d}"
        folder = target / trial.name.replace(old, new)
        folder.mkdir(parents=True)
        for name, data in files.items():
            (folder / name).write_bytes(data.replace(old.encode(), new.encode()))
        state["trial_data"].append([part.replace(old, new) for part in entry])
    (target / snapshot.name).write_text(json.dumps(state))


def audit(folder: Path, count: int) -> None:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        code = cli(["audit", str(folder), "--json", "--mode", "min"])
    assert code == 0 and printed.getvalue().count(f'"last_iteration": {RESULTS}') == count


def parse_only(folder: Path) -> None:
    for log in folder.glob("*/result.json"):
        with log.open() as lines:
            for line in lines:
                json.loads(line)


def write_journal(folder: Path, scheduler: str) -> None:
    """Of a whole search over the folder's trials. Under SafeScheduler, `status` has to read every log."""
    settings = Settings(scheduler, "training_iteration", "loss", "min", RESULTS, 3, True)
    search = HyperBandState(settings) if scheduler == "SafeBOHB" else SearchState()
    events: list[JournalEvent] = [Started(asdict(settings))]
    search.on_record = events.append
    for number, log in enumerate(folder.glob("*/result.json")):
        search.admit(str(number), str(number), log.parent.name)
    if isinstance(search, HyperBandState):
        run_brackets(search)
    for trial in search.trials:
        search.end(trial, "finished")
    Journal(StoragePath.at(folder), []).append(events)


def run_brackets(search: HyperBandState) -> None:
    search.close_open_bracket()
    while running := [trial for trial in search.trials if search.action(trial) is Action.RUN]:
        for trial in running:
            entry = search.entries[trial]
            iteration = entry.bracket.spec.times[entry.rung]
            search.record(Running(trial))
            search.report(trial, iteration, iteration, int(trial) + 1 / iteration)
            search.record(Saved(trial, f"checkpoint_{entry.rung:06d}", iteration))
            search.record(Paused(trial, iteration))
        search.decide_promotions()


def status(folder: Path) -> None:
    printed = subprocess.check_output([sys.executable, "-m", "tune_resume", "status", folder], text=True)
    assert f"{WATCHED:,} TERMINATED" in printed and "Leader" in printed


def time_status(source: Path, scheduler: str) -> float:
    folder = source.with_name(scheduler)
    multiply(source, folder, WATCHED)
    write_journal(folder, scheduler)
    (seconds,) = best_times(lambda: status(folder), clock=time.perf_counter)
    return seconds


def best_times(*actions: Callable[[], None], clock: Callable[[], float] = time.process_time) -> list[float]:
    """In turns, so that a busy machine slows all alike."""
    best = [float("inf")] * len(actions)
    for _ in range(5):
        for index, action in enumerate(actions):
            start = clock()
            action()
            best[index] = min(best[index], clock() - start)
    return best


def peak_megabytes(action: Callable[[], None]) -> float:
    tracemalloc.start()
    action()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([sys.executable, "-c", ONE_TRIAL, scratch], check=True, capture_output=True)
        one, small, large = (Path(scratch, name) for name in ("one", "small", "large"))
        for scheduler in ("SafeBOHB", "SafeScheduler"):
            what = f"`status` on {WATCHED:,} trials under `{scheduler}`"
            rows.at_most(what, time_status(one, scheduler), STATUS_LIMIT_S, unit=" s")
        multiply(one, small, SMALL)
        multiply(one, large, LARGE)
        audits = (lambda: audit(small, SMALL), lambda: audit(large, LARGE))
        few, many, bare = best_times(*audits, lambda: parse_only(large))
        what = f"Audit {LARGE:,} trials, against `json.loads` of their lines"
        rows.at_most(what, many / bare, TIME_LIMIT, f"{many:.2f} s against {bare:.2f} s")
        scale, sizes = LARGE / SMALL, f"with {LARGE:,} trials against {SMALL}"
        rows.at_most(f"Time for each trial, {sizes}", many / few / scale, GROWTH_LIMIT)
        little, much = map(peak_megabytes, audits)
        detail = f"{much:.0f} MB and {little:.0f} MB in all"
        rows.at_most(f"Memory for each trial, {sizes}", much / little / scale, GROWTH_LIMIT, detail)


if __name__ == "__main__":
    main()
