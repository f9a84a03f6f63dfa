"""The digits search twice: undisturbed, and with a checkpoint damaged and a worker and the driver killed.

Then the second search grows to a higher `max_t`. Each run is a driver of its own on one Ray cluster.
"""

import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import digits
import ray
from ray import tune

FOLDER = Path("runs/demo").resolve()


class Faults(tune.Callback):
    """Damages a checkpoint, then kills a worker, then kills the driver."""

    def __init__(self):
        self.damaged = self.killed_worker = False

    def on_trial_start(self, iteration, trials, trial, **info):
        if trial.checkpoint and not self.damaged:  # it was paused, and is about to be restored
            file = max(Path(trial.checkpoint.path).rglob("*.safetensors"), key=lambda f: f.stat().st_size)
            data = bytearray(file.read_bytes())
            data[-1] ^= 0xFF
            file.write_bytes(data)
            self.damaged = True
            print(f"\n*** Flipped a byte in the checkpoint of paused trial {trial.trial_id}.", flush=True)

    def on_trial_result(self, iteration, trials, trial, result, **info):
        if self.damaged and not self.killed_worker and result["training_iteration"] == 5:
            os.kill(result["pid"], signal.SIGKILL)
            self.killed_worker = True
            print(f"\n*** Killed the worker of trial {trial.trial_id} at iteration 5.", flush=True)
        elif self.killed_worker and result["training_iteration"] == 8:
            print("\n*** Killing the driver.", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)


def drive(address, options):
    """Stores each configuration's (loss, accuracy) at each iteration."""
    ray.cloudpickle.register_pickle_by_value(digits)
    ray.init(address=address, logging_level="ERROR")
    analysis = digits.search(storage_path=str(FOLDER), verbose=0, **options)
    curves = {}
    for trial in analysis.trials:
        rows = analysis.trial_dataframes[trial.trial_id]
        curves[tuple(sorted(trial.config.items()))] = list(zip(rows.loss, rows.accuracy, strict=True))
    (FOLDER / "curves.pkl").write_bytes(pickle.dumps(curves))


def run(title, address, exit_code=0, **options):
    print(f"\n=== {title}", flush=True)
    driver = multiprocessing.get_context("spawn").Process(target=drive, args=(address, options))
    driver.start()
    driver.join()
    require(driver.exitcode == exit_code, f"The driver's exit code is {driver.exitcode}, not {exit_code}.")
    return None if exit_code else pickle.loads((FOLDER / "curves.pkl").read_bytes())


def require(condition, problem):
    if not condition:
        sys.exit(problem)


def trained_alone(config, steps):
    digits.torch.set_num_threads(1)  # as in a worker, since sums depend on it in the last bit
    trainable = digits.Digits(dict(config))
    results = [trainable.train() for _ in range(steps)]
    return [(result["loss"], result["accuracy"]) for result in results]


def winner_of(curves):
    return max(curves, key=lambda config: (len(curves[config]), curves[config][-1][1]))


def main():
    shutil.rmtree(FOLDER, ignore_errors=True)
    address = ray.init(num_cpus=2, include_dashboard=False).address_info["address"]
    expected = run("An undisturbed search", address, name="undisturbed")
    run("The same search, with faults", address, exit_code=-signal.SIGKILL, callbacks=[Faults()])
    resumed = run("The same script again", address)
    require(resumed == expected, "The configurations or numbers differ from the undisturbed search's.")
    longer = run("Once more, with max_t raised from 9 to 27", address, max_t=27)
    ray.shutdown()

    require(len(longer[winner_of(resumed)]) == 27, "The winner did not train on.")
    best = winner_of(longer)
    require(longer[best] == trained_alone(best, 27), "The winner's numbers differ from an unbroken run's.")
    for command in ("status", "audit"):
        print(f"\n$ python -m tune_resume {command} runs/demo/digits", flush=True)
        subprocess.run([sys.executable, "-m", "tune_resume", command, FOLDER / "digits"], check=True)
    print(f"\nAll {len(resumed)} configurations and their numbers equal the undisturbed search's.")
    print("The winner trained on to 27 iterations, and its numbers equal an unbroken run's, bit for bit.")
    print(f"Best configuration: {dict(best)}\nAccuracy: {longer[best][-1][1]:.4f}")


if __name__ == "__main__":
    main()
