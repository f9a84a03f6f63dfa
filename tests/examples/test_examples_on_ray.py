"""The examples of real failures that need a cluster, and Ray's own examples with only the base changed."""

import importlib
import inspect
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import ray
from ray import tune

from examples.failures import lost_replay_buffer
from tune_resume import ResumableTrainable, SafeBOHB, SafeHyperBand, SaveFailed, StateMismatch, UnsavableState
from tune_resume.checkpoint.history import checkpoints
from tune_resume.checkpoint.manifest import read_manifest
from tune_resume.state.format.listing import list_contents
from tune_resume.storage.path import StoragePath


@pytest.fixture(scope="module", autouse=True)
def cluster():
    ray.init(address="local", num_cpus=2, include_dashboard=False)
    yield
    ray.shutdown()


def reported(analysis, trial, metric):
    rows = analysis.trial_dataframes[trial.trial_id].query("not redelivered")
    return list(zip(rows.training_iteration, rows[metric], strict=True))


def undisturbed(cls, config, metric, steps):
    alone = cls(dict(config))
    values = {step: alone.train()[metric] for step in range(1, steps + 1)}
    alone.stop()
    return values


def pid_of(actor):
    return ray.get(actor.__ray_call__.remote(lambda _: os.getpid()))


def have_ended(pids):
    processes = [psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)]
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline and any(map(is_alive, processes)):
        time.sleep(0.1)
    return not any(map(is_alive, processes))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for_save(folder, iteration):
    deadline = time.monotonic() + 30
    while True:
        saved = read_manifest(checkpoints(folder)[0]).training_iteration
        if saved == iteration or time.monotonic() > deadline:
            return saved
        time.sleep(0.05)


class Crashing(lost_replay_buffer.Agent):
    save_every_s = 1e-9  # Ray asks for no save, so only the timer's can help

    def step(self):
        marker = Path(self.config["marker"])
        if self.iteration == 5 and not marker.exists():
            # Wait for the save that the timer began before this step, so that it is known to be the last.
            (folder,) = marker.parent.glob(f"*/*{self.trial_id}*")
            saved = wait_for_save(StoragePath.at(folder), self.iteration)
            marker.write_text(f"{saved} {pid_of(self.buffer)} {pid_of(self.learner)}")
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step()


def test_state_in_other_actors_survives_a_crash(tmp_path):
    config = {"lr": 0.05, "seed": 1, "marker": str(tmp_path / "crashed")}
    options = {
        "stop": {"training_iteration": 8},
        "max_failures": 1,
        "storage_path": str(tmp_path),
        "verbose": 0,
    }
    analysis = tune.run(Crashing, config=config, **options)
    (trial,) = analysis.trials
    saved, *pids = map(int, (tmp_path / "crashed").read_text().split())
    assert saved == 5 and have_ended(pids)
    right, rows = (
        undisturbed(lost_replay_buffer.Agent, config, "error", 8),
        reported(analysis, trial, "error"),
    )
    assert rows == [(step, right[step]) for step in (*range(1, 6), *range(saved + 1, 9))]
    kept = sorted(Path(trial.path).glob("checkpoint_*"))
    assert len(kept) == 2 and {"learner.square", "buffer.transitions"} <= set(
        list_contents(StoragePath.at(kept[-1]))
    )


def test_actors_are_named_when_stuck_missing_or_late_and_end_with_their_trial(tmp_path):
    class WithoutBuffer(lost_replay_buffer.Agent):
        def setup(self, config):
            super().setup(config)
            self.borrowed = config["borrowed"]
            options = {"name": "detached", "lifetime": "detached", "get_if_exists": True}
            self.detached = lost_replay_buffer.Buffer.options(**options).remote()
            if "old" in config:
                del self.buffer

    class Lenient(WithoutBuffer):
        allow_missing = ("buffer",)

        def setup(self, config):
            super().setup(config)
            self.actor_timeout_s = 3

    shared = lost_replay_buffer.Buffer.options(name="shared").remote()
    config = {"lr": 0.05, "borrowed": ray.get_actor("shared")}
    old, strict, new = WithoutBuffer({**config, "old": True}), WithoutBuffer(config), Lenient(config)
    ray.get(old.learner.learn.remote([(0, 1, 1.0, 1)]))
    old.save(str(tmp_path / "old"))
    with pytest.raises(StateMismatch, match="missing: buffer"):
        strict.restore(str(tmp_path / "old"))
    strict.stop()
    # This also waits for the actors to start, which may take longer than the timeout.
    pids = [pid_of(actor) for actor in (old.learner, new.learner, new.buffer)]
    new.restore(str(tmp_path / "old"))
    assert ray.get(new.learner.__ray_call__.remote(lambda learner: learner.steps)) == 1

    new.learner.__ray_call__.remote(lambda _: time.sleep(600))
    with pytest.raises(SaveFailed, match="The actor learner did not answer within 3 s"):
        new.save(str(tmp_path / "stuck"))
    assert not (tmp_path / "stuck").exists()
    old.late = lost_replay_buffer.Buffer.remote()
    pids.append(pid_of(old.late))
    with pytest.raises(UnsavableState, match="late is an actor that was made after setup"):
        old.save(str(tmp_path / "late"))
    old.stop(), new.stop()
    assert have_ended(pids)
    assert all(psutil.pid_exists(pid_of(actor)) for actor in (shared, new.detached))


def test_a_save_waits_for_the_calls_that_actors_have_sent_each_other(tmp_path):
    @ray.remote(num_cpus=0)
    class Relay:
        def __init__(self):
            self.received = 0

        def receive(self, route):
            time.sleep(0.3)
            self.received += 1
            if route:
                route[0].receive.remote(route[1:])  # nobody waits for it

        def count(self):
            return self.received

    class Train(ResumableTrainable):
        def setup(self, config):
            self.first, self.second = Relay.remote(), Relay.remote()

    trainable = Train()
    trainable.second.receive.remote([trainable.first, trainable.second])
    trainable.save(str(tmp_path))
    trainable.second.receive.remote([trainable.first])  # must not arrive after the restore
    trainable.restore(str(tmp_path))
    assert ray.get([trainable.first.count.remote(), trainable.second.count.remote()]) == [1, 2]
    trainable.stop()


@pytest.mark.extra
def test_training_exits_quietly_and_playing_needs_no_ray(tmp_path):
    def run(code):
        code = f"import sys; from examples.failures.play_on_cpu import *; {code}"
        environment = {**os.environ, "RAY_ADDRESS": ray.get_runtime_context().gcs_address}
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment)
        assert done.returncode == 0 and "Traceback" not in done.stdout + done.stderr, done.stderr
        return done.stdout.rpartition("ANSWER ")[2].split()[:2]

    trained = f"t = train(storage_path={str(tmp_path)!r}, verbose=0)"
    path, move = run(f"{trained}; print('ANSWER', t.checkpoint.path, t.last_result['move'])")
    played, imported_ray = run(f"print('ANSWER', play({path!r}), 'ray' in sys.modules)")
    assert float(played) == pytest.approx(float(move), abs=1e-6) and imported_ray == "False"


@pytest.mark.extra
@pytest.mark.parametrize("name", ["ActorCritic", "WithOwnFiles"])
def test_keras_actor_and_critics_under_bohb(tmp_path, name):
    from examples.failures import actor_and_critics

    cls = getattr(actor_and_critics, name)
    cls = type(name, (cls,), {"seed": 3})
    options = {"storage_path": str(tmp_path), "verbose": 0, "max_concurrent_trials": 1}
    analysis = actor_and_critics.search(cls, max_t=3, num_samples=3, **options)
    winner = max(analysis.trials, key=lambda trial: trial.last_result["training_iteration"])
    assert winner.last_result["iterations_since_restore"] == 2, "it was never paused and restored"
    assert reported(analysis, winner, "reward") == list(undisturbed(cls, winner.config, "reward", 3).items())
    assert len(list(Path(winner.checkpoint.path).glob("model_*.weights.h5"))) == 3 * (name == "WithOwnFiles")


@pytest.mark.parametrize(("example", "scheduler"), [("bohb", SafeBOHB), ("hyperband", SafeHyperBand)])
def test_rays_own_examples_with_only_the_base_class_changed(tmp_path, example, scheduler):
    original = importlib.import_module(f"ray.tune.examples.{example}_example").MyTrainableClass
    scope = {**vars(inspect.getmodule(original)), "__name__": "changed", "Trainable": ResumableTrainable}
    exec(inspect.getsource(original), scope)
    config = {"width": tune.uniform(1, 20), "height": tune.grid_search([30, 20, 10, 5, 2, 1, -1, -2, -3])}
    options = {"storage_path": str(tmp_path), "verbose": 0, "reuse_actors": True, "max_concurrent_trials": 1}
    metric = "episode_reward_mean"
    analysis = tune.run(
        scope["MyTrainableClass"],
        config=config,
        scheduler=scheduler(max_t=9),
        metric=metric,
        mode="max",
        **options,
    )
    assert any(
        t.last_result["iterations_since_restore"] < t.last_result["training_iteration"]
        for t in analysis.trials
    )
    for trial in analysis.trials:
        rows = reported(analysis, trial, metric)
        assert rows == list(undisturbed(original, trial.config, metric, len(rows)).items())
    assert max(trial.last_result["training_iteration"] for trial in analysis.trials) == 9


def test_several_experiments_in_one_call_are_refused(tmp_path):
    experiments = [tune.Experiment(name, lambda _: None, storage_path=str(tmp_path)) for name in "ab"]
    with pytest.raises(ValueError, match="got 2 experiments.* once for each"):
        tune.run(experiments, scheduler=SafeBOHB(), metric="loss", mode="min", verbose=0)
    assert not list(tmp_path.glob("*/*/*"))
