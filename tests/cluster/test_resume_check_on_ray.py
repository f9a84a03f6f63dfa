"""The check that a search runs on itself, on a cluster with one CPU. tests/check/ has the judgement."""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler

from tune_resume import Loop, ResumableTrainable, SafeBOHB, SafeScheduler, register
from tune_resume.audit.checks.report import run_audit
from tune_resume.audit.read.experiment import Options
from tune_resume.search.journal import read_journal
from tune_resume.storage.path import StoragePath
from tune_resume.tune.driver.check_runner import CheckRunner


@pytest.fixture(scope="module", autouse=True)
def one_cpu():
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # or each worker would import pytest
    ray.init(num_cpus=1, include_dashboard=False, resources={"slot": 4})
    yield
    ray.shutdown()
    ray.cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


def in_check():
    return os.environ.get("TUNE_RESUME_CHECK") == "1"


def note_step(config, trial_id):
    with open(config["log"], "a") as log:
        print(json.dumps([in_check(), trial_id, os.getpid()]), file=log)


class Searches:
    def __init__(self, folder):
        self.root, self.folder, self.log = folder, folder / "exp", folder / "steps"

    def run(self, trainable, scheduler=None, qs=(0,), **options):
        return tune.run(
            trainable,
            config={"q": tune.grid_search(list(qs)), "log": str(self.log)},
            scheduler=scheduler or SafeBOHB(max_t=3),
            **{"metric": "loss", "mode": "min", "name": "exp", "storage_path": str(self.root)},
            **{"reuse_actors": True, "max_failures": 1, "verbose": 0, **options},
        )

    @property
    def verdicts(self):
        records = read_journal(StoragePath.at(self.folder)).records
        return [record for record in records if record["kind"] == "checked"]

    @property
    def steps(self):
        return [json.loads(line) for line in self.log.read_text().splitlines()]


@pytest.fixture
def searches(tmp_path):
    return Searches(tmp_path)


class Walk(ResumableTrainable):
    def setup(self, config, stride=1.0):
        self.position, self.stride = 0.0, stride

    def step(self):
        note_step(self.config, self.trial_id)
        start = time.perf_counter()
        self.position += random.gauss(0, self.stride)
        return {"loss": self.config["q"] + self.position / 100, "step_s": time.perf_counter() - start}


class Hears(tune.Callback):
    def __init__(self):
        self.trial_ids = set()

    def on_trial_result(self, trial, **info):
        self.trial_ids.add(trial.trial_id)


def test_an_exact_search_is_verified_once_and_shows_no_trace_of_it(searches, caplog):
    trainable, callback = tune.with_parameters(Walk, stride=2.0), Hears()
    found = searches.run(trainable, qs=range(3), callbacks=[callback])
    searches.run(trainable, qs=range(3), resume=True)

    assert [verdict["outcome"] for verdict in searches.verdicts] == ["verified"]
    assert caplog.text.count("Resume verified") == 1 and "WARNING  tune_resume" not in caplog.text
    trial_ids = {trial.trial_id for trial in found.trials}
    checks = [step for step in searches.steps if step[0]]
    assert len(checks) == 3 and len({pid for _, _, pid in checks}) == 2
    assert {trial_id for _, trial_id, _ in checks}.isdisjoint(trial_ids)
    assert {trial_id for checked, trial_id, _ in searches.steps if not checked} == trial_ids
    assert callback.trial_ids == trial_ids
    assert not list(searches.folder.rglob("check_*")) and not (searches.folder / "tune_resume/check").exists()
    assert run_audit(str(searches.folder), Options()).findings == []
    for trial in found.trials:
        rng = random.Random(trial.config["q"])  # its number is its seed
        position = sum(rng.gauss(0, 2.0) for _ in range(trial.last_result["training_iteration"]))
        assert trial.last_result["loss"] == pytest.approx(trial.config["q"] + position / 100, abs=1e-12)


def never_reads(config):
    for epoch in range(1, 10):
        note_step(config, tune.get_context().get_trial_id())
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "epoch").write_text(str(epoch))
            metrics = {"loss": config["q"] + 1 / epoch + random.random() / 10}
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))


def test_a_function_that_starts_again_is_caught_first_under_a_cap_of_one(searches, caplog):
    # It needs so little that only the cap can keep the trials from starting beside the check.
    trainable = tune.with_resources(never_reads, {"cpu": 0, "slot": 1})
    found = searches.run(trainable, qs=range(3), max_concurrent_trials=1)

    assert [checked for checked, _, _ in searches.steps] == [True] * 4 + [False] * 5
    assert caplog.text.count("never read its checkpoint") == 2  # at once, and in the summary
    report = run_audit(str(searches.folder), Options())
    named = [finding.trial_id for finding in report.findings if finding.cause.code == "resume-differs"]
    assert named == [None, found.trials[0].trial_id] and report.has_errors


class Fails(Walk):
    def step(self):
        note_step(self.config, self.trial_id)
        if in_check() and self.config["q"] == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if in_check() and self.config["q"] == "hangs":
            time.sleep(600)
        if in_check() and self.config["q"] == "raises" and self.iteration:
            raise KeyError("no such batch")
        return {"loss": 1.0, "done": self.config["q"] == "ends"}


def reports_no_checkpoint(config):
    for _ in range(2):
        note_step(config, "")
        tune.report({"loss": 1.0})


def extra(*values):
    return pytest.param(*values, marks=pytest.mark.extra)


@pytest.mark.parametrize(
    ("trainable", "how", "reason"),
    [
        (Fails, "dies", "the process of the check's straight run died"),
        extra(Fails, "hangs", "took more than 1 s"),
        pytest.param(
            Fails, "raises", "straight run raised KeyError: 'no such batch'", marks=pytest.mark.soak
        ),
        pytest.param(Fails, "ends", "it ended after 1 result", marks=pytest.mark.soak),
        extra(reports_no_checkpoint, "", "it reported no checkpoint"),
    ],
)
def test_the_search_goes_on_unverified(searches, caplog, monkeypatch, trainable, how, reason):
    if how == "hangs":
        monkeypatch.setenv("TUNE_RESUME_CHECK_TIMEOUT_S", "1")
        poll = CheckRunner.poll  # not before it hangs, however slowly its process starts
        monkeypatch.setattr(CheckRunner, "poll", lambda *call: poll(*call) if searches.log.exists() else None)
    options = {"stop": {"training_iteration": 2}, "max_concurrent_trials": 1}
    found = searches.run(trainable, SafeScheduler(FIFOScheduler()), [how], **options)
    assert searches.steps[0][0], "the check never reached its step"
    assert found.trials[0].status == "TERMINATED"
    [verdict] = searches.verdicts
    assert verdict["outcome"] == "unverified" and reason in verdict["message"]
    assert verdict["message"] in caplog.text


class Sealed:
    """Saved only through `register`."""

    def __init__(self):
        self.numbers, self.count = iter(range(100)), 0


def set_count(sealed, count):
    sealed.numbers, sealed.count = iter(range(count, 100)), count


@ray.remote(num_cpus=0)
class Child:
    def __init__(self):
        self.total = 0.0

    def add(self):
        self.total += 0.3
        return self.total, in_check()


def with_a_child(config):
    loop, child, sealed = Loop(), Child.remote(), Sealed()
    loop.track(child=child, sealed=sealed)
    for _ in loop.steps(2):
        total, child_is_in_check = ray.get(child.add.remote())
        assert child_is_in_check == in_check()
        sealed.count = next(sealed.numbers) + 1
        loop.report({"loss": total + sealed.count})


@pytest.mark.extra
def test_a_loop_with_a_child_actor_and_a_registered_class_that_ends_after_two_steps(searches):
    register(Sealed, lambda sealed: sealed.count, set_count)
    searches.run(with_a_child)
    assert [verdict["outcome"] for verdict in searches.verdicts] == ["verified"]


def test_the_drivers_generators_are_left_alone(searches):
    experiment = tune.Experiment("exp", Walk, storage_path=str(searches.root))
    config = {"q": 0, "log": str(searches.log)}
    trial = tune.experiment.Trial(experiment.run_identifier, config=config, storage=experiment.storage)
    trial.create_placement_group_factory()
    before = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    runner = CheckRunner(StoragePath.at(searches.folder), "loss")
    runner.start(trial)
    assert runner.wait(120, lambda: False).verdict.outcome == "verified"
    assert (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]) == before


DRIVER = """
import os, pathlib, sys, time
import ray
from ray import tune
from tune_resume import ResumableTrainable, SafeBOHB

address, root, hangs = sys.argv[1:]

class Train(ResumableTrainable):
    def step(self):
        if os.environ.get("TUNE_RESUME_CHECK") and not os.path.exists(hangs):
            pathlib.Path(hangs).write_text(str(os.getpid()))
            time.sleep(600)
        return {"loss": 1.0}

ray.init(address=address)
tune.run(Train, scheduler=SafeBOHB(max_t=1), metric="loss", mode="min", name="exp", storage_path=root,
         resources_per_trial={"cpu": 0.5}, resume="AUTO", max_failures=1, verbose=0)
"""


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    "number",
    [
        extra(signal.SIGKILL),
        *(pytest.param(n, marks=pytest.mark.soak) for n in (signal.SIGTERM, signal.SIGINT)),
    ],
)
def test_the_check_ends_with_its_driver_and_runs_at_the_next_resume(searches, number):
    hangs, output = searches.root / "hangs", searches.root / "output"
    command = [sys.executable, "-c", DRIVER, ray.get_runtime_context().gcs_address, searches.root, hangs]
    with output.open("w") as file, subprocess.Popen(command, stderr=file) as driver:
        try:
            wait_for(lambda: "Waiting up to" in output.read_text() and hangs.exists() and hangs.read_text())
            check = psutil.Process(int(hangs.read_text()))
            driver.send_signal(number)
            driver.wait(15)
        finally:
            driver.kill()
    wait_for(lambda: not check.is_running() or check.status() == psutil.STATUS_ZOMBIE)
    assert searches.verdicts == []
    [experiment] = run_audit(str(searches.root), Options()).experiments
    assert len(experiment.trials) == 1  # and not the check's folder, if it is left
    subprocess.run(command, check=True)
    assert [verdict["outcome"] for verdict in searches.verdicts] == ["verified"]
    assert not (searches.folder / "tune_resume/check").exists()
