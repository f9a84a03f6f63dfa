"""Trainables whose numbers are known beforehand, and the faults that they can be told to bring about.

Trial `q` reports a loss near `q`, plus noise that depends on every draw so far. So the ranking is by `q`,
and any state that a resume loses shows in the numbers.
"""

import json
import os
import random
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
from ray import tune

from tune_resume import Loop, ResumableTrainable
from tune_resume.checkpoint.writer import CheckpointWriter


def advance(weights, generator, q):
    weights += generator.normal(size=weights.shape) + random.random()
    return float(q + np.tanh(weights.mean() / 9) / 4)


def undisturbed(q, steps=30):
    """The losses of iterations 1, 2, ..., with no Ray and no checkpoints."""
    random.seed(q)
    weights, generator = np.zeros(512), np.random.default_rng(q)
    return [advance(weights, generator, q) for _ in range(steps)]


def damage(checkpoint, how):
    file = max((path for path in checkpoint.rglob("*") if path.is_file()), key=lambda p: p.stat().st_size)
    data = file.read_bytes()
    if how == "delete":
        shutil.rmtree(checkpoint)
    elif how == "cut":
        file.write_bytes(data[: len(data) // 2])
    elif how == "flip":
        at = len(data) // 4  # among the weights, in a hand-written pickle too
        file.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
    elif how == "rival":
        rival = next(
            c for c in checkpoint.parent.parent.glob("*/checkpoint_*") if c.parent != checkpoint.parent
        )
        shutil.rmtree(checkpoint)
        shutil.copytree(rival, checkpoint)
    else:
        raise ValueError(how)


def trial_folder(experiment, q):
    folders = experiment.glob(f"*_q={q}[,_]*")
    return max(folders, key=lambda folder: folder.stat().st_mtime)


class Stage:
    """The folder that a study's processes share: its faults, which of them fired, and every step taken."""

    def __init__(self, config):
        self.folder, self.q = Path(config["stage"]), config["q"]
        self.plan = json.loads((self.folder / "plan.json").read_text())

    def at(self, event, iteration=None):
        for number, fault in enumerate(self.plan["faults"]):
            here = (fault.get("on", "step"), fault.get("q", self.q), fault.get("iteration", iteration))
            is_due = "needs" not in fault or (self.folder / f"fired-{fault['needs']}").exists()
            if here == (event, self.q, iteration) and is_due:
                if not fault.get("always"):
                    try:
                        (self.folder / f"claimed-{number}").touch(exist_ok=False)
                    except FileExistsError:
                        continue
                self._fire(number, fault)

    def step(self, iteration):
        with (self.folder / "steps").open("a") as file:
            file.write(f"{self.q} {iteration}\n")
        self.at("step", iteration)
        time.sleep(self.plan.get("step_s", 0))

    def _fire(self, number, fault):
        if fault.keys() <= {"on", "q", "iteration", "needs", "after"}:  # it is only a wait
            (self.folder / f"fired-{number}").touch()
        if "after" in fault:  # so that the fault meets the state that the test is about
            wanted, deadline = "{} {}".format(*fault["after"]), time.monotonic() + 60
            while wanted not in (self.folder / "steps").read_text().splitlines():
                assert time.monotonic() < deadline
                time.sleep(0.05)
        time.sleep(fault.get("sleep_first", 0))
        if "damage" in fault:
            folder = trial_folder(Path(self.plan["experiment"]), fault.get("victim", self.q))
            deadline = time.monotonic() + 60
            while not list(folder.glob("checkpoint_*")) and time.monotonic() < deadline:
                time.sleep(0.05)
            damage(max(folder.glob("checkpoint_*")), fault["damage"])
        (self.folder / f"fired-{number}").touch()
        if "driver" in fault:
            os.kill(int((self.folder / "driver").read_text()), getattr(signal, fault["driver"]))
        time.sleep(fault.get("sleep", 0))
        while fault.get("until_out_of_time") and not self._is_out_of_time():
            time.sleep(0.05)
        if fault.get("freeze"):
            os.kill(os.getpid(), signal.SIGSTOP)
        if fault.get("die") or fault.get("driver") == "SIGKILL":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault.get("raises"):
            raise RuntimeError("a planted error")

    def _is_out_of_time(self):
        log_of_this_driver = (self.folder / "log").read_text().rpartition("Resuming ")[2]
        return "has run out" in log_of_this_driver

    def result(self, loss, iteration):
        result = {"loss": loss, "epoch": iteration * self.plan.get("epochs_a_step", 1)}
        for change in self.plan.get("results", []):
            if change["q"] == self.q and change.get("iteration", iteration) == iteration:
                result.update(change.get("set", {}))
                result.pop(change.get("drop"), None)
        return result


class Toy(ResumableTrainable):
    def setup(self, config):
        Stage(config).at("setup")
        random.seed(config["q"])
        self.weights, self.generator = np.zeros(512), np.random.default_rng(config["q"])

    def step(self):
        stage = Stage(self.config)
        stage.step(self.iteration + 1)
        return stage.result(advance(self.weights, self.generator, stage.q), self.iteration + 1)


class ToyWithArrayLoss(Toy):
    def step(self):
        result = super().step()
        return {**result, "loss": np.array([result["loss"]])}


class ToyWithFiles(Toy):
    """Gives faults a place inside a save and inside a restore."""

    def save_checkpoint(self, checkpoint_dir):
        Path(checkpoint_dir, "note").write_text(str(self.iteration))
        Stage(self.config).at("save", self.iteration)

    def load_checkpoint(self, checkpoint):
        Stage(self.config).at("restore", int(Path(checkpoint, "note").read_text()))


class ToyWithUpload(Toy):
    """Gives faults a place after a checkpoint's files are stored and before its manifest is."""

    def save(self, checkpoint_dir=None):
        commit = CheckpointWriter.commit

        def late_commit(writer, manifest):
            Stage(self.config).at("upload", self.iteration)
            commit(writer, manifest)

        with mock.patch.object(CheckpointWriter, "commit", late_commit):
            return super().save(checkpoint_dir)


class Plain(tune.Trainable):
    """A stock class, with the usual hand-written save."""

    setup, step = Toy.setup, Toy.step

    def save_checkpoint(self, checkpoint_dir):
        return {"weights": self.weights, "generator": self.generator, "random": random.getstate()}

    def load_checkpoint(self, checkpoint):
        Stage(self.config).at("restore", self.iteration)
        self.weights, self.generator = checkpoint["weights"], checkpoint["generator"]
        random.setstate(checkpoint["random"])

    def reset_config(self, new_config):
        self.setup(new_config)
        return True


class Forgetful(Plain):
    """Its first restore silently does nothing. Only its own count of epochs shows that."""

    def setup(self, config):
        super().setup(config)
        self.epochs = 0

    def step(self):
        self.epochs += 1
        (stage := Stage(self.config)).step(self.epochs)
        return stage.result(advance(self.weights, self.generator, stage.q), self.epochs) | {
            "training_iteration": self.epochs
        }

    def save_checkpoint(self, checkpoint_dir):
        return {**super().save_checkpoint(checkpoint_dir), "epochs": self.epochs}

    def load_checkpoint(self, checkpoint):
        with suppress(RuntimeError):
            super().load_checkpoint(checkpoint)
            self.epochs = checkpoint["epochs"]


class WithoutReset(Plain):
    def reset_config(self, new_config):
        return new_config["q"] != 8 and super().reset_config(new_config)


def with_loop(config):
    loop, stage = Loop(), Stage(config)
    random.seed(stage.q)
    weights, generator = np.zeros(512), np.random.default_rng(stage.q)
    loop.track(weights=weights, generator=generator)
    for step in loop.steps(30):
        stage.step(step + 1)
        loop.report(stage.result(advance(weights, generator, stage.q), step + 1))


def breaks_at_3(config):
    """`q=1` leaves its loop on the very step at which it is paused or stopped."""
    loop, stage = Loop(), Stage(config)
    for step in loop.steps():
        stage.step(step + 1)
        loop.report(stage.result(undisturbed(stage.q)[step], step + 1))
        stage.at("reported", step + 1)
        if (stage.q, step + 1) == (1, 3):
            break


def never_restores(config):
    stage = Stage(config)
    for iteration, loss in enumerate(undisturbed(stage.q), 1):
        stage.step(iteration)
        tune.report(stage.result(loss, iteration))


class Climber(ResumableTrainable):
    """For PBT. It climbs at the rate that `setup` stored, so a mutation shows only if it takes effect."""

    def setup(self, config):
        self.rate, self.height = config["rate"], 0.0

    def step(self):
        # An exploit copies the whole config, so the trial's number stands in for `q`.
        Stage({**self.config, "q": int(self.trial_id[-5:])}).step(self.iteration + 1)
        self.height += self.rate
        return {"loss": -self.height, "rate": self.rate}


class ClimberWithFiles(Climber):
    def save_checkpoint(self, checkpoint_dir):
        Stage({**self.config, "q": int(self.trial_id[-5:])}).at("save", self.iteration)
